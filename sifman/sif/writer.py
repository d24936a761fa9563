"""Getting runs into a SIF. Each goes straight to its place, which is known once all before it are finished.

So the disk writes while the processors convert, and most bytes are written only once.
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
from sifman.sif.segments import Segment

_STRETCH = 32 << 20


class DamagedSegmentError(SifmanError):
    """A run in another SIF does not match its hash."""

    code = "damaged-image"

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged or gone", "sifman verify --repair")
        self.file = file


class SifWriter:
    """A SIF in the making, whose runs lie one after the other from `start`."""

    def __init__(self, output: BinaryIO, start: int) -> None:
        self.file = Path(output.name)
        self.sizes: dict[int, int] = {}
        """Of the finished runs, by number."""
        self._output, self._start = output, start

    def start_of(self, number: int) -> int | None:
        if any(earlier not in self.sizes for earlier in range(number)):
            return None
        return self._start + sum(self.sizes[earlier] for earlier in range(number))

    def place(self, run: Segment, number: int, pool: Executor) -> Segment:
        """The run as it lies in the draft. Those before it are finished."""
        start = self.start_of(number)
        assert start is not None
        if run.file != self.file:
            self._output.seek(start)
            copy_segment(run, self._output, pool)
        return replace(run, file=self.file, offset=start, is_borrowed=False)

    def start_writing(self) -> None:
        start_writing(self._output)


class Spool:
    """Where a run is written: a file of its own, until its place in the draft is known."""

    def __init__(self, draft: SifWriter, number: int) -> None:
        self._draft, self._number = draft, number
        self.file, self.offset = draft.file.with_suffix(f".{number}.part"), 0
        self._output: BinaryIO = open(self.file, "x+b", opener=private_opener)  # noqa: SIM115

    def write(self, data: bytes, /) -> None:
        if self.file != self._draft.file and (start := self._draft.start_of(self._number)) is not None:
            with self._output as own:
                self._output = open(self._draft.file, "r+b")  # noqa: SIM115
                self._output.seek(start)
                own.flush()
                append_range(self._output, own, 0, own.tell())
            self.file.unlink()
            self.file, self.offset = self._draft.file, start
        self._output.write(data)

    def close(self) -> None:
        self._output.close()


def copy_segment(run: Segment, output: BinaryIO, pool: Executor) -> None:
    """A borrowed run is held against its hash meanwhile, so that damage does not spread.

    Hash and copy go in step. So each stretch is read once, and gigabytes of an old image never fill the node's memory.
    """
    digest, end = hashlib.sha256(), run.offset + run.listing.size
    with _opened(run) as source:
        if not run.is_borrowed:
            append_range(output, source, run.offset, run.listing.size)
            return
        for start in range(run.offset, end, _STRETCH):
            size = min(end - start, _STRETCH)
            hashed = pool.submit(hash_range, digest, source, start, size)
            try:
                append_range(output, source, start, size)
            finally:
                hashed.result()
            # From the start, because the kernel keeps a group of pages that a range only cuts into.
            uncache(source, run.offset, start + size - run.offset)
    if digest.hexdigest() != run.sha256:
        raise DamagedSegmentError(run.file)


@contextmanager
def checked(run: Segment, pool: Executor) -> Iterator[BinaryIO]:
    """The run's file, for reading here and there. A borrowed run is held against its hash meanwhile."""
    with _opened(run) as source:
        found = pool.submit(sha256_of, source, run.offset, run.listing.size) if run.is_borrowed else None
        try:
            yield source
        finally:
            if found and found.result() != run.sha256:
                raise DamagedSegmentError(run.file)


@contextmanager
def _opened(run: Segment) -> Iterator[BinaryIO]:
    try:
        source = open(run.file, "rb")  # noqa: SIM115
    except FileNotFoundError as error:
        if run.is_borrowed:  # a clean-up has taken it
            raise DamagedSegmentError(run.file) from error
        raise
    with source:
        if run.is_borrowed and os.fstat(source.fileno()).st_size < run.offset + run.listing.size:
            raise DamagedSegmentError(run.file)
        yield source
