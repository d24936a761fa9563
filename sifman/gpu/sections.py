"""One section of a library, which the parsers of GPU code read piece by piece. It may be hundreds of megabytes."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import IO, Any

_ALIGNMENT = 8
_PADDING_CHUNK = 4096


class UnexpectedCodeError(Exception):
    """A library's GPU code is not laid out as sifman expects, so nothing can be said about it."""


@dataclass(frozen=True)
class Section:
    """A stretch of an open file. All offsets are counted from its start."""

    file: IO[bytes]
    start: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly these bytes, which must all lie in the section."""
        if offset + size > self.size:
            raise UnexpectedCodeError(f"{size} bytes at {offset} reach past the end of the section")
        self.file.seek(self.start + offset)
        data = self.file.read(size)
        if len(data) < size:
            raise UnexpectedCodeError("the file ends within the section")
        return data

    def unpack(self, offset: int, fields: struct.Struct) -> tuple[Any, ...]:
        """Return the fields that lie at an offset."""
        return fields.unpack(self.read(offset, fields.size))

    def skip_padding(self, offset: int) -> int:
        """Return the offset of the next byte that is not zero, or the section's size."""
        chunk_size = _ALIGNMENT  # there is seldom any padding, and a longer read may cost one more block
        while offset < self.size:
            chunk = self.read(offset, min(chunk_size, self.size - offset))
            rest = chunk.lstrip(b"\0")
            offset += len(chunk) - len(rest)
            if rest:
                break
            chunk_size = _PADDING_CHUNK
        return offset
