"""Filling in the environment variables that a path in a user's file mentions."""

from __future__ import annotations

import re
from collections.abc import Mapping

from sifman.base.process_id import user_name

_VARIABLE = re.compile(r"\$(\w+)|\$\{([^{}]+)\}", re.ASCII)


def expand_variables(text: str, environ: Mapping[str, str]) -> str:
    """Return the text with $NAME and ${NAME} replaced by their values. A variable that is not set stays as written."""
    return _VARIABLE.sub(lambda match: _with_user(environ).get(match[1] or match[2], match[0]), text)


def first_unset_variable(text: str, environ: Mapping[str, str]) -> str | None:
    """Return the name of a variable that the text mentions although it is empty or not set."""
    names = (match[1] or match[2] for match in _VARIABLE.finditer(text))
    return next((name for name in names if not _with_user(environ).get(name)), None)


def _with_user(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Return the variables with USER among them, which cron does not set."""
    return environ if environ.get("USER") else {**environ, "USER": user_name()}
