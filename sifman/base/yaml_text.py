"""Reading the YAML files that users write, with errors that name the line."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from sifman.base.errors import SifmanError

_STRAY_BLANKS = re.compile(r"(?m)(?<=[-:])[ \t]+|(?<=\S)[ \t]+(?=#|$)|^[ \t]+(?=#|$)")


def with_plain_blanks(text: str) -> str:
    """Return YAML with spaces for non-breaking ones, and for the tabs that micromamba allows. No position changes."""
    return _STRAY_BLANKS.sub(lambda blanks: " " * len(blanks[0]), text.replace("\N{NO-BREAK SPACE}", " "))


def load_yaml(text: str, file: Path, *, code: str = "invalid-recipe") -> Any:
    """Return what a YAML text holds. Every value stays text: a version 3.10 must not become 3.1."""
    try:
        return yaml.load(with_plain_blanks(text), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{file}, line {mark.line + 1}" if mark else file
        problem = getattr(error, "problem", None) or "it is malformed"
        raise SifmanError(f"{location}: this is not YAML: {problem}", code=code) from error
