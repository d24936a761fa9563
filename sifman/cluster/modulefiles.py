"""The text of a module file, in Tcl for both module systems or in Lua for Lmod."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.text import printable


@dataclass(frozen=True)
class Modulefile:
    whatis: Sequence[str]
    help: Sequence[str]
    conflict: str
    bin: str

    def tcl(self) -> str:
        lines = ["#%Module1.0", "proc ModulesHelp {} {"]
        lines += [f"    puts stderr {_tcl(_prose(line))}" for line in self.help]
        lines += ["}", *(f"module-whatis {_tcl(_prose(line))}" for line in self.whatis)]
        return "\n".join([*lines, f"conflict {_tcl(self.conflict)}", f"prepend-path PATH {_tcl(self.bin)}", ""])

    def lua(self) -> str:
        text = "\n".join(map(_prose, self.help))
        lines = [f"help({_lua(text)})", *(f"whatis({_lua(_prose(line))})" for line in self.whatis)]
        return "\n".join([*lines, f"conflict({_lua(self.conflict)})", f'prepend_path("PATH", {_lua(self.bin)})', ""])


def _prose(text: str) -> str:
    """Lmod turns Tcl into Lua with long brackets, and keeps its cache that way, without looking for their end."""
    return re.sub(r"\](?==*\])", "] ", printable(text))


def _tcl(text: str) -> str:
    return '"' + re.sub(r'([\\"$\[\]{}])', r"\\\1", text) + '"'


def _lua(text: str) -> str:
    return '"' + re.sub(r'([\\"])', r"\\\1", text).replace("\n", "\\n") + '"'
