"""Writing and removing modules whose commands run in an image."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.folders import user_packages_of
from sifman.base.log import logger
from sifman.base.oci import Progress
from sifman.base.settings import Settings
from sifman.base.text import excerpt, format_list, printable
from sifman.cluster import generated
from sifman.cluster.audience import closed_to_readers_of
from sifman.cluster.interpreter import own_files
from sifman.cluster.module_records import Module, modules, named, require_name, reread, save
from sifman.cluster.modulefiles import Modulefile
from sifman.cluster.wrappers import wrapper
from sifman.container.compatibility import warn_if_incompatible
from sifman.images.holds import release_all
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.plan import WrapperDefaults
from sifman.registry import catalogue


def add_module(
    image: str,
    *,
    name: str | None,
    folder: str | None,
    commands: Sequence[str],
    syntax: str,
    extras: WrapperDefaults,
    share: bool,
    progress: Progress,
) -> Module:
    session = Session.open(os.environ)
    place = Path(os.path.abspath(folder)) if folder else session.settings.module_dir
    if found := re.search(r"[:\\]|\]=*\]", printable(str(place))):
        what = "a backslash or a control code" if found[0] == "\\" else f"'{found[0]}'"
        raise SifmanError(f"a module cannot put {place} on PATH: it has {what}", "another --dir", code="unusable-path")
    if name is not None:
        require_name(name := name.strip().strip("/"))
    pinned = open_pinned(image, session, PullOptions(warn_if_incompatible, progress, share))
    family, version = pinned.name_and_version()
    name = require_name(name if name and "/" in name else f"{name or family}/{version}")
    chosen = _commands(pinned, commands, session.settings, extras)
    module = Module(name, place, pinned.name, pinned.pinned_reference, chosen, syntax, extras)
    with wrap_os_error(f"write the module {module.file}"):
        place.mkdir(parents=True, exist_ok=True)
    with module.changing():
        return _write(module, pinned, session, progress)


def remove_module(name: str, folder: str | None) -> Module:
    found = named(name, folder)
    if len(found) > 1:
        places = format_list([str(item.file) for item in found])
        raise SifmanError(f"{name} fits several modules: {places}", "NAME/VERSION, and --dir", code="ambiguous-name")
    with found[0].changing(), wrap_os_error(f"remove {found[0].file}"):
        module = reread(found[0])
        generated.require_ours_or_free(module.file)
        for file in filter(generated.is_ours, module.files):
            file.unlink()
        _remove_wrappers(module, but=())
        module.record.unlink()
        for emptied in (module.file.parent, module.own / "bin"):
            generated.remove_empty(module.folder, emptied)
        release_all(Session.open(os.environ), module.holder)
    return module


def refresh_modules(
    names: Sequence[str], folder: str | None, *, keep_image: bool, progress: Progress
) -> Iterator[tuple[Module, Module | SifmanError]]:
    """Each module before and after. One that fails does not stop the others."""
    session = Session.open(os.environ)
    chosen = [module for name in names for module in named(name, folder)]
    for module in chosen or [item for item in modules(folder) if folder or os.access(item.own, os.W_OK)]:
        try:
            with module.changing():
                refreshed = _refresh(reread(module), session, progress, keep_image=keep_image)
            yield module, refreshed
        except SifmanError as error:
            yield module, error


def _refresh(module: Module, session: Session, progress: Progress, *, keep_image: bool) -> Module:
    pinned = open_pinned(
        module.pinned if keep_image else module.image, session, PullOptions(warn_if_incompatible, progress)
    )
    pinned = replace(pinned, facts=replace(pinned.facts, name=module.image))
    commands = _commands(pinned, module.commands, session.settings, module.extras) if module.commands else []
    return _write(replace(module, pinned=pinned.pinned_reference, commands=commands), pinned, session, progress)


def _commands(pinned: LocalImage, asked: Sequence[str], settings: Settings, extras: WrapperDefaults) -> list[str]:
    """Never all that the image has: its mpirun or ssh would shadow the site's."""
    target, reference = pinned.container, pinned.facts.reference

    def is_missing(command: str) -> bool:
        known = target.contents and target.config and not extras.entrypoint
        found = target.find(command) is PathKind.FILE if "/" in command else target.which(command)
        return bool(known and target.converted and not found and not _is_user_program(pinned, command))

    commands = list(dict.fromkeys(word.strip() for item in asked for word in item.split(",") if word.strip()))
    for command in commands:
        if not re.fullmatch(r"(/.*/|/)?[\w+][\w.+@-]*", command):
            raise SifmanError(
                f"'{excerpt(command)}' is not a command's name or its absolute path in the image", code="invalid-name"
            )
        if is_missing(command):
            raise SifmanError(
                f"{pinned.name} has no command {command}",
                "--entrypoint, if that puts it on PATH",
                code="missing-in-image",
            )
    if len({os.path.basename(command) for command in commands}) < len(commands):
        raise SifmanError(f"two of these commands have the same name: {format_list(commands)}", code="ambiguous-name")
    if not commands and reference:
        entries = catalogue.load(settings.catalogues).values()
        suggested = (word for entry in entries if entry.repository == reference.repository for word in entry.commands)
        commands = [command for command in dict.fromkeys(suggested) if not is_missing(command)]
    if not commands:
        logger.warning("the catalogue names no commands for this image; --command adds them")
    return commands


