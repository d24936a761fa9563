"""Taking a layer segment out of another SIF. It is checked on the way, so that damage does not spread."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import copy_range, read_range, sha256_of, uncache
from sifman.base.log import logger
from sifman.sif.segment_sums import SegmentHasher, SegmentSums, crc_of, stretches
from sifman.sif.segments import Segment


class DamagedSegmentError(SifmanError):
    """A segment in another SIF does not match its checksum, or that SIF is gone."""

    code = "damaged-image"

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged or gone", "sifman verify --repair")
        self.file = file


class ParallelCopy:
    """The copy of a borrowed segment that has a quick sum, to the offset `position` in `output`.

    It starts at once. The pool's threads each check and copy one stretch at a time, so that the stretch is read from
    the disk only once, and gigabytes of an old image never fill the memory.
    """

    def __init__(self, segment: Segment, output: BinaryIO, position: int, pool: Executor) -> None:
        logger.debug("copying a segment of %d bytes from %s, in parallel", segment.listing.size, segment.file)
        self._segment = segment
        self._output = output
        self._position = position
        self._crcs = [pool.submit(self._copy_stretch, start, size) for start, size in stretches(segment.listing.size)]

    def finish(self) -> None:
        """Wait for the copy, and raise an error unless it is sound."""
        try:
            crcs = [crc.result() for crc in self._crcs]
        finally:
            self.cancel()
        if SegmentSums.of(self._segment.sums.sha256, crcs) != self._segment.sums:
            raise DamagedSegmentError(self._segment.file)

    def cancel(self) -> None:
        """Drop the stretches that no thread has begun."""
        for crc in self._crcs:
            crc.cancel()

    def _copy_stretch(self, start: int, size: int) -> int:
        """Copy one stretch, and return its CRC-32."""
        offset = self._segment.offset + start
        with _open_borrowed(self._segment) as source:
            crc = crc_of(source, offset, size)
            copy_range(self._output, source, offset=offset, position=self._position + start, size=size)
            uncache(source, offset, size)
        return crc


def copy_in_order(segment: Segment, output: BinaryIO, position: int, pool: Executor) -> SegmentSums:
    """Copy a borrowed segment that has only its SHA-256 to be checked against, and return both of its sums."""
    logger.debug("copying a segment of %d bytes from %s, in order", segment.listing.size, segment.file)
    hasher = SegmentHasher()
    with _open_borrowed(segment) as source:
        for start, size in stretches(segment.listing.size):
            offset = segment.offset + start
            copying = pool.submit(copy_range, output, source, offset=offset, position=position + start, size=size)
            try:
                for chunk in read_range(source, offset, size):
                    hasher.update(chunk)
            finally:
                copying.result()
            # From the segment's start, because the kernel keeps a group of pages that a range only cuts into.
            uncache(source, segment.offset, start + size)
    sums = hasher.sums()
    if sums.sha256 != segment.sums.sha256:
        raise DamagedSegmentError(segment.file)
    return sums


@contextmanager
def open_checked(segment: Segment, pool: Executor) -> Iterator[BinaryIO]:
    """Open a segment's file for reading in any order. A borrowed segment is checked against its hash meanwhile."""
    if not segment.is_borrowed:
        with open(segment.file, "rb") as source:
            yield source
        return
    with _open_borrowed(segment) as source:
        hashing = pool.submit(sha256_of, source, segment.offset, segment.listing.size)
        try:
            yield source
        finally:
            if hashing.result() != segment.sums.sha256:
                raise DamagedSegmentError(segment.file)


@contextmanager
def _open_borrowed(segment: Segment) -> Iterator[BinaryIO]:
    try:
        source = open(segment.file, "rb")  # noqa: SIM115
    except FileNotFoundError as error:  # a clean-up has taken it
        raise DamagedSegmentError(segment.file) from error
    with source:
        if os.fstat(source.fileno()).st_size < segment.offset + segment.listing.size:
            raise DamagedSegmentError(segment.file)
        yield source
