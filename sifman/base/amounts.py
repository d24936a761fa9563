"""Sizes and periods as people type them."""

from __future__ import annotations

import re

from sifman.base.text import excerpt

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*"
_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"": 86400, "d": 86400, "day": 86400, "w": 7 * 86400, "week": 7 * 86400, "month": 30 * 86400}


def parse_size(text: str) -> int:
    """Bytes. 1 GB is 10^9; 1 GiB is 2^30, and so is 1 G, as in du, df and Slurm."""
    found = re.fullmatch(_NUMBER + r"(?:([kmgtp])(i?)(b?)|b|)", text.strip().lower())
    if not found:
        raise ValueError(f"'{excerpt(text)}' is not a size such as 500GB or 1.5TB")
    base = 1000 if found[4] and not found[3] else 1024
    unit: int = base ** (1 + "kmgtp".index(found[2]) if found[2] else 0)
    return round(float(found[1]) * unit)


def parse_period(text: str) -> int:
    """Seconds. A bare number is days; a bare m could be minutes or months, and is refused."""
    found = re.fullmatch(_NUMBER + r"([a-z]*)", text.strip().lower())
    unit = found and (found[2] if found[2] in _SECONDS or len(found[2]) < 4 else found[2].removesuffix("s"))
    if not found or unit not in _SECONDS or float(found[1]) * _SECONDS[unit] >= 1 << 36:
        raise ValueError(f"'{excerpt(text)}' is not a period such as 30d, 2w, 12h or 10min")
    return round(float(found[1]) * _SECONDS[unit])
