"""Reading `--env` and `--env-file`. Values are literal: nothing in them is expanded or run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.base.textfile import read_text
from sifman.launch.variables import VARIABLE_NAME

_PIECE = re.compile(r"""'([^']*)'|"([^"\\]*(?:\\.[^"\\]*)*)"|\\(.)|([^\s'"\\;]+)""")
"""Matches one piece of a shell's word: in single quotes, in double quotes, an escaped character, or plain text."""
_QUOTE_IT = "put the whole value in single quotes"
_LONGEST_NAME_SHOWN = 40


def parse_assignment(text: str, environ: Mapping[str, str], option: str = "--env") -> dict[str, str]:
    """Return the one variable that NAME=VALUE sets. NAME alone takes its value from `environ`.

    `option` is the flag that an error message names.
    """
    name, equals, value = text.partition("=")
    require_variable_name(name, f"{option}: ")
    if not equals and name not in environ:
        raise SifmanError(
            f"{option} {name}: that variable is not set",
            f"{option} {name}=VALUE",
            code="variable-not-set",
        )
    return {name: value if equals else environ[name]}


def read_env_file(file: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a file with one NAME=VALUE a line. It may use `export` and comments."""
    values = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        location = f"{file}, line {number}: "  # never the line itself: it may be half of a secret
        assignment = re.sub(r"^export\s+", "", line)
        name, equals, value = assignment.partition("=")
        name = name.strip()
        if not equals and not VARIABLE_NAME.fullmatch(name):
            raise SifmanError(f"{location}this is not NAME=VALUE", code="invalid-variable")
        require_variable_name(name, location)

        subject = f"{location}the value of {name}"
        if value.lstrip().startswith(("'", '"')):
            values[name] = _quoted_value(value.lstrip(), subject)
        elif equals:
            values[name] = _bare_value(value, subject, is_exported=assignment != line)
        elif name in environ:
            values[name] = environ[name]
    return values


def require_variable_name(name: str, location: str = "") -> None:
    """Raise an error unless `name` can be a variable's name. `location` starts the message."""
    if not VARIABLE_NAME.fullmatch(name):
        raise SifmanError(
            f"{location}'{excerpt(name, _LONGEST_NAME_SHOWN)}' is not a variable name: use letters, digits and _",
            code="invalid-variable",
        )


def _quoted_value(text: str, subject: str) -> str:
    """Return a value that starts with a quote as a shell would read it, but with nothing expanded.

    `subject` starts the message of an error.
    """
    value, position = "", 0
    while piece := _PIECE.match(text, position):
        single, double, escaped, plain = piece.groups("")
        value += single + re.sub(r'\\([\\"$`])', r"\1", double) + escaped + plain
        position = piece.end()
    rest = text[position:]
    if rest.startswith(("'", '"')):
        raise SifmanError(f"{subject} has a quote that is not closed on this line", code="invalid-variable")
    if not re.fullmatch(r"(\s*;)?(\s+#.*)?", rest):
        raise SifmanError(f"{subject} goes on after its closing quote", _QUOTE_IT, code="invalid-variable")
    return value


def _bare_value(text: str, subject: str, *, is_exported: bool) -> str:
    """Return a value without a first quote as Docker would read it, up to a comment. Shell syntax in it is refused."""
    value = re.split(r"\s#", text)[0].strip()
    if re.search(r"""\\([\s$#']|$)""", value) or value.startswith("$'"):
        raise SifmanError(
            f"{subject} has one of the shell's escapes outside quotes",
            _QUOTE_IT,
            code="invalid-variable",
        )
    if re.search(r";\s*export\s", value) or (is_exported and re.search(r"\s\w+=|;$", value)):
        raise SifmanError(
            f"{subject} is followed by more of a shell's line",
            f"one variable a line; or {_QUOTE_IT}",
            code="invalid-variable",
        )
    return value
