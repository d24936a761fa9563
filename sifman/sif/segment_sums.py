"""The two checksums of a layer segment.

Its SHA-256 goes into the store's record. Computing that again for each image that reuses the segment would keep one
core busy for longer than the copy takes. So a segment also has a *quick sum*, whose parts any number of threads can
compute at the speed of memory. It is the SHA-256 of

    u32 for each stretch of STRETCH_BYTES   its CRC-32, little-endian
    64 bytes                                the segment's own SHA-256, in hex digits

Both reveal damage. Neither reveals forgery, because they lie in the same file as the segment.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from sifman.base.files import read_range
from sifman.sif.compression import crc32

STRETCH_BYTES = 32 << 20
"""This is part of the format: another value would give other quick sums."""


class SegmentSums(NamedTuple):
    """The checksums of one segment, in hex digits."""

    sha256: str
    quick: str | None
    """It is None in a SIF that an older sifman wrote."""

    @classmethod
    def of(cls, sha256: str, crcs: Sequence[int]) -> SegmentSums:
        """Return the sums of a segment that has this SHA-256, and whose stretches have these CRCs."""
        parts = struct.pack(f"<{len(crcs)}I", *crcs) + sha256.encode()
        return cls(sha256=sha256, quick=hashlib.sha256(parts).hexdigest())


def stretches(size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the size of each stretch in a segment of that size."""
    for start in range(0, size, STRETCH_BYTES):
        yield start, min(size - start, STRETCH_BYTES)


def crc_of(file: BinaryIO, offset: int, size: int) -> int:
    """Return the CRC-32 of part of a file."""
    crc = 0
    for chunk in read_range(file, offset, size):
        crc = crc32(chunk, crc)
    return crc


class SegmentHasher:
    """Computes both sums of a segment from its bytes, which it is given in order."""

    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()
        self._crcs: list[int] = []
        self._room_in_stretch = 0

    def update(self, data: bytes) -> None:
        """Take the segment's next bytes."""
        self._sha256.update(data)
        rest = memoryview(data)
        while rest:
            if not self._room_in_stretch:
                self._crcs.append(0)
                self._room_in_stretch = STRETCH_BYTES
            part, rest = rest[: self._room_in_stretch], rest[self._room_in_stretch :]
            self._crcs[-1] = crc32(part, self._crcs[-1])
            self._room_in_stretch -= len(part)

    def sums(self) -> SegmentSums:
        """Return the sums of all bytes so far."""
        return SegmentSums.of(self._sha256.hexdigest(), self._crcs)
