"""The build cache: the results of a Dockerfile's steps, one file for each, in a store's folder steps/.

A step may hold what a later one deletes, and nothing shows whether its content is what its key says. So a file is
closed to all but its owner, and is used by nobody else. Anybody's clean-up may remove it at any time.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.log import ignoring, logger
from sifman.store.disk import Disk
from sifman.store.layout import STEPS, name_hash


@dataclass(frozen=True)
class CacheFile:
    """One file of the build cache."""

    path: Path
    size: int
    last_use: float
    owner: int


class BuildCache:
    """The folder steps/ of a store."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def find(self, key: str) -> Path | None:
        """Return this user's file of that key, if there is one."""
        path = self._path(key)
        with ignoring(OSError):
            if path.exists() and path.lstat().st_uid == os.geteuid():
                return path
        return None

    def put(self, key: str, file: Path) -> Path:
        """Move a private file from a workspace into the cache, and return its new path."""
        with self._disk.writing():
            return file.replace(self._path(key))

    def mark_used(self, keys: Sequence[str]) -> None:
        """Record the use of one build's steps. The first counts as the newest, because the others need it."""
        now = time.time()
        for age, key in enumerate(keys):
            with ignoring(OSError):
                os.utime(self._path(key), (now - age, now - age))

    def files(self) -> list[CacheFile]:
        """Return the files of all users, the most recently used first."""
        files = []
        for name in self._disk.entries(STEPS):
            with ignoring(OSError):
                path = self._disk.root / STEPS / name
                status = path.lstat()
                files.append(CacheFile(path=path, size=status.st_size, last_use=status.st_mtime, owner=status.st_uid))
        return sorted(files, key=lambda file: file.last_use, reverse=True)

    def trim(self, limit: int) -> None:
        """Remove this user's least recently used files, until the rest take no more than `limit` bytes."""
        self.remove(_overflow([file for file in self.files() if file.owner == os.geteuid()], limit))

    def unwanted(self, unused_for: float, room: int | None) -> list[CacheFile]:
        """Return the files that have been unused for that many seconds, and the oldest that do not fit into `room`."""
        files, oldest_to_keep = self.files(), time.time() - unused_for
        recent = [file for file in files if unused_for and file.last_use > oldest_to_keep]
        return files[len(recent) :] + ([] if room is None else _overflow(recent, room))

    def remove(self, files: Sequence[CacheFile]) -> None:
        """Remove these files, as far as they are still there."""
        for file in files:
            logger.debug("removing %s from the build cache", file.path.name)
            with ignoring(OSError):
                file.path.unlink()

    def _path(self, key: str) -> Path:
        return self._disk.root / STEPS / name_hash(key, str(os.geteuid()))


def _overflow(files: Sequence[CacheFile], limit: int) -> list[CacheFile]:
    """Return the files that find no room in `limit` bytes, if each is given room in its turn."""
    excess = []
    for file in files:
        if file.size > limit:
            excess.append(file)
        else:
            limit -= file.size
    return excess
