"""The records of what images hold. They only save work: a record that is missing or damaged is made again."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.store.disk import Disk
from sifman.store.layout import CONTENTS, digest_in

T = TypeVar("T")

Part = Literal["gpu", "packages"]
"""Each image has two records, because a start reads the first, and the second may have thousands of entries."""
_PARTS: tuple[Part, ...] = ("gpu", "packages")

READER = 1
"""The version of the code that reads images. Raise it when that learns something, so that all are read again."""


class ContentsRecords:
    """The folder contents/ of a store. A `key` is the name of an image's folder, or `file-` and the key of a file."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def get(self, key: str, part: Part, read: Callable[[JsonObject], T]) -> T | None:
        """Return what `read` makes of a record, or None unless there is one that is sound and up to date."""

        def read_if_up_to_date(record: JsonObject) -> T | None:
            return read(record) if record.get("reader", int) >= READER else None

        return self._disk.record(_file(key, part), read_if_up_to_date)

    def put(self, key: str, part: Part, fields: Mapping[str, Any], *, private: bool) -> None:
        """Write a record. A `private` one is closed to other users, as the image itself is."""
        self._disk.write(_file(key, part), {"reader": READER, **fields}, private=private)

    def remove(self, key: str) -> None:
        """Remove an image's records, if it has any."""
        for part in _PARTS:
            with ignoring(OSError):
                (self._disk.root / _file(key, part)).unlink(missing_ok=True)

    def remove_stale(self, is_stored: Callable[[str], bool], file_seconds: int) -> None:
        """Remove the records of images that no store has, and those of files that were read longer ago than that."""
        for entry in self._disk.entries(CONTENTS):
            with ignoring(OSError):
                record, digest = self._disk.root / CONTENTS / entry, digest_in(entry)
                is_of_lost_image = digest is not None and not is_stored(digest)
                is_of_old_file = digest is None and time.time() - record.stat().st_mtime > file_seconds
                if is_of_lost_image or is_of_old_file:
                    record.unlink()


def _file(key: str, part: Part) -> str:
    return f"{CONTENTS}/{key}.{part}.json"
