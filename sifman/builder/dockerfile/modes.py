"""The values of `COPY --chmod`: an octal mode, or changes in the notation of chmod, such as u=rwX,go=rX."""

from __future__ import annotations

import re

from sifman.base.text import excerpt
from sifman.builder.dockerfile.faults import InstructionError

_CLAUSE = re.compile(r"(?P<people>[ugoa]*)(?P<changes>(?:[-+=][rwxXst]*)+)")
_BITS_OF_PEOPLE = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS_OF_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


def changed_mode(mode: int, change: str, *, is_folder: bool) -> int:
    """Return the mode that a file has after the change. An empty change leaves it as it is."""
    if re.fullmatch("0?[0-7]{1,4}", change):
        return int(change, 8)
    for text in change.split(",") if change else ():
        clause = _CLAUSE.fullmatch(text)
        if not clause:
            raise InstructionError(f"--chmod={excerpt(change)} is not a mode such as 755 or u+x")
        people = _union(clause["people"] or "a", _BITS_OF_PEOPLE)
        for operator, rights in re.findall(r"([-+=])(\w*)", clause["changes"]):
            may_execute = is_folder or mode & _BITS_OF_RIGHTS["x"]
            bits = people & _union(rights.replace("X", "x" if may_execute else ""), _BITS_OF_RIGHTS)
            if operator == "=":
                mode &= ~people
            mode = mode & ~bits if operator == "-" else mode | bits
    return mode


def _union(letters: str, bits_of: dict[str, int]) -> int:
    bits = 0
    for letter in letters:
        bits |= bits_of[letter]
    return bits
