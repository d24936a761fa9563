"""Decompressing layers and deflating squashfs blocks: with ISA-L where it has a build, and otherwise with zlib."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, cast

import zstandard

from sifman.base.errors import SifmanError
from sifman.base.log import logger

# DEFLATE and SMALL each name a library and its level. A SIF records the name, because it decides the blocks' bytes.
try:
    from isal import igzip, isal_zlib

    DEFLATE = "isal-2"
    _WHY_NO_ISAL = None
    _open_gzip: Any = igzip.open
    _zlib: Any = isal_zlib
except ImportError as error:
    DEFLATE = "zlib-2"
    _WHY_NO_ISAL = str(error)
    _open_gzip = gzip.open
    _zlib = zlib

SMALL = "libdeflate-6"
INFLATE_ERROR: type[Exception] = _zlib.error
"""What inflating a damaged block raises."""

_FAST_LEVEL = 2
_SMALL_LEVEL = 6
_LEAD_BYTES = 8

_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_MAGICS = tuple(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60))
MAGIC_BYTES = 4
"""How many bytes at the start of a layer tell its format."""


def log_fallback() -> None:
    """Tell the debug log if zlib stands in for ISA-L. The choice is made on import, before the log is set up."""
    if _WHY_NO_ISAL is not None:
        logger.debug("using zlib, which is slower, because isal does not load: %s", _WHY_NO_ISAL)


def deflate(block: bytes | memoryview) -> bytes:
    """Return the block as a zlib stream, whose bytes depend on nothing but the block."""
    # ISA-L's x86 loop for levels 1 and 2 mixes a memory address into the hash of a stream's third
    # position, so a few blocks in 10,000 differ from thread to thread. A lead that is too short for
    # that loop, flushed on its own, takes the stream past the place.
    compressor = _zlib.compressobj(_FAST_LEVEL)
    view = memoryview(block)
    lead = compressor.compress(view[:_LEAD_BYTES]) + compressor.flush(_zlib.Z_SYNC_FLUSH)
    return b"".join((lead, compressor.compress(view[_LEAD_BYTES:]), compressor.flush()))


def deflater(name: str) -> Callable[[bytes | memoryview], bytes]:
    """Return the function that deflates a block in the named way, which is DEFLATE or SMALL."""
    if name != SMALL:
        return deflate
    try:
        from deflate import zlib_compress  # noqa: PLC0415  (some processors have no build of it)
    except ImportError as error:
        raise SifmanError(
            "--compression small needs the deflate package", "pip install deflate", code="missing-package"
        ) from error
    return lambda block: bytes(zlib_compress(block, _SMALL_LEVEL))


def inflate(block: bytes) -> bytes:
    """Return the bytes that a deflated block holds."""
    return cast(bytes, _zlib.decompress(block))


def inflate_start(block: bytes, most: int) -> bytes:
    """Return at most so many of the bytes that a deflated block holds."""
    return cast(bytes, _zlib.decompressobj().decompress(block, most))


def crc32(data: bytes | memoryview, earlier: int) -> int:
    """Return the CRC-32 of some bytes whose own is `earlier`, followed by `data`."""
    return cast(int, _zlib.crc32(data, earlier))


class Decompressed(NamedTuple):
    """The tar stream in a layer, and how it reports damage."""

    stream: BinaryIO
    damage_errors: tuple[type[Exception], ...]
    notices_early_end: bool
    """Whether a layer that is cut short raises one of these errors. If not, the stream just ends."""


def open_decompressed(layer: io.BufferedReader) -> Decompressed:
    """Return the tar stream in a layer. The first bytes tell the format, because media types are often wrong."""
    magic = layer.peek(MAGIC_BYTES)[:MAGIC_BYTES]
    if magic.startswith(_GZIP_MAGIC):
        return Decompressed(_open_gzip(layer), (OSError, EOFError, _zlib.error), notices_early_end=True)
    if magic == _ZSTD_MAGIC or magic in _ZSTD_SKIPPABLE_MAGICS:
        reader = zstandard.ZstdDecompressor().stream_reader(layer, read_across_frames=True)
        return Decompressed(reader, (zstandard.ZstdError,), notices_early_end=False)
    return Decompressed(layer, (), notices_early_end=False)
