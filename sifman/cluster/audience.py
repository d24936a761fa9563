"""Who can read a file, by its mode and those of the folders above it. Access control lists are not looked at."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Restriction:
    """A folder that not everybody may enter, or a file that not everybody may read."""

    path: Path
    group: int | None
    """The id of the group that is let in. It is None if only the owner is."""


def closed_to_readers_of(published: Path, needed: Path) -> Path | None:
    """Return the folder or file that keeps some readers of `published` from `needed`, or None if there is none."""
    groups_of_readers = {restriction.group for restriction in _restrictions(published)}
    if None in groups_of_readers:  # nobody else can read it
        return None
    for restriction in _restrictions(needed):
        if restriction.group not in groups_of_readers:
            return restriction.path
    return None


def _restrictions(path: Path) -> list[_Restriction]:
    """Return the restrictions on the way to a file, both as its path is written and as its links lead."""
    real_path, restrictions = Path(os.path.realpath(path)), []
    for step in (*reversed(path.parents), *reversed(real_path.parents), real_path):
        status = step.stat()
        if stat.S_ISDIR(status.st_mode):
            for_others, for_group = stat.S_IXOTH, stat.S_IXGRP
        else:
            for_others, for_group = stat.S_IROTH, stat.S_IRGRP
        if not status.st_mode & for_others:
            restrictions.append(_Restriction(path=step, group=status.st_gid if status.st_mode & for_group else None))
    return restrictions
