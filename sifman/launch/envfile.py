"""`--env` and `--env-file`. Values are literal: nothing in them is expanded or run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.base.textfile import read_text
from sifman.launch.variables import NAME

_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(#.*)?""")


def parse_assignment(text: str, environ: Mapping[str, str], option: str = "--env") -> dict[str, str]:
    """NAME=VALUE, or NAME for the caller's value."""
    name, equals, value = text.partition("=")
    require_name(name, f"{option}: ")
    if not equals and name not in environ:
        raise SifmanError(f"{option} {name}: that variable is not set", f"{option} {name}=VALUE")
    return {name: value if equals else environ[name]}


def read_env_file(file: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """One NAME=VALUE a line, with `export`, comments and one pair of quotes allowed."""
    values = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        where = f"{file}, line {number}: "
        name, equals, value = (part.strip() for part in re.sub(r"^export\s+", "", line).partition("="))
        if not equals and not NAME.fullmatch(name):  # do not show the line: it may be half of a secret
            raise SifmanError(f"{where}this is not NAME=VALUE")
        require_name(name, where)
        if quoted := _QUOTED.fullmatch(value):
            values[name] = quoted[2]
        elif value[:1] in ("'", '"') and value.count(value[0]) == 1:
            raise SifmanError(f"{where}the quote in the value of {name} is not closed on this line")
        elif equals:
            values[name] = re.split(r"\s+#", value)[0]
        elif name in environ:
            values[name] = environ[name]
    return values


def require_name(name: str, where: str = "") -> None:
    if not NAME.fullmatch(name):
        raise SifmanError(f"{where}'{excerpt(name, 40)}' is not a variable name: use letters, digits and _")
