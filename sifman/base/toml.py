"""Reading the TOML files that users write, with errors that name the line."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def parse_toml(text: str, file: Path) -> Mapping[str, Any]:
    """Return the tables of a TOML text. `file` names it in errors."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Before Python 3.14, the parser gives the line number only as part of its message.
        cause, _, position = str(error).partition(" (at ")
        line_match = re.match(r"line (\d+)", position)
        lines = text.rstrip("\n").split("\n")
        number = min(int(line_match[1]), len(lines)) if line_match else len(lines)
        raise SifmanError(
            f"{file}, line {number}: {excerpt(cause)}: {excerpt(lines[number - 1].strip(), 60)}",
            'write key = "text" or key = ["one", "two"], with straight quotes',
            code="invalid-toml",
        ) from error


def location_of(key: str, text: str, file: Path) -> str:
    """Return "FILE, line N: ", with which a message about a key in a TOML file starts."""
    key_match = re.search(rf"""(?m)^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text)
    if not key_match:
        return f"{file}: "
    number = text.count("\n", 0, key_match.start()) + 1
    return f"{file}, line {number}: "
