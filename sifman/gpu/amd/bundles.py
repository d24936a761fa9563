"""The targets in the section .hip_fatbin of a library, which is a row of Clang's offload bundles.

There is a bundle for each source file. It starts with a list of its entries, whose ids end with their targets. A
bundle may be compressed as a whole, and then only its start is inflated.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator

import zstandard

from sifman.gpu.sections import Section, UnexpectedCodeError

SECTION = ".hip_fatbin"

_PLAIN_HEADER = struct.Struct("<24sQ")  # magic, number of entries
_PLAIN_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_ENTRY = struct.Struct("<QQQ")  # offset from the bundle's start, size, length of the id
_MOST_ENTRIES = 256
_LONGEST_ID = 200
_DEVICE_ID = re.compile(rb"hip(?:v4)?-(?:amdgcn|spirv64)-amd-amdhsa-+((?:gfx|amdgcnspirv)[\w:+-]*)")

_COMPRESSED_HEADER = struct.Struct("<4sHH")  # magic, version, method
_COMPRESSED_MAGIC = b"CCOB"
_SIZES_BY_VERSION = {2: struct.Struct("<II8x"), 3: struct.Struct("<QQ8x")}  # with the headers; once inflated
"""Version 1 does not say where a bundle ends. No release of ROCm wrote it."""
_ZLIB, _ZSTD = 0, 1
_COMPRESSED_START = 132 << 10
"""Enough for one whole block of zstd."""
_PLAIN_START = _PLAIN_HEADER.size + _MOST_ENTRIES * (_ENTRY.size + _LONGEST_ID)


def read_targets(section: Section) -> Iterator[list[str]]:
    """Yield the targets of each bundle, such as gfx90a:xnack+."""
    offset = 0
    while (offset := section.skip_padding(offset)) < section.size:
        is_compressed = section.read(offset, len(_COMPRESSED_MAGIC)) == _COMPRESSED_MAGIC
        targets, size = _read_compressed(section, offset) if is_compressed else _read_plain(section, offset)
        offset += size
        if offset > section.size:
            raise UnexpectedCodeError("a bundle reaches past the end of the section")
        yield targets


def _read_plain(section: Section, start: int) -> tuple[list[str], int]:
    """Return the targets and the size of a bundle that is not compressed."""
    magic, count = section.unpack(start, _PLAIN_HEADER)
    if magic != _PLAIN_MAGIC or count > _MOST_ENTRIES:
        raise UnexpectedCodeError(f"no bundle starts at {start}")
    targets, position, size = [], _PLAIN_HEADER.size, 0
    for _ in range(count):
        offset, entry_size, id_length = section.unpack(start + position, _ENTRY)
        entry_id = section.read(start + position + _ENTRY.size, min(id_length, _LONGEST_ID))
        if device := _DEVICE_ID.fullmatch(entry_id):
            targets.append(device[1].decode())
        elif not entry_id.startswith(b"host-"):
            raise UnexpectedCodeError(f"the bundle at {start} has an entry of an unknown kind")
        position += _ENTRY.size + id_length
        size = max(size, offset + entry_size)
    return targets, max(size, position)


def _read_compressed(section: Section, start: int) -> tuple[list[str], int]:
    """Return the targets and the size of a compressed bundle."""
    _, version, method = section.unpack(start, _COMPRESSED_HEADER)
    sizes = _SIZES_BY_VERSION.get(version)
    if not sizes or method not in (_ZLIB, _ZSTD):
        raise UnexpectedCodeError(f"the bundle at {start} has version {version} and method {method}")
    size, _ = section.unpack(start + _COMPRESSED_HEADER.size, sizes)
    header_size = _COMPRESSED_HEADER.size + sizes.size
    data = section.read(start + header_size, min(max(size - header_size, 0), _COMPRESSED_START))
    try:
        if method == _ZLIB:
            plain = zlib.decompressobj().decompress(data, _PLAIN_START)
        else:
            plain = zstandard.ZstdDecompressor().stream_reader(data).read(_PLAIN_START)
    except (zlib.error, zstandard.ZstdError) as error:
        raise UnexpectedCodeError(f"the bundle at {start} does not inflate: {error}") from error
    targets, _ = _read_plain(Section(io.BytesIO(plain), start=0, size=len(plain)), 0)
    return targets, size
