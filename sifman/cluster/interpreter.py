"""How generated scripts start this copy of sifman, whatever the caller's PATH and Python settings are."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import sifman
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.programs import run_command

_TRIAL_SECONDS = 60
_TRIAL = "import click, requests, sifman; print(ascii(sifman.__file__))"


@dataclass(frozen=True)
class Interpreter:
    """A way to start an isolated Python that finds this copy of sifman."""

    python: tuple[str, ...]
    """The command that starts Python."""
    folders: tuple[str, ...]
    """Where sifman and its libraries are, if an isolated Python would not look there, as after pip install --user."""

    def command_line(self) -> list[str]:
        """Return the words that stand for the command `sifman`."""
        return self.calling("sifman.cli.main") if self.folders else [*self.python, "-m", "sifman"]

    def calling(self, module: str) -> list[str]:
        """Return the command that calls the function `main` of a module."""
        return self.running(f"from {module} import main; main()")

    def running(self, code: str) -> list[str]:
        """Return the command that runs a line of Python."""
        extend_path = f"import sys; sys.path[:0] = {list(self.folders)!a}; " if self.folders else ""
        return [*self.python, "-c", extend_path + code]


def own_files() -> list[Path]:
    """Return the files of sifman and its Python that another user must be able to read."""
    return [Path(sys.executable), Path(sifman.__file__)]


def find_interpreter(environ: Mapping[str, str]) -> Interpreter:
    """Return the plainest way to start sifman that works in an empty environment. Each try starts a Python."""
    for interpreter in _candidates(environ):
        result = run_command(interpreter.running(_TRIAL), _TRIAL_SECONDS, env={})
        if result.out.strip() == ascii(sifman.__file__):
            return interpreter
        logger.debug(
            "%s with %d more folders on its path does not load this sifman: %s",
            interpreter.python[0],
            len(interpreter.folders),
            result.last_message,
        )
    raise SifmanError(
        f"{sys.executable} cannot start sifman without your environment: {result.last_message}",
        "install sifman into a virtual environment",
        code="python-not-isolated",
    )


def _candidates(environ: Mapping[str, str]) -> list[Interpreter]:
    isolated = (sys.executable, "-I")
    # A Python from a site's module may find its own library only through this variable.
    with_libraries = ("/usr/bin/env", f"LD_LIBRARY_PATH={environ.get('LD_LIBRARY_PATH', '')}", *isolated)
    search_path = [os.path.abspath(folder) for folder in sys.path[1:] if os.path.isdir(folder)]
    above_sifman = os.path.dirname(os.path.dirname(os.path.abspath(sifman.__file__)))
    folders = tuple(dict.fromkeys([*search_path, above_sifman]))
    return [
        Interpreter(python=isolated, folders=()),
        Interpreter(python=isolated, folders=folders),
        Interpreter(python=with_libraries, folders=()),
        Interpreter(python=with_libraries, folders=folders),
    ]
