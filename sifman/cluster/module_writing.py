"""Writing and erasing the files of one module, in such an order that a module which loads is whole."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger, warn_once
from sifman.base.platform import Platform
from sifman.base.text import printable
from sifman.cluster import generated
from sifman.cluster.audience import closed_to_readers_of
from sifman.cluster.interpreter import Interpreter, own_files
from sifman.cluster.module_records import Module, save_record
from sifman.cluster.modulefiles import Modulefile, lmod_reads_tcl_from
from sifman.cluster.wrappers import WrapperTemplate
from sifman.images.holds import release_all
from sifman.images.local import LocalImage
from sifman.images.pull import PullOptions
from sifman.images.session import Session

_LONGEST_DESCRIPTION = 300


def require_fit_for_path(folder: Path) -> None:
    """Refuse a folder whose name cannot stand in PATH, or in the Lua that Lmod makes of a module file."""
    if match := re.search(r"[:\\]|\]=*\]", printable(str(folder))):
        fault = "a backslash or a control code" if match[0] == "\\" else f"'{match[0]}'"
        raise SifmanError(
            f"a module cannot put {folder} on PATH: it has {fault}", "another --dir", code="unusable-path"
        )


def write_module(
    module: Module,
    images: Mapping[Platform, LocalImage],
    interpreter: Interpreter,
    session: Session,
    options: PullOptions,
) -> Module:
    """Write all of a module's files, hold its images, and return it as it is recorded."""
    logger.debug("writing the module %s in %s for %s", module.name, module.folder, module.pinned)
    first, *others = images.values()
    config = first.container.config
    description = config.labels.get("org.opencontainers.image.description", "") if config else ""
    module = replace(module, description=description[:_LONGEST_DESCRIPTION])
    template = WrapperTemplate(
        image=first,
        defaults=module.extras,
        interpreter=interpreter,
        session=session,
        module=module.name,
        pinned=module.pinned,
        other_platforms=others,
    )
    wrappers = _wrappers(module, template)
    generated.require_ours_or_free(module.tcl_file, module.lua_file, *(module.bin_folder / name for name in wrappers))
    with wrap_os_error(f"write the module {module.file}"):
        for folder in (module.bin_folder, module.file.parent):
            generated.make_folders(module.folder, folder)
        save_record(module, session)
        for platform, image in images.items():
            image.hold(session.for_platform(platform), options, module.holder, f"module {module.name}")
        for name, script in wrappers.items():
            generated.write(module.bin_folder / name, script, executable=True)
        write_modulefiles(module)
        _remove_wrappers(module, keep=wrappers)
    release_all(session, module.holder, keep=frozenset(digest for image in images.values() for digest in image.digests))
    _warn_if_closed_to_readers(module, first)
    return module


def write_modulefiles(module: Module, *, warning: str = "") -> None:
    """Write the files that the module systems read. With a `warning`, loading the module prints that."""
    generated.require_ours_or_free(module.tcl_file, module.lua_file)
    texts = _modulefile_texts(module, _modulefile(module, warning))
    with wrap_os_error(f"write the module {module.file}"):
        for file, comment in ((module.tcl_file, "#"), (module.lua_file, "--")):
            if file in texts:
                generated.write(file, texts[file], comment=comment)
            else:
                file.unlink(missing_ok=True)


def erase_module(module: Module, session: Session) -> None:
    """Remove a module's files, and release its images. What is gone already does not matter."""
    with wrap_os_error(f"remove {module.file}"):
        generated.require_ours_or_free(module.file)
        for file in (module.tcl_file, module.lua_file):
            if generated.is_ours(file):
                file.unlink()
        _remove_wrappers(module, keep=())
        release_all(session, module.holder)
        for record in (module.record_file, module.site_record_file):
            record.unlink(missing_ok=True)
        for emptied in (module.file.parent, module.bin_folder):
            generated.remove_empty_folders(module.folder, emptied)


def _wrappers(module: Module, template: WrapperTemplate) -> dict[str, str]:
    """Return the text of each of the module's wrappers, keyed by its file's name."""
    wrappers = {name: template.for_command(*words) for name, words in module.words_by_command.items()}
    wrappers[f"{module.stem}-exec"] = template.for_any_command()
    wrappers[f"{module.stem}-shell"] = template.for_shell()
    if module.is_from_shpc:
        with_entrypoint = replace(template, defaults=replace(template.defaults, entrypoint=True))
        wrappers[f"{module.stem}-run"] = with_entrypoint.for_any_command()
    return wrappers


def _modulefile(module: Module, warning: str) -> Modulefile:
    help_lines = [
        f"These commands run in {module.image}:",
        f"  {' '.join(module.wrapper_names)}",
        f"It is pinned to {module.pinned}",
    ]
    return Modulefile(
        whatis=[
            f"Name: {module.family}",
            f"Version: {module.version}",
            f"Description: {module.description or module.image}",
        ],
        help=list(filter(None, [warning, module.description, *help_lines])),
        conflict=module.family,
        bin_folder=str(module.bin_folder),
        warning=warning,
    )


def _modulefile_texts(module: Module, modulefile: Modulefile) -> dict[Path, str]:
    """Return the text of each module file that the module needs, keyed by its path."""
    if module.syntax == "lua":
        return {module.lua_file: modulefile.lua()}
    if re.search(r"[$\[\]{}]", str(module.folder)):
        logger.warning("Lmod can use %s, but Environment Modules cannot: it has $ or brackets", module.folder)
    texts = {module.tcl_file: modulefile.tcl()}
    # Lmod also garbles accents in Tcl. It prefers a file in Lua.
    if not texts[module.tcl_file].isascii() or not lmod_reads_tcl_from(module.folder):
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
            warn_once(f"others can read this module but not {description}: {closed} is closed to them")
