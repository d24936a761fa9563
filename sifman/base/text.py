"""Text for people to read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def printable(text: str | bytes) -> str:
    """Spell out control codes, so that text from an image or a registry cannot drive the terminal."""
    text = os.fsdecode(text)
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def excerpt(text: str | bytes, length: int = 120) -> str:
    return printable(text[:length]) + ("..." if len(text) > length else "")


def format_list(items: Sequence[str], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def nearest(word: str, candidates: Iterable[str], most: int, *, cutoff: float = 0.6) -> list[str]:

    return get_close_matches(word, list(candidates), most, cutoff)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 99.95 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    units = ((86400, "day"), (3600, "hour"), (60, "minute"))
    length, unit = next((item for item in units if seconds >= item[0]), (1, "second"))
    return format_count(int(seconds // length), unit)


def format_age(seconds: float) -> str:
    return f"{format_duration(seconds)} ago" if seconds >= 60 else "just now"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def is_utf8(text: str) -> bool:
    """False for a name or an argument that came with bytes of another encoding."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)
