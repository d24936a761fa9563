"""Adding, refreshing and removing modules whose commands run in an image."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.text import format_list, printable
from sifman.cluster import generated
from sifman.cluster.audience import closed_to_readers_of
from sifman.cluster.interpreter import Interpreter, find_interpreter, own_files
from sifman.cluster.module_commands import choose_commands
from sifman.cluster.module_records import Module, find_modules, list_modules, require_module_name, reread, save_record
from sifman.cluster.modulefiles import Modulefile
from sifman.cluster.wrappers import WrapperTemplate
from sifman.container.presets.applying import require_presets_fit
from sifman.images.holds import release_all
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.request import WrapperDefaults

_LONGEST_DESCRIPTION = 300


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
    _require_fit_for_path(modules_folder)
    if name is not None:
        name = require_module_name(name.strip().strip("/"))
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
    with wrap_os_error(f"write the module {module.file}"):
        modules_folder.mkdir(parents=True, exist_ok=True)
    interpreter = find_interpreter(session.environ)
    with module.changing():
        _write(module, image, interpreter, session, options)
    return module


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
    `sync` is given each module's image first, to bring it up to date if it is a project's environment.
    """
    if names:
        modules = [module for name in names for module in find_modules(name, folder, session)]
    elif folder:
        modules = list_modules(folder, session)
    else:
        modules = [module for module in list_modules(None, session) if os.access(module.hidden_folder, os.W_OK)]
    if not modules:
        return
    interpreter = find_interpreter(session.environ)
    for module in modules:
        outcome: Module | SifmanError
        try:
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
    with module.changing(), wrap_os_error(f"remove {module.file}"):
        module = reread(module)
        generated.require_ours_or_free(module.file)
        for file in (module.tcl_file, module.lua_file):
            if generated.is_ours(file):
                file.unlink()
        _remove_wrappers(module, keep=())
        module.record_file.unlink()
        for emptied in (module.file.parent, module.bin_folder):
            generated.remove_empty_folders(module.folder, emptied)
        release_all(session, module.holder)
    return module


def _require_fit_for_path(folder: Path) -> None:
    """Refuse a folder whose name cannot stand in PATH, or in the Lua that Lmod makes of a module file."""
    if match := re.search(r"[:\\]|\]=*\]", printable(str(folder))):
        fault = "a backslash or a control code" if match[0] == "\\" else f"'{match[0]}'"
        raise SifmanError(
            f"a module cannot put {folder} on PATH: it has {fault}", "another --dir", code="unusable-path"
        )


def _full_name(name: str | None, image: LocalImage) -> str:
    """Return NAME/VERSION. What the user has left out comes from the image."""
    if name and "/" in name:
        return name
    family, version = image.name_and_version()
    return require_module_name(f"{name or family}/{version}")


def _refresh(
    module: Module, interpreter: Interpreter, session: Session, options: PullOptions, *, keep_image: bool
) -> Module:
    image = open_pinned(module.pinned if keep_image else module.image, session, options)
    image = replace(image, facts=replace(image.facts, name=module.image))
    if keep_image:
        image = replace(image, defaults=module.environment)
    commands = choose_commands(image, module.commands, module.extras, session) if module.commands else []
    refreshed = replace(module, pinned=image.pinned_reference, commands=commands, environment=image.defaults)
    _write(refreshed, image, interpreter, session, options)
    return refreshed


def _write(module: Module, image: LocalImage, interpreter: Interpreter, session: Session, options: PullOptions) -> None:
    """Write all of a module's files. The module file comes last, so that a module that loads is whole."""
    logger.debug("writing the module %s in %s for %s", module.name, module.folder, module.pinned)
    template = WrapperTemplate(
        image=image, defaults=module.extras, interpreter=interpreter, session=session, module=module.name
    )
    wrappers = _wrappers(module, template)
    texts = _modulefile_texts(module, _modulefile(module, image, list(wrappers)))
    generated.require_ours_or_free(module.tcl_file, module.lua_file, *(module.bin_folder / name for name in wrappers))
    with wrap_os_error(f"write the module {module.file}"):
        for folder in (module.bin_folder, module.file.parent):
            generated.make_folders(module.folder, folder)
        save_record(module, session)
        image.hold(session, options, module.holder, f"module {module.name}")
        for name, script in wrappers.items():
            generated.write(module.bin_folder / name, script, executable=True)
        for file, comment in ((module.tcl_file, "#"), (module.lua_file, "--")):
            if file in texts:
                generated.write(file, texts[file], comment=comment)
            else:
                file.unlink(missing_ok=True)
        _remove_wrappers(module, keep=wrappers)
    release_all(session, module.holder, keep=image.digests)
    _warn_if_closed_to_readers(module, image)


def _wrappers(module: Module, template: WrapperTemplate) -> dict[str, str]:
    """Return the text of each of the module's wrappers, keyed by its file's name."""
    wrappers = {os.path.basename(command): template.for_command(command) for command in module.commands}
    stem = os.path.basename(module.family)
    wrappers[f"{stem}-exec"] = template.for_any_command()
    wrappers[f"{stem}-shell"] = template.for_shell()
    return wrappers


def _modulefile(module: Module, image: LocalImage, wrapper_names: Sequence[str]) -> Modulefile:
    labels = image.container.config.labels if image.container.config else {}
    description = labels.get("org.opencontainers.image.description", "")[:_LONGEST_DESCRIPTION]
    help_lines = [
        f"These commands run in {image.name}:",
        f"  {' '.join(wrapper_names)}",
        f"It is pinned to {image.pinned_reference}",
    ]
    return Modulefile(
        whatis=[
            f"Name: {module.family}",
            f"Version: {os.path.basename(module.name)}",
            f"Description: {description or image.name}",
        ],
        help=[description, *help_lines] if description else help_lines,
        conflict=module.family,
        bin_folder=str(module.bin_folder),
    )


def _modulefile_texts(module: Module, modulefile: Modulefile) -> dict[Path, str]:
    """Return the text of each module file that the module needs, keyed by its path."""
    if module.syntax == "lua":
        return {module.lua_file: modulefile.lua()}
    if re.search(r"[$\[\]{}]", str(module.folder)):
        logger.warning("Lmod can use %s, but Environment Modules cannot: it has $ or brackets", module.folder)
    texts = {module.tcl_file: modulefile.tcl()}
    # Lmod garbles accents in Tcl, and cannot read Tcl from a path with a space or a quote. It prefers a file in Lua.
    if not texts[module.tcl_file].isascii() or re.search('[ "]', str(module.folder)):
        texts[module.lua_file] = modulefile.lua()
    return texts


def _remove_wrappers(module: Module, *, keep: Collection[str]) -> None:
    for path in module.bin_folder.glob("*"):
        if path.name not in keep and generated.is_ours(path):
            path.unlink()


def _warn_if_closed_to_readers(module: Module, image: LocalImage) -> None:
    needed = {image.container.path: "the image"} | dict.fromkeys(own_files(), "sifman or its Python")
    if image.layer:
        needed[image.layer.container.path] = "the environment's packages"
    needed |= {Path(bind.source): "the project's files" for bind in image.defaults.binds}
    for path, description in needed.items():
        if closed := closed_to_readers_of(module.file, path):
            logger.warning("others can read this module but not %s: %s is closed to them", description, closed)
