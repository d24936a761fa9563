"""Reading sizes and periods as people type them."""

from __future__ import annotations

import re

from sifman.base.text import excerpt

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
LONGEST_PERIOD = 1 << 36
"""The bound on any period or time, in seconds. It is about 2,000 years, so that a date can still show it."""

_NUMBER = r"(?P<number>[0-9]{1,18}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*"
_SIZE = _NUMBER + r"(?:(?P<prefix>[kmgtp])(?P<suffix>i?b?)|b|)"
_PERIOD = _NUMBER + r"(?P<unit>[a-z]*)"
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hour", "hours"), HOUR),
    **dict.fromkeys(("", "d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY),
    **dict.fromkeys(("month", "months"), 30 * DAY),
}


def parse_size(text: str) -> int:
    """Return a size in bytes, or raise ValueError. 1 GB is 10^9; 1 GiB is 2^30, and so is 1 G, as in du and Slurm."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match:
        raise ValueError(f"'{excerpt(text)}' is not a size such as 500GB or 1.5TB")
    base = 1000 if match["suffix"] == "b" else 1024
    unit: int = base ** _POWERS.get(match["prefix"], 0)
    return round(float(match["number"]) * unit)


def parse_period(text: str) -> int:
    """Return a period in seconds, or raise ValueError.

    A bare number means days. A bare m is refused, because it could mean minutes or months.
    """
    match = re.fullmatch(_PERIOD, text.strip().lower())
    if match and match["unit"] in _SECONDS:
        seconds = float(match["number"]) * _SECONDS[match["unit"]]
        if seconds < LONGEST_PERIOD:
            return round(seconds)
    raise ValueError(f"'{excerpt(text)}' is not a period such as 30d, 2w, 12h or 10min")
