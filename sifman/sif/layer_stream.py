"""A layer's download as a tar stream, within the limits on what an image may unpack to."""

from __future__ import annotations

import hashlib
import io
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.text import format_size
from sifman.base.threads import read_ahead
from sifman.sif.compression import decompressed
from sifman.sif.listing import Entry
from sifman.sif.tar import DamagedTarError

_BUFFER = 1 << 20
_AHEAD = 8


class _AbandonedError(Exception):
    """Another layer failed, or the user gave up."""


class Tally:
    """What all the layers of an image have added up to."""

    def __init__(self, download: int) -> None:
        self.abandoned = False
        self.received = self.inflated = self.entries = self.content = self.names = 0
        self._most_inflated = min(limits.INFLATED_BYTES + limits.INFLATED_RATIO * download, limits.UNPACKED_BYTES)
        self._lock = threading.Lock()

    def add(self, *, received: int = 0, inflated: int = 0, entries: Sequence[Entry] = ()) -> None:
        with self._lock:
            self.received += received
            self.inflated += inflated
            for entry in entries:
                self.entries += 1
                self.content += entry.size
                self.names += len(entry.path) + len(entry.target)
        if self.abandoned:
            raise _AbandonedError
        if self.entries > limits.ENTRIES:
            raise SifmanError(f"the image is over the limit of {limits.ENTRIES:,} files", code="over-limit")
        if self.names > limits.NAME_BYTES:
            raise SifmanError(
                f"the names of the image's files are over the limit of {format_size(limits.NAME_BYTES)}",
                code="over-limit",
            )
        if self.inflated > self._most_inflated:
            raise SifmanError(
                f"the image inflates to over the limit of {format_size(self._most_inflated)} for its size",
                code="over-limit",
            )
        if self.content > limits.UNPACKED_BYTES:  # sparse files make this the larger figure
            raise SifmanError(
                f"the image unpacks to over the limit of {format_size(limits.UNPACKED_BYTES)}", code="over-limit"
            )


class _Download(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], tally: Tally) -> None:
        self._chunks = chunks
        self._tally = tally
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        # At least four bytes, because one read must show the format's magic number.
        while filled < min(4, len(buffer)):
            if not self._rest:
                chunk = next(self._chunks, None)
                if chunk is None:
                    break
                self._tally.add(received=len(chunk))
                self._rest = memoryview(chunk)
            size = min(len(buffer) - filled, len(self._rest))
            buffer[filled : filled + size] = self._rest[:size]
            self._rest = self._rest[size:]
            filled += size
        return filled


def _inflated(chunks: Generator[bytes, None, None], tally: Tally) -> Iterator[bytes]:
    with closing(chunks):
        download = _Download(chunks, tally)
        stream, damage = decompressed(io.BufferedReader(download))
        try:
            while chunk := stream.read(_BUFFER):
                tally.add(inflated=len(chunk))
                yield chunk
        except damage as error:
            raise DamagedTarError(f"it does not decompress ({error})") from error
        while download.read(_BUFFER):  # its digest is checked at its end
            pass


class TarStream:
    """One thread downloads, another inflates, and the reader's hashes what it reads."""

    def __init__(self, download: Generator[bytes, None, None], diff_id: str, tally: Tally) -> None:
        algorithm, _, self._expected = diff_id.partition(":")
        self._hash = hashlib.new(algorithm)
        self._chunks = read_ahead(_inflated(read_ahead(download, _AHEAD // 2), tally), _AHEAD)
        self._chunk, self._at = b"", 0

    def read(self, size: int) -> bytes:
        data = self._chunk[self._at : self._at + size]
        self._at += size
        while len(data) < size and (chunk := next(self._chunks, b"")):
            self._hash.update(chunk)
            self._chunk, self._at = chunk, size - len(data)
            data += memoryview(chunk)[: self._at]
        return data

    def view(self, size: int) -> bytes | memoryview:
        """The same without a copy, where that can be done."""
        if self._at + size > len(self._chunk):
            return self.read(size)
        self._at += size
        return memoryview(self._chunk)[self._at - size : self._at]

    def check(self) -> None:
        while self.read(_BUFFER):
            pass
        if self._hash.hexdigest() != self._expected:
            raise DamagedTarError("once unpacked, it does not match the digest in the image's configuration")

    def close(self) -> None:
        self._chunks.close()
