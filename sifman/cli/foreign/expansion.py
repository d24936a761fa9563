"""Refusing a variable whose value Apptainer would expand in the container. sifman takes a value as it stands."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.launch.envfile import read_env_file

LITERAL_FLAGS = ("--no-eval", "--compat")
"""With one of these, Apptainer expands nothing either."""
_SHELL_EXPANSION = re.compile(r"\$[\w{(]|`")


def refuse_expansion(assignments: Iterable[str]) -> None:
    """Raise an error if Apptainer would expand a part of one of these NAME=VALUE texts."""
    if assignment := next(filter(_SHELL_EXPANSION.search, assignments), None):
        raise SifmanError(
            f"Apptainer would expand the value of {excerpt(assignment.partition('=')[0])}, and sifman expands nothing",
            "set the variable in the command, with sh -c; or --no-eval, to keep the value as it stands",
            code="foreign-flag",
        )


def read_env_file_of_exec(file: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return a file's variables, unless Apptainer would expand one. The file may be a pipe, so it is read only once."""
    values = read_env_file(file, environ)
    refuse_expansion(f"{name}={value}" for name, value in values.items() if value != environ.get(name))
    return values
