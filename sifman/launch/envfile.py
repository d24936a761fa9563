"""`--env` and `--env-file`. Values are literal: nothing in them is expanded or run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.base.textfile import read_text
from sifman.launch.variables import NAME

_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|([^\s'"\\;]+)""")
_QUOTE_IT = "put the whole value in single quotes"


def parse_assignment(text: str, environ: Mapping[str, str], option: str = "--env") -> dict[str, str]:
    """NAME=VALUE, or NAME for the caller's value."""
    name, equals, value = text.partition("=")
    require_name(name, f"{option}: ")
    if not equals and name not in environ:
        raise SifmanError(
            f"{option} {name}: that variable is not set", f"{option} {name}=VALUE", code="variable-not-set"
        )
    return {name: value if equals else environ[name]}


def read_env_file(file: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a file with one NAME=VALUE a line. It may use `export` and comments."""
    values = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        where = f"{file}, line {number}: "  # never the line itself: it may be half of a secret
        assignment = re.sub(r"^export\s+", "", line)
        name, equals, value = assignment.partition("=")
        name = name.strip()
        if not equals and not NAME.fullmatch(name):
            raise SifmanError(f"{where}this is not NAME=VALUE", code="invalid-variable")
        require_name(name, where)
        if value.lstrip().startswith(("'", '"')):
            values[name] = _quoted_value(value.lstrip(), f"{where}the value of {name}")
        elif equals:
            values[name] = _bare_value(value, f"{where}the value of {name}", is_exported=assignment != line)
        elif name in environ:
            values[name] = environ[name]
    return values


def _quoted_value(text: str, what: str) -> str:
    """Return a value that starts with a quote as a shell would read it, but with nothing expanded."""
    value, at = "", 0
    while piece := _PIECE.match(text, at):
        single, double, escaped, plain = piece.groups("")
        value += single + re.sub(r'\\([\\"$`])', r"\1", double) + escaped + plain
        at = piece.end()
    rest = text[at:]
    if rest.startswith(("'", '"')):
        raise SifmanError(f"{what} has a quote that is not closed on this line", code="invalid-variable")
    if not re.fullmatch(r"\s*;?(\s+#.*)?", rest):
        raise SifmanError(f"{what} goes on after its closing quote", _QUOTE_IT, code="invalid-variable")
    return value


def _bare_value(text: str, what: str, *, is_exported: bool) -> str:
    """Return a value without a first quote as Docker would read it, up to a comment. Shell syntax in it is refused."""
    value = re.split(r"\s#", text)[0].strip()
    if re.search(r"""\\([\s$#']|$)""", value) or value.startswith("$'"):
        raise SifmanError(f"{what} has one of the shell's escapes outside quotes", _QUOTE_IT, code="invalid-variable")
    if re.search(r";\s*export\s", value) or (is_exported and re.search(r"\s\w+=|;$", value)):
        raise SifmanError(
            f"{what} is followed by more of a shell's line",
            f"one variable a line; or {_QUOTE_IT}",
            code="invalid-variable",
        )
    return value


def require_name(name: str, where: str = "") -> None:
    if not NAME.fullmatch(name):
        raise SifmanError(
            f"{where}'{excerpt(name, 40)}' is not a variable name: use letters, digits and _", code="invalid-variable"
        )
