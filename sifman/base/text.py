"""Formatting text, sizes and times for people to read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_TIME_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def printable(text: str | bytes) -> str:
    """Return the text with its control codes spelt out, so that an image or a registry cannot drive the terminal."""
    text = os.fsdecode(text)
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def excerpt(text: str | bytes, length: int = 120) -> str:
    """Return the start of a text in printable form, for quoting in a message. "..." shows that it was cut."""
    return printable(text[:length]) + ("..." if len(text) > length else "")


def without_login(text: str) -> str:
    """Return the text without the USER:PASSWORD@ of any address in it, and without a conda channel's /t/TOKEN."""
    # The user or the password may hold an @ too. One in a query that follows the host ends no login.
    return re.sub(r"(?<=://)[^/@\s]*@(?:[^/?#@\s]*@)*|/t/[^/\s]+", "", text)


def address_without_login(address: str) -> str:
    """Return one address, which may lack a scheme, without its USER:PASSWORD@. Its path and its query stay whole."""
    return re.sub(r"^(\w+://)?[^/]*@", r"\1", address)


def is_utf8(text: str) -> bool:
    """Return whether UTF-8 can hold the text.

    It cannot hold a lone surrogate. Python puts one in a file name or an argument for each byte of another encoding,
    and JSON can spell one out.
    """
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def nearest(word: str, candidates: Iterable[str], most: int, *, cutoff: float = 0.6) -> list[str]:
    """Return up to `most` candidates that resemble a misspelt word, best first. A `cutoff` of 0 accepts any."""
    return get_close_matches(word, list(candidates), most, cutoff)


def format_list(items: Sequence[str], most: int = 8) -> str:
    """Return the first `most` texts with commas between them, as in "a, b and 3 more"."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def format_count(count: int, noun: str) -> str:
    """Return a number with its noun, as in "1 file" or "2 files"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_size(size: float) -> str:
    """Return a number of bytes in decimal units, as in "512 B", "1.5 GB" or "230 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        # The thresholds are where rounding would reach 1000 and 100.0.
        if size < 999.5:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 99.95 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    """Return a period in its largest whole unit, as in "3 hours"."""
    for unit, unit_seconds in _TIME_UNITS:
        if seconds >= unit_seconds:
            return format_count(int(seconds // unit_seconds), unit)
    return format_count(int(seconds // 1), "second")


def format_age(seconds: float) -> str:
    """Return how long ago something happened, as in "3 hours ago". Less than a minute is "just now"."""
    return f"{format_duration(seconds)} ago" if seconds >= 60 else "just now"
