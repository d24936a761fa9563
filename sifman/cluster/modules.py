"""Adding, refreshing and removing modules whose commands run in an image."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.text import format_list
from sifman.cluster.interpreter import Interpreter, find_interpreter
from sifman.cluster.module_commands import choose_commands
from sifman.cluster.module_records import Module, find_modules, list_modules, require_module_name, reread
from sifman.cluster.module_writing import erase_module, require_fit_for_path, write_module
from sifman.cluster.wrappers import require_same_project
from sifman.container.presets.applying import require_presets_fit
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.request import WrapperDefaults


@dataclass(frozen=True)
class ModuleRefresh:
    """What came of refreshing one module."""

    before: Module
    outcome: Module | SifmanError
    """The module as it is now, or the error that kept it from being refreshed."""


def add_module(
    image_name: str,
    session: Session,
    options: PullOptions,
    *,
    name: str | None,
    folder: str | None,
    commands: Sequence[str],
    syntax: str,
    defaults: WrapperDefaults,
) -> Module:
    """Write a module for an image, hold the image, and return the module. One of the same name is replaced."""
    modules_folder = Path(os.path.abspath(folder)) if folder else session.settings.module_dir
    require_fit_for_path(modules_folder)
    if name is not None:
        name = require_module_name(name.strip().strip("/"), option="--name")
    image = open_pinned(image_name, session, options)
    require_presets_fit(defaults.presets, image, session.environ, check=session.settings.check)
    module = Module(
        name=_full_name(name, image),
        folder=modules_folder,
        image=image.name,
        pinned=image.pinned_reference,
        commands=choose_commands(image, commands, defaults, session),
        syntax=syntax,
        extras=defaults,
        environment=image.defaults,
    )
    _require_not_from_site_file(module)
    if name is None and image.environment and module.record_file.exists():
        require_same_project(image, reread(module).image, f"the module {module.name}")
    with wrap_os_error(f"write the module {module.file}"):
        modules_folder.mkdir(parents=True, exist_ok=True)
    interpreter = find_interpreter(session.environ)
    with module.changing():
        return write_module(module, {session.platform: image}, interpreter, session, options)


def refresh_modules(
    names: Sequence[str],
    folder: str | None,
    session: Session,
    options: PullOptions,
    *,
    keep_image: bool,
    sync: Callable[[str], object],
) -> Iterator[ModuleRefresh]:
    """Write modules again, and yield what came of each. One that fails does not stop the others.

    Without names, that is all the modules in the folder. Without a folder either, it is all that the user may change.
    Those of a site file are passed over.
    `sync` is given each module's image first, to bring it up to date if it is a project's environment.
    """
    if names:
        modules = [module for name in names for module in find_modules(name, folder, session)]
    elif folder:
        modules = list_modules(folder, session)
    else:
        modules = [module for module in list_modules(None, session) if os.access(module.hidden_folder, os.W_OK)]
    modules = [module for module in modules if names or not module.site_record_file.exists()]
    if not modules:
        return
    interpreter = find_interpreter(session.environ)
    for module in modules:
        outcome: Module | SifmanError
        try:
            _require_not_from_site_file(module)
            if not keep_image:
                sync(module.image)
            with module.changing():
                outcome = _refresh(reread(module), interpreter, session, options, keep_image=keep_image)
        except SifmanError as error:
            outcome = error
        yield ModuleRefresh(before=module, outcome=outcome)


def remove_module(name: str, folder: str | None, session: Session) -> Module:
    """Remove the one module that has this name, release its image, and return the module."""
    matching = find_modules(name, folder, session)
    if len(matching) > 1:
        files = format_list([str(module.file) for module in matching])
        raise SifmanError(f"{name} fits several modules: {files}", "NAME/VERSION, and --dir", code="ambiguous-name")
    module = matching[0]
    _require_not_from_site_file(module)
    with module.changing():
        module = reread(module)
        erase_module(module, session)
    return module


def _require_not_from_site_file(module: Module) -> None:
    if module.site_record_file.exists():
        raise SifmanError(
            f"the module {module.name} belongs to a site file",
            "edit that file, and sifman site apply",
            code="foreign-file",
        )


def _full_name(name: str | None, image: LocalImage) -> str:
    """Return NAME/VERSION. What the user has left out comes from the image."""
    if name and "/" in name:
        return name
    family, version = image.name_and_version()
    return require_module_name(f"{name or family}/{version}", option="--name")


def _refresh(
    module: Module, interpreter: Interpreter, session: Session, options: PullOptions, *, keep_image: bool
) -> Module:
    image = open_pinned(module.pinned if keep_image else module.image, session, options)
    image = replace(image, facts=replace(image.facts, name=module.image))
    if keep_image:
        image = replace(image, defaults=module.environment)
    commands = choose_commands(image, module.commands, module.extras, session) if module.commands else []
    refreshed = replace(module, pinned=image.pinned_reference, commands=commands, environment=image.defaults)
    return write_module(refreshed, {session.platform: image}, interpreter, session, options)
