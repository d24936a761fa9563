"""How generated scripts start this copy of sifman, whatever the caller's PATH and Python settings are."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import sifman
from sifman.base.errors import SifmanError
from sifman.base.programs import run_command

_SECONDS = 60
_TRIAL = "import click, requests, sifman; print(ascii(sifman.__file__))"


@dataclass(frozen=True)
class Interpreter:
    start: tuple[str, ...]
    folders: tuple[str, ...]
    """Where sifman and its libraries are, if an isolated Python would not look there, as after pip install --user."""

    def command_line(self) -> list[str]:
        return self.calling("sifman.cli.main") if self.folders else [*self.start, "-m", "sifman"]

    def calling(self, module: str) -> list[str]:
        path = f"import sys; sys.path[:0] = {list(self.folders)!a}; " if self.folders else ""
        return [*self.start, "-c", f"{path}from {module} import main; main()"]


def own_files() -> list[Path]:
    """What another user must be able to read."""
    return [Path(sys.executable), Path(sifman.__file__)]


@functools.cache
def interpreter() -> Interpreter:
    python = (sys.executable, "-I")
    # A Python from a site's module may find its own library only through this variable.
    with_libraries = ("/usr/bin/env", f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}", *python)
    home = os.path.dirname(os.path.dirname(os.path.abspath(sifman.__file__)))
    others = (os.path.abspath(folder) for folder in sys.path[1:] if os.path.isdir(folder))
    folders = tuple(dict.fromkeys([*others, home]))
    for start in (python, with_libraries):
        for extra in ((), folders):
            code = f"import sys; sys.path[:0] = {list(extra)!a}; {_TRIAL}"
            answer = run_command([*start, "-c", code], _SECONDS, env={})
            if answer.out.strip() == ascii(sifman.__file__):
                return Interpreter(start, extra)
    raise SifmanError(
        f"{sys.executable} cannot start sifman without your environment: {answer.complaint}",
        "install sifman into a virtual environment",
        code="python-not-isolated",
    )
