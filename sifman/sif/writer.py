"""Writing layer segments into a SIF.

Each segment goes straight to its place, which is known once all the segments before it are finished. So the disk
writes while the processors convert, and most bytes are written only once.
"""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from sifman.base.files import append_range, copy_range, private_opener, start_writing
from sifman.base.log import logger
from sifman.base.threads import Pool
from sifman.sif.borrowing import ParallelCopy, copy_in_order
from sifman.sif.segment_sums import SegmentSums
from sifman.sif.segments import Segment

_MOST_COPYING_THREADS = 4
"""A local file system lets one thread write to a file at a time, so more of them would only wait."""


class SifWriter:
    """An unfinished SIF, whose segments lie one after the other from the offset `start`. They are numbered from 0.

    Up to `threads` threads copy borrowed segments into it. They are its own, so that no download waits behind them.
    """

    def __init__(self, output: BinaryIO, start: int, threads: int) -> None:
        self.file = Path(output.name)
        self._output = output
        self._start = start
        self._sizes: dict[int, int] = {}
        self._copying_threads = min(threads, _MOST_COPYING_THREADS)
        self._pool: Pool | None = None
        self._copies: list[ParallelCopy] = []

    def set_size(self, number: int, size: int) -> None:
        """Record the size of a finished segment, on which the places of the later ones depend."""
        self._sizes[number] = size

    def start_of(self, number: int) -> int | None:
        """Return a segment's offset in the SIF, or None while an earlier one is unfinished."""
        if any(earlier not in self._sizes for earlier in range(number)):
            return None
        return self._start + sum(self._sizes[earlier] for earlier in range(number))

    def place(self, segment: Segment, number: int) -> Segment:
        """Return the segment as it lies in the SIF, copied there if need be. Earlier ones must be finished.

        A borrowed segment is there, and checked, only after `finish_copies`.
        """
        start = self.start_of(number)
        assert start is not None
        if segment.is_borrowed and segment.sums.quick:
            self._copies.append(ParallelCopy(segment, self._output, start, self._started_pool()))
        elif segment.is_borrowed:
            segment = replace(segment, sums=copy_in_order(segment, self._output, start, self._started_pool()))
        elif segment.file != self.file:
            _copy_own_segment(segment, self._output, start)
        return replace(segment, file=self.file, offset=start, is_borrowed=False)

    def finish_copies(self) -> None:
        """Wait until all borrowed segments are in their places, and raise an error if one is damaged."""
        for copy in self._copies:
            copy.finish()

    def close(self) -> None:
        """Give up any unfinished copies, and wait until no thread of theirs writes to the SIF."""
        for copy in self._copies:
            copy.cancel()
        if self._pool:
            self._pool.shutdown()

    def start_writing(self) -> None:
        """Have the disk begin on what is written so far, so that the final flush has little left to wait for."""
        start_writing(self._output)

    def _started_pool(self) -> Pool:
        """Return the copying threads. Most pulls borrow nothing, and so never start them."""
        if not self._pool:
            self._pool = Pool(self._copying_threads)
        return self._pool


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


def copy_segment(segment: Segment, output: BinaryIO, position: int, pool: Executor) -> SegmentSums:
    """Copy a segment to the offset `position` in `output`, and return its sums. A borrowed one is checked."""
    if not segment.is_borrowed:
        _copy_own_segment(segment, output, position)
    elif segment.sums.quick:
        ParallelCopy(segment, output, position, pool).finish()
    else:
        return copy_in_order(segment, output, position, pool)
    return segment.sums


def _copy_own_segment(segment: Segment, output: BinaryIO, position: int) -> None:
    logger.debug("copying a segment of %d bytes from %s", segment.listing.size, segment.file)
    with open(segment.file, "rb") as source:
        copy_range(output, source, offset=segment.offset, position=position, size=segment.listing.size)
