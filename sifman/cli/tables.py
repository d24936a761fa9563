"""Laying rows out in columns, within a width."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

_GAP = 2
_WIDEST_COLUMN = 60
"""A longer cell does not widen its column, and shifts only its own row."""
_NARROWEST_WRAPPED_COLUMN = 24


def layout(rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """Yield the lines of a table, without its empty columns.

    Columns that do not fit go on a further line, and the last one wraps. No word is ever cut, since it may be a name.
    """
    columns = [column for column in zip(*rows) if any(column)]
    starts = _column_starts(columns, width)
    for row in zip(*columns):
        line, previous_start = "", -1
        for cell, start in zip(row, starts):
            if start <= previous_start:
                yield from _wrap(line, previous_start, width)
                line = ""
            before = line.rstrip() + " " * _GAP if line.strip() else ""
            line, previous_start = before.ljust(start) + cell, start
        yield from _wrap(line, previous_start, width)


def _column_starts(columns: Sequence[Sequence[str]], width: int) -> list[int]:
    """Return the position at which each column starts. One that does not fit starts a further line, indented."""
    starts, position = [], 0
    for number, column in enumerate(columns, 1):
        size = max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN), default=0)
        is_last = number == len(columns)
        needed = min(max(map(len, column)), _NARROWEST_WRAPPED_COLUMN) if is_last else size
        if position + needed > width and position > _GAP:
            position = _GAP
        starts.append(position)
        position += size + _GAP
    return starts


def _wrap(line: str, indent: int, width: int) -> list[str]:
    if not line.strip():
        return []
    if len(line.rstrip()) <= width:
        return [line.rstrip()]
    hanging = " " * (indent or _GAP)
    return textwrap.wrap(line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
