"""Filling in the environment variables that a path in a user's file mentions."""

from __future__ import annotations

import re
from collections.abc import Mapping

_VARIABLE = re.compile(r"\$(\w+)|\$\{([^}]+)\}", re.ASCII)


def expand_variables(text: str, environ: Mapping[str, str]) -> str:
    """Return the text with $NAME and ${NAME} replaced by their values. A variable that is not set stays as written."""
    return _VARIABLE.sub(lambda match: environ.get(match[1] or match[2], match[0]), text)


def variables_in(text: str) -> list[str]:
    """Return the names of the variables that the text mentions."""
    return [match[1] or match[2] for match in _VARIABLE.finditer(text)]
