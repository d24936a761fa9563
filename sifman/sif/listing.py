"""What a layer holds, and where each file's bytes lie in the layer's run of blocks.

Encoded, a listing is one zlib stream of little-endian fields:

    u32 blocks, u32 fragments, u32 entries
    u32 for each block      its size word, as squashfs has it
    u32 for each fragment   the number of its block
    for each entry          u8 kind, u16 mode, u32 mtime, u64 size, u32 place, u32 offset,
                            u16 path length, u16 target length, the path, the target
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Union

from sifman.base.errors import SifmanError
from sifman.sif.compression import deflate
from sifman.sif.squashfs_format import DATA_UNCOMPRESSED

BLOCK_SIZE = 128 << 10

Block = Union[bytes, memoryview]

_COUNTS = struct.Struct("<III")
_ENTRY = struct.Struct("<BHIQIIHH")


class EntryType(IntEnum):
    FOLDER = 1
    FILE = 2
    SYMLINK = 3
    DEVICE = 4
    HARD_LINK = 5
    FIFO = 6


class Entry(NamedTuple):
    path: bytes
    kind: EntryType
    mode: int
    mtime: int
    target: bytes = b""
    size: int = 0
    place: int = 0
    """The number of the file's fragment if it is smaller than a block, else that of its first block."""
    offset: int = 0
    """Where a small file starts in its fragment."""

    @property
    def blocks(self) -> range:
        """The numbers of the blocks that are this file's alone."""
        count = -(-self.size // BLOCK_SIZE) if self.size >= BLOCK_SIZE else 0
        return range(self.place, self.place + count)


@dataclass(frozen=True)
class Listing:
    entries: Sequence[Entry]
    words: Sequence[int]
    fragments: Sequence[int]

    @cached_property
    def starts(self) -> list[int]:
        """Where each block starts in the run, followed by the run's size."""
        return list(accumulate((word & ~DATA_UNCOMPRESSED for word in self.words), initial=0))

    @property
    def size(self) -> int:
        return self.starts[-1]

    @cached_property
    def encoded(self) -> bytes:
        data = bytearray(_COUNTS.pack(len(self.words), len(self.fragments), len(self.entries)))
        data += struct.pack(f"<{len(self.words) + len(self.fragments)}I", *self.words, *self.fragments)
        for path, kind, mode, mtime, target, size, place, offset in self.entries:
            data += _ENTRY.pack(kind, mode, mtime, size, place, offset, len(path), len(target))
            data += path + target
        return deflate(bytes(data))

    @classmethod
    def decode(cls, encoded: bytes) -> Listing:
        try:
            data = zlib.decompress(encoded)
            blocks, fragments, count = _COUNTS.unpack_from(data)
            numbers = struct.unpack_from(f"<{blocks + fragments}I", data, _COUNTS.size)
            at = _COUNTS.size + 4 * len(numbers)
            entries = []
            for _ in range(count):
                kind, mode, mtime, size, place, offset, path_size, target_size = _ENTRY.unpack_from(data, at)
                at += _ENTRY.size + path_size
                path, target = data[at - path_size : at], data[at : at + target_size]
                at += target_size
                entries.append(Entry(path, EntryType(kind), mode, mtime, target, size, place, offset))
        except (zlib.error, struct.error, ValueError) as error:
            raise SifmanError("the list of a layer's files inside the SIF is damaged", code="damaged-image") from error
        return cls(entries, numbers[:blocks], numbers[blocks:])
