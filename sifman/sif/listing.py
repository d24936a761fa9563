"""A listing: the entries of one layer, and where each file's bytes lie in the layer's segment.

A file of a block's size or more has blocks of its own. Smaller files share blocks, which squashfs calls fragments.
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
ZERO_BLOCK = bytes(BLOCK_SIZE)
LATEST_MTIME = 0xFFFFFFFF
"""The latest time that a listing, or squashfs, can hold."""

Block = Union[bytes, memoryview]
"""Up to BLOCK_SIZE bytes of a file's content, not yet deflated."""

_COUNTS = struct.Struct("<III")
_ENTRY = struct.Struct("<BHIQIIHH")


class EntryType(IntEnum):
    """The kind of file that an entry stands for. The numbers are stored in SIFs."""

    FOLDER = 1
    FILE = 2
    SYMLINK = 3
    DEVICE = 4
    HARD_LINK = 5
    FIFO = 6


class Entry(NamedTuple):
    """One file, folder or link of a layer.

    An image can have a million of them, so the loops that make one for each file pass its fields by position.
    """

    path: bytes
    kind: EntryType
    mode: int
    mtime: int
    target: bytes = b""
    """What a symbolic link or a hard link points at."""
    size: int = 0
    place: int = 0
    """The number of the file's fragment if it is smaller than a block, and otherwise that of its first block."""
    offset: int = 0
    """Where a small file starts in its fragment."""

    @property
    def blocks(self) -> range:
        """The numbers of the blocks that are this file's alone."""
        count = (self.size + BLOCK_SIZE - 1) // BLOCK_SIZE if self.size >= BLOCK_SIZE else 0
        return range(self.place, self.place + count)


@dataclass(frozen=True)
class Listing:
    """The table of contents of one layer segment."""

    entries: Sequence[Entry]
    size_words: Sequence[int]
    """The stored size of each block, with the bit DATA_UNCOMPRESSED set if the block is not deflated."""
    fragments: Sequence[int]
    """The number of each fragment's block."""

    @cached_property
    def block_starts(self) -> list[int]:
        """Where each block starts in the segment, followed by the segment's size."""
        return list(accumulate((word & ~DATA_UNCOMPRESSED for word in self.size_words), initial=0))

    @property
    def size(self) -> int:
        """The size of the segment in bytes."""
        return self.block_starts[-1]

    @cached_property
    def encoded(self) -> bytes:
        """The listing as it is stored."""
        data = bytearray(_COUNTS.pack(len(self.size_words), len(self.fragments), len(self.entries)))
        data += struct.pack(f"<{len(self.size_words) + len(self.fragments)}I", *self.size_words, *self.fragments)
        for path, kind, mode, mtime, target, size, place, offset in self.entries:
            data += _ENTRY.pack(kind, mode, mtime, size, place, offset, len(path), len(target))
            data += path + target
        return deflate(bytes(data))

    @classmethod
    def decode(cls, encoded: bytes) -> Listing:
        """Return the listing that these stored bytes hold. The zlib stream's own checksum reveals damage."""
        try:
            data = zlib.decompress(encoded)
            block_count, fragment_count, entry_count = _COUNTS.unpack_from(data)
            layout = struct.Struct(f"<{block_count + fragment_count}I")
            numbers = layout.unpack_from(data, _COUNTS.size)
            entries = _decode_entries(data, _COUNTS.size + layout.size, entry_count)
        except (zlib.error, struct.error, ValueError) as error:
            raise SifmanError("the list of a layer's files inside the SIF is damaged", code="damaged-image") from error
        return cls(entries=entries, size_words=numbers[:block_count], fragments=numbers[block_count:])


def _decode_entries(data: bytes, position: int, count: int) -> list[Entry]:
    entries = []
    for _ in range(count):
        kind, mode, mtime, size, place, offset, path_size, target_size = _ENTRY.unpack_from(data, position)
        path_start = position + _ENTRY.size
        target_start = path_start + path_size
        position = target_start + target_size
        path, target = data[path_start:target_start], data[target_start:position]
        entries.append(Entry(path, EntryType(kind), mode, mtime, target, size, place, offset))
    return entries