def _is_user_program(pinned: LocalImage, command: str) -> bool:
    return (user_packages_of(pinned.container.key, os.environ) / "bin" / command).exists()


def _write(module: Module, pinned: LocalImage, session: Session, progress: Progress) -> Module:
    """The module file comes last, so that a module that loads is whole."""
    family = module.name.rpartition("/")[0]
    stem, settings, extras = os.path.basename(family), session.settings, module.extras
    scripts = {os.path.basename(command): wrapper(pinned, extras, settings, [command]) for command in module.commands}
    scripts[f"{stem}-exec"] = wrapper(pinned, extras, settings)
    scripts[f"{stem}-shell"] = wrapper(pinned, extras, settings, shell=True)
    text, folder = _modulefile(module, pinned, family, list(scripts)), module.own / "bin"
    tcl, lua = module.files
    texts = {lua: text.lua()} if module.syntax == "lua" else {tcl: text.tcl()}
    # Lmod garbles accents in Tcl, and cannot read Tcl from a path with a space or a quote. It prefers this file.
    if not text.tcl().isascii() or re.search('[ "]', str(module.folder)):
        texts[lua] = text.lua()
    if module.syntax == "tcl" and re.search(r"[$\[\]{}]", str(module.folder)):
        logger.warning("Lmod can use %s, but Environment Modules cannot: it has $ or brackets", module.folder)
    generated.require_ours_or_free(tcl, lua, *(folder / command for command in scripts))
    with wrap_os_error(f"write the module {module.file}"):
        for place in (folder, module.file.parent):
            generated.make_folders(module.folder, place)
        save(module)
        pinned.hold(session, PullOptions(warn_if_incompatible, progress), module.holder, f"module {module.name}")
        for command, script in scripts.items():
            generated.write(folder / command, script, executable=True)
        for file in module.files:
            if file in texts:
                generated.write(file, texts[file], comment="--" if file == lua else "#")
            else:
                file.unlink(missing_ok=True)
        _remove_wrappers(module, but=list(scripts))
    release_all(session, module.holder, keep=pinned.digests)
    for what, path in (("the image", pinned.container.path), *(("sifman or its Python", file) for file in own_files())):
        if closed := closed_to_readers_of(module.file, path):
            logger.warning("others can read this module but not %s: %s is closed to them", what, closed)
    return module


def _modulefile(module: Module, pinned: LocalImage, family: str, commands: Sequence[str]) -> Modulefile:
    config = pinned.container.config
    about = config.labels.get("org.opencontainers.image.description", "")[:300] if config else ""
    whatis = [f"Name: {family}", f"Version: {os.path.basename(module.name)}", f"Description: {about or pinned.name}"]
    help_text = [
        f"These commands run in {pinned.name}:",
        f"  {' '.join(commands)}",
        f"It is pinned to {pinned.pinned_reference}",
    ]
    return Modulefile(whatis, [*filter(None, [about]), *help_text], family, str(module.own / "bin"))


def _remove_wrappers(module: Module, *, but: Sequence[str]) -> None:
    for path in (module.own / "bin").glob("*"):
        if path.name not in but and generated.is_ours(path):
            path.unlink()
