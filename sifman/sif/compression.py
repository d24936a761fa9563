"""Inflating layers and deflating squashfs blocks: with ISA-L where it has a build, else with zlib."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import zstandard

from sifman.base.errors import SifmanError

try:
    from isal import igzip, isal_zlib

    DEFLATE = "isal-2"
    _open_gzip: Any = igzip.open
    _zlib: Any = isal_zlib
except ImportError:
    DEFLATE = "zlib-2"
    _open_gzip = gzip.open
    _zlib = zlib

SMALL = "libdeflate-6"
_LEVEL = 2
_LEAD = 8


def deflate(block: bytes | memoryview) -> bytes:
    """A zlib stream whose bytes depend on `block` alone."""
    # ISA-L's x86 loop for levels 1 and 2 mixes a memory address into the hash of a stream's third
    # position, so a few blocks in 10,000 differ from thread to thread. A lead that is too short for
    # that loop, flushed on its own, takes the stream past the place.
    compressor = _zlib.compressobj(_LEVEL)
    view = memoryview(block)
    lead = compressor.compress(view[:_LEAD]) + compressor.flush(_zlib.Z_SYNC_FLUSH)
    return b"".join((lead, compressor.compress(view[_LEAD:]), compressor.flush()))


def deflater(name: str) -> Callable[[bytes | memoryview], bytes]:
    if name != SMALL:
        return deflate
    try:
        from deflate import zlib_compress  # noqa: PLC0415  (some processors have no build of it)
    except ImportError as error:
        raise SifmanError(
            "--compression small needs the deflate package", "pip install deflate", code="missing-package"
        ) from error
    return lambda block: bytes(zlib_compress(block, 6))


def inflate(block: bytes) -> bytes:
    return cast(bytes, _zlib.decompress(block))


def decompressed(layer: io.BufferedReader) -> tuple[BinaryIO, tuple[type[Exception], ...]]:
    """The tar stream in a layer, and the errors by which reading it reports damage.

    The first bytes tell the format, because media types are often wrong.
    """
    magic = layer.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b\x08"):
        return _open_gzip(layer), (OSError, EOFError, _zlib.error)
    skippable_frame = magic[1:] == b"\x2a\x4d\x18" and magic[0] >> 4 == 5
    if magic == b"\x28\xb5\x2f\xfd" or skippable_frame:
        reader = zstandard.ZstdDecompressor().stream_reader(layer, read_across_frames=True)
        return reader, (zstandard.ZstdError,)
    return layer, ()
