"""The text of a module file, in Tcl for both module systems or in Lua for Lmod."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.text import printable


@dataclass(frozen=True)
class Modulefile:
    """What a module file says. All that it does is to put one folder on PATH, and perhaps to warn."""

    whatis: Sequence[str]
    """The lines for `module whatis`."""
    help: Sequence[str]
    """The lines for `module help`."""
    conflict: str
    """The name of the modules that cannot be loaded beside this one."""
    bin_folder: str
    warning: str = ""
    """What loading the module prints."""

    def tcl(self) -> str:
        """Return the module file in Tcl."""
        lines = [
            "#%Module1.0",
            "proc ModulesHelp {} {",
            *(f"    puts stderr {_tcl_string(_safe_prose(line))}" for line in self.help),
            "}",
            *(f"module-whatis {_tcl_string(_safe_prose(line))}" for line in self.whatis),
            f"conflict {_tcl_string(self.conflict)}",
            f"prepend-path PATH {_tcl_string(self.bin_folder)}",
        ]
        if self.warning:
            lines += [
                "if {[module-info mode load]} {",
                f"    puts stderr {_tcl_string(_safe_prose(self.warning))}",
                "}",
            ]
        return "\n".join(lines) + "\n"

    def lua(self) -> str:
        """Return the module file in Lua."""
        help_text = "\n".join(map(_safe_prose, self.help))
        lines = [
            f"help({_lua_string(help_text)})",
            *(f"whatis({_lua_string(_safe_prose(line))})" for line in self.whatis),
            f"conflict({_lua_string(self.conflict)})",
            f'prepend_path("PATH", {_lua_string(self.bin_folder)})',
        ]
        if self.warning:
            lines.append(f'if mode() == "load" then LmodMessage({_lua_string(_safe_prose(self.warning))}) end')
        return "\n".join(lines) + "\n"


def lmod_reads_tcl_from(folder: Path) -> bool:
    """Return whether Lmod can read files in Tcl from a folder. It cannot if the path has a space or a quote."""
    return not re.search('[ "]', str(folder))


def _safe_prose(text: str) -> str:
    """Return the text without control codes, and with a space inside each ]] or ]=].

    Lmod turns Tcl into Lua with long brackets, and keeps its cache that way, without looking for their end in the text.
    """
    return re.sub(r"\](?==*\])", "] ", printable(text))


def _tcl_string(text: str) -> str:
    return '"' + re.sub(r'([\\"$\[\]{}])', r"\\\1", text) + '"'


def _lua_string(text: str) -> str:
    return '"' + re.sub(r'([\\"])', r"\\\1", text).replace("\n", "\\n") + '"'
