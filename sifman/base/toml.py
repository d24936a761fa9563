"""Reading the TOML files that users write, with errors that name the line."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.limits import TOML_KEY_PARTS
from sifman.base.text import excerpt
from sifman.base.textfile import with_plain_spaces

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_STRING = "|".join([r'(?s:"""(?:[^\\]|\\.)*?"{3,5})', r"(?s:'''.*?'{3,5})", r'"(?:[^"\\\n]|\\.)*"', r"'[^'\n]*'"])


def parse_toml(text: str, file: Path) -> Mapping[str, Any]:
    """Return the tables of a TOML text. `file` names it in errors."""
    text = with_plain_layout(text)
    _refuse_deep_keys(text, file)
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


def with_plain_layout(text: str) -> str:
    """Return TOML with a space for each no-break space outside its quotes. Within them it is the user's text."""
    if "\N{NO-BREAK SPACE}" not in text:  # compiling the pattern would slow every start
        return text
    return re.sub(rf"({_STRING}|#.*)|\N{{NO-BREAK SPACE}}", lambda match: match[1] or " ", text)


def location_of(key: str, text: str, file: Path) -> str:
    """Return "FILE, line N: ", with which a message about a key in a TOML file starts."""
    number = _lines_of_keys(text).get(key)
    return f"{file}, line {number}: " if number else f"{file}: "


@lru_cache(maxsize=1)  # a reader asks for each key of its file, and a search for each would take quadratic time
def _lines_of_keys(text: str) -> Mapping[str, int]:
    """Return the number of the first line that each key starts."""
    key_at_start = re.compile(rf"[ \t\[]*({_KEY_PART})[ \t]*[=.\]]")
    numbers: dict[str, int] = {}
    for number, line in enumerate(with_plain_spaces(text).split("\n"), 1):
        if key := key_at_start.match(line):
            numbers.setdefault(key[1].strip("\"'"), number)
    return numbers


def _refuse_deep_keys(text: str, file: Path) -> None:
    if text.count(".") < TOML_KEY_PARTS:  # compiling the pattern would slow every start
        return
    if deep_key := re.search(rf"(?:\.[ \t]*{_KEY_PART}[ \t]*){{{TOML_KEY_PARTS}}}", text):
        number = text.count("\n", 0, deep_key.start()) + 1
        raise SifmanError(
            f"{file}, line {number}: a key is over the limit of {TOML_KEY_PARTS} parts", code="over-limit"
        )
