"""Laying rows out in columns, within a width."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

_GAP = 2
_WIDEST = 60
"""One longer cell shifts only its own row."""
_NARROWEST = 24


def layout(rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """Columns that do not fit go on a further line, and the last one wraps. No word is ever cut: it may be a name."""
    columns = [column for column in zip(*rows) if any(column)]
    sizes = [max((len(cell) for cell in column if len(cell) <= _WIDEST), default=0) for column in columns]
    starts, at = [], 0
    for number, size in enumerate(sizes):
        needed = min(max(map(len, columns[number])), _NARROWEST) if number == len(sizes) - 1 else size
        starts.append(at := _GAP if at + needed > width and at > _GAP else at)
        at += size + _GAP
    for row in zip(*columns):
        line, previous = "", -1
        for cell, start in zip(row, starts):
            if start <= previous:
                yield from _wrapped(line, previous, width)
                line = ""
            before = line.rstrip() + " " * _GAP if line.strip() else ""
            line, previous = before.ljust(start) + cell, start
        yield from _wrapped(line, previous, width)


def _wrapped(line: str, indent: int, width: int) -> list[str]:
    if len(line.rstrip()) <= width:
        return [line.rstrip()] if line.strip() else []
    hanging = " " * (indent or _GAP)
    return textwrap.wrap(line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
