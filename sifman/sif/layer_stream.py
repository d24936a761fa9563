"""Turning a layer's download into a tar stream, within the limits on what an image may unpack to."""

from __future__ import annotations

import hashlib
import io
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.oci import Layer
from sifman.base.text import format_size
from sifman.base.threads import read_ahead
from sifman.sif.compression import MAGIC_BYTES, Decompressed, open_decompressed
from sifman.sif.listing import Entry
from sifman.sif.tar import DamagedTarError

_CHUNK_BYTES = 1 << 20
_DOWNLOADED_CHUNKS_AHEAD = 4
_INFLATED_CHUNKS_AHEAD = 8


class _AbandonedError(Exception):
    """Another layer failed, or the user gave up."""


class ImageTally:
    """The running totals of all the layers of one image, which the threads that read them share."""

    def __init__(self, download_bytes: int) -> None:
        self.is_abandoned = False
        """Once this is set, each thread stops at its next call of `add`."""
        self.received_bytes = 0
        self._inflated_bytes = 0
        self._entry_count = 0
        self._content_bytes = 0
        self._name_bytes = 0
        self._most_inflated_bytes = min(
            limits.INFLATED_BYTES + limits.INFLATED_RATIO * download_bytes,
            limits.UNPACKED_BYTES,
        )
        self._lock = threading.Lock()

    def add(self, *, received: int = 0, inflated: int = 0, entries: Sequence[Entry] = ()) -> None:
        """Count more bytes or entries, and raise an error if the image is now over a limit."""
        with self._lock:
            self.received_bytes += received
            self._inflated_bytes += inflated
            for entry in entries:
                self._entry_count += 1
                self._content_bytes += entry.size
                self._name_bytes += len(entry.path) + len(entry.target)
        if self.is_abandoned:
            raise _AbandonedError
        self._check_limits()

    def _check_limits(self) -> None:
        if self._entry_count > limits.ENTRIES:
            raise SifmanError(f"the image is over the limit of {limits.ENTRIES:,} files", code="over-limit")
        if self._name_bytes > limits.NAME_BYTES:
            raise SifmanError(
                f"the names of the image's files are over the limit of {format_size(limits.NAME_BYTES)}",
                code="over-limit",
            )
        if self._inflated_bytes > self._most_inflated_bytes:
            raise SifmanError(
                f"the image inflates to over the limit of {format_size(self._most_inflated_bytes)} for its size",
                code="over-limit",
            )
        if self._content_bytes > limits.UNPACKED_BYTES:  # sparse files make this the larger figure
            raise SifmanError(
                f"the image unpacks to over the limit of {format_size(limits.UNPACKED_BYTES)}",
                code="over-limit",
            )


class _ChunkFile(io.RawIOBase):
    """The chunks of a download as a file, which is what the decompressors read."""

    def __init__(self, chunks: Generator[bytes, None, None], tally: ImageTally) -> None:
        self._chunks = chunks
        self._tally = tally
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._chunks.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        filled = 0
        # However small the chunks are, one read must show the format's magic number.
        while filled < min(MAGIC_BYTES, len(buffer)):
            if not self._unread:
                chunk = next(self._chunks, None)
                if chunk is None:
                    break
                self._tally.add(received=len(chunk))
                self._unread = memoryview(chunk)
            size = min(len(buffer) - filled, len(self._unread))
            buffer[filled : filled + size] = self._unread[:size]
            self._unread = self._unread[size:]
            filled += size
        return filled


def _inflated_chunks(archive: Decompressed, download: _ChunkFile, tally: ImageTally) -> Iterator[bytes]:
    with download:
        try:
            while chunk := archive.stream.read(_CHUNK_BYTES):
                tally.add(inflated=len(chunk))
                yield chunk
        except archive.damage_errors as error:
            raise DamagedTarError(f"it does not decompress ({error})") from error
        while download.read(_CHUNK_BYTES):  # its digest is checked at its end
            pass


def _checked_chunks(chunks: Generator[bytes, None, None], diff_id: str) -> Generator[bytes, None, None]:
    """Yield the same chunks. If they do not match the digest, raise in place of ending."""
    algorithm, _, expected_hash = diff_id.partition(":")
    hasher = hashlib.new(algorithm)
    with closing(chunks):
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk
    if hasher.hexdigest() != expected_hash:
        raise DamagedTarError("once unpacked, it does not match the digest in the image's configuration")


class LayerStream:
    """The tar archive in a layer. One thread downloads it, and another inflates it.

    `chunks` raises an error in place of ending if they do not match the layer's own digest. So the archive, which is
    far larger, is hashed only if there is no such digest, or if its format would let a layer pass that was cut short
    before it was published.
    """

    def __init__(self, layer: Layer, chunks: Generator[bytes, None, None], tally: ImageTally) -> None:
        download = _ChunkFile(read_ahead(chunks, _DOWNLOADED_CHUNKS_AHEAD), tally)
        try:
            archive = open_decompressed(io.BufferedReader(download))
        except BaseException:
            download.close()
            raise
        self._chunks = read_ahead(_inflated_chunks(archive, download, tally), _INFLATED_CHUNKS_AHEAD)
        if not (layer.has_own_digest and archive.notices_early_end):
            self._chunks = _checked_chunks(self._chunks, layer.diff_id)
        self._chunk = b""
        self._position = 0

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the archive."""
        start = self._position
        self._position += size
        if self._position <= len(self._chunk):
            return self._chunk[start : self._position]
        parts = [memoryview(self._chunk)[start:]]
        missing = size - len(parts[0])
        while missing and (chunk := next(self._chunks, b"")):
            self._chunk, self._position = chunk, missing
            parts.append(memoryview(chunk)[:missing])
            missing -= len(parts[-1])
        return b"".join(parts)

    def view(self, size: int) -> bytes | memoryview:
        """Return the same as `read`, but without a copy if the bytes lie in one chunk."""
        if self._position + size > len(self._chunk):
            return self.read(size)
        self._position += size
        return memoryview(self._chunk)[self._position - size : self._position]

    def verify(self) -> None:
        """Read to the end, where a layer that does not match its digest raises an error."""
        while self.read(_CHUNK_BYTES):
            pass

    def close(self) -> None:
        """Tell the threads that download and inflate to stop."""
        self._chunks.close()
