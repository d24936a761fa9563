"""Writing layer segments into a SIF.

Each segment goes straight to its place, which is known once all the segments before it are finished. So the disk
writes while the processors convert, and most bytes are written only once.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import append_range, hash_range, private_opener, sha256_of, start_writing, uncache
from sifman.base.log import logger
from sifman.sif.segments import Segment

_STRETCH_BYTES = 32 << 20
"""How much of a borrowed segment is hashed and copied at a time."""


class DamagedSegmentError(SifmanError):
    """A segment in another SIF does not match its hash, or that SIF is gone."""

    code = "damaged-image"

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged or gone", "sifman verify --repair")
        self.file = file


class SifWriter:
    """An unfinished SIF, whose segments lie one after the other from the offset `start`. They are numbered from 0."""

    def __init__(self, output: BinaryIO, start: int) -> None:
        self.file = Path(output.name)
        self._output = output
        self._start = start
        self._sizes: dict[int, int] = {}

    def set_size(self, number: int, size: int) -> None:
        """Record the size of a finished segment, on which the places of the later ones depend."""
        self._sizes[number] = size

    def start_of(self, number: int) -> int | None:
        """Return a segment's offset in the SIF, or None while an earlier one is unfinished."""
        if any(earlier not in self._sizes for earlier in range(number)):
            return None
        return self._start + sum(self._sizes[earlier] for earlier in range(number))

    def place(self, segment: Segment, number: int, pool: Executor) -> Segment:
        """Return the segment as it lies in the SIF, copied there if need be. Earlier ones must be finished."""
        start = self.start_of(number)
        assert start is not None
        if segment.file != self.file:
            self._output.seek(start)
            copy_segment(segment, self._output, pool)
        return replace(segment, file=self.file, offset=start, is_borrowed=False)

    def start_writing(self) -> None:
        """Have the disk begin on what is written so far, so that the final flush has little left to wait for."""
        start_writing(self._output)


class SegmentSpool:
    """Where a new segment is written: to a file of its own, and to the SIF as soon as its place there is known.

    `file` and `offset` say where the segment lies at present.
    """

    def __init__(self, sif: SifWriter, number: int) -> None:
        self._sif = sif
        self._number = number
        self.file = sif.file.with_suffix(f".{number}.part")
        self.offset = 0
        self._output: BinaryIO = open(self.file, "x+b", opener=private_opener)  # noqa: SIM115

    def write(self, data: bytes, /) -> None:
        """Append bytes to the segment."""
        if self.file != self._sif.file:
            start = self._sif.start_of(self._number)
            if start is not None:
                self._move_into_sif(start)
        self._output.write(data)

    def close(self) -> None:
        """Close the file that holds the segment."""
        self._output.close()

    def _move_into_sif(self, start: int) -> None:
        with self._output as own_file:
            self._output = open(self._sif.file, "r+b")  # noqa: SIM115
            self._output.seek(start)
            own_file.flush()
            append_range(self._output, own_file, 0, own_file.tell())
        self.file.unlink()
        self.file, self.offset = self._sif.file, start


def copy_segment(segment: Segment, output: BinaryIO, pool: Executor) -> None:
    """Append a segment to `output`. A borrowed one is checked against its hash, so that damage does not spread."""
    logger.debug("copying a segment of %d bytes from %s", segment.listing.size, segment.file)
    with _open_file_of(segment) as source:
        if segment.is_borrowed:
            _copy_and_check(segment, source, output, pool)
        else:
            append_range(output, source, segment.offset, segment.listing.size)


def _copy_and_check(segment: Segment, source: BinaryIO, output: BinaryIO, pool: Executor) -> None:
    """Hash and copy in step. So each stretch is read once, and gigabytes of an old image never fill the memory."""
    digest = hashlib.sha256()
    end = segment.offset + segment.listing.size
    for start in range(segment.offset, end, _STRETCH_BYTES):
        size = min(end - start, _STRETCH_BYTES)
        hashing = pool.submit(hash_range, digest, source, start, size)
        try:
            append_range(output, source, start, size)
        finally:
            hashing.result()
        # From the segment's start, because the kernel keeps a group of pages that a range only cuts into.
        uncache(source, segment.offset, start + size - segment.offset)
    if digest.hexdigest() != segment.sha256:
        raise DamagedSegmentError(segment.file)


@contextmanager
def open_checked(segment: Segment, pool: Executor) -> Iterator[BinaryIO]:
    """Open a segment's file for reading in any order. A borrowed segment is checked against its hash meanwhile."""
    with _open_file_of(segment) as source:
        if not segment.is_borrowed:
            yield source
            return
        hashing = pool.submit(sha256_of, source, segment.offset, segment.listing.size)
        try:
            yield source
        finally:
            if hashing.result() != segment.sha256:
                raise DamagedSegmentError(segment.file)


@contextmanager
def _open_file_of(segment: Segment) -> Iterator[BinaryIO]:
    try:
        source = open(segment.file, "rb")  # noqa: SIM115
    except FileNotFoundError as error:
        if segment.is_borrowed:  # a clean-up has taken it
            raise DamagedSegmentError(segment.file) from error
        raise
    with source:
        if segment.is_borrowed and os.fstat(source.fileno()).st_size < segment.offset + segment.listing.size:
            raise DamagedSegmentError(segment.file)
        yield source
