"""The file .modulerc beside a module's versions, which names the default one and the names that shpc gave them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.cluster import generated
from sifman.cluster.modulefiles import lmod_reads_tcl_from

_REMEDY = "move it away; the key default in the site file takes its place"


def current_default(folder: Path, family: str) -> str | None:
    """Return the full name of the module that is the default of its family, if sifman has named one."""
    with suppress(OSError):
        text = (folder / family / ".modulerc").read_text(encoding="utf-8", errors="replace")
        match = re.search(r"(?m)^module-version (\S+) default$", text)
        return match[1] if match else None
    return None


def write_default(folder: Path, family: str, default: str, aliases: Mapping[str, str]) -> None:
    """Name a family's default module, and more names for its modules. A file that says so already is left alone.

    Module names have no character that Tcl or Lua would read.
    """
    tcl = [
        "#%Module1.0",
        f"module-version {default} default",
        *(f"module-alias {it} {to}" for it, to in aliases.items()),
    ]
    lua = [f'module_version("{default}", "default")', *(f'module_alias("{it}", "{to}")' for it, to in aliases.items())]
    files = [(folder / family / ".modulerc", tcl, "#")]
    if not lmod_reads_tcl_from(folder):
        files.append((folder / family / ".modulerc.lua", lua, "--"))
    for file, lines, comment in files:
        text = "\n".join(lines) + "\n"
        with wrap_os_error(f"write {file}"):
            generated.require_ours_or_free(file, remedy=_REMEDY)
            if not (file.exists() and file.read_bytes().startswith(f"{text}{comment} ".encode())):
                generated.write(file, text, comment=comment)


def remove_default(folder: Path, family: str) -> None:
    """Remove what `write_default` has written."""
    for name in (".modulerc", ".modulerc.lua"):
        if generated.is_ours(file := folder / family / name):
            with wrap_os_error(f"remove {file}"):
                file.unlink()
