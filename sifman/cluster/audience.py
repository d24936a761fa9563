"""Who can read a file, by its mode and those of the folders above it. Access control lists are not looked at."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import NamedTuple

_OWNER = -1


class _Gate(NamedTuple):
    path: Path
    group: int
    """The id of the group that may pass this folder or read this file; _OWNER if only its owner may."""


def closed_to_readers_of(published: Path, needed: Path) -> Path | None:
    """The folder or file that keeps some readers of `published` from `needed`."""
    groups = {gate.group for gate in _gates(published)}
    if _OWNER in groups:
        return None
    return next((gate.path for gate in _gates(needed) if gate.group not in groups), None)


def _gates(path: Path) -> list[_Gate]:
    real, gates = Path(os.path.realpath(path)), []
    for step in (*reversed(path.parents), *reversed(real.parents), real):
        status = step.stat()
        bit = 0o1 if stat.S_ISDIR(status.st_mode) else 0o4
        if not status.st_mode & bit:
            gates.append(_Gate(step, status.st_gid if status.st_mode & bit << 3 else _OWNER))
    return gates
