"""What sifman says beside its results: to the logger "sifman", unless the command line listens."""

from __future__ import annotations

import functools
from collections.abc import Callable

_INFO, _WARNING = 20, 30

listener: Callable[[str], None] | None = None


def info(text: str, *values: object) -> None:
    _tell(_INFO, text, values)


def warning(text: str, *values: object) -> None:
    _tell(_WARNING, text, values)


@functools.cache
def warn_once(text: str) -> None:
    """Give a warning only the first time, because one command may read a faulty file several times."""
    _tell(_WARNING, "%s", (text,))


def _tell(level: int, text: str, values: tuple[object, ...]) -> None:
    if listener:
        listener(text % values if values else text)
        return
    import logging  # slow to load, and most starts have nothing to say

    logger = logging.getLogger("sifman")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    logger.log(level, text, *values, stacklevel=3)
