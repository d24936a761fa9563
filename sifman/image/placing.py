"""Copying runs into a SIF, in order, as early as can be: the disk then writes while the processors convert."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import append_range, sha256_of
from sifman.image.runs import Run


class DamagedRunError(SifmanError):
    """A run in another SIF does not match its hash."""

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged or gone", "sifman verify --repair")
        self.file = file


class Placer:
    def __init__(self, output: BinaryIO, start: int, pool: Executor) -> None:
        self._output, self._start, self._pool = output, start, pool
        self._copied = 0
        self.count = 0
        """How many runs are in place."""

    def follow(self, growing: Path) -> None:
        """Copy what has been written of the next run. Whatever lies beyond its end gets overwritten."""
        with suppress(FileNotFoundError), open(growing, "rb") as source:
            self._copy(source, 0, os.fstat(source.fileno()).st_size)

    def place(self, run: Run) -> None:
        with checked(run, self._pool) as source:
            self._copy(source, run.offset, run.listing.size)
        self._start, self._copied, self.count = self._start + run.listing.size, 0, self.count + 1

    def _copy(self, source: BinaryIO, offset: int, size: int) -> None:
        if size > self._copied:
            self._output.seek(self._start + self._copied)
            append_range(self._output, source, offset + self._copied, size - self._copied)
            self._copied = size


@contextmanager
def checked(run: Run, pool: Executor) -> Iterator[BinaryIO]:
    """The run's file. A borrowed run is held against its hash meanwhile, so that damage does not spread."""
    if run.is_borrowed and not run.file.exists():  # a clean-up has taken it
        raise DamagedRunError(run.file)
    with open(run.file, "rb") as source:
        found = pool.submit(sha256_of, source, run.offset, run.listing.size) if run.is_borrowed else None
        try:
            yield source
        finally:
            if found and found.result() != run.sha256:
                raise DamagedRunError(run.file)
