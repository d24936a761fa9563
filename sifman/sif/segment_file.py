"""A layer segment as a file of its own, which is how the build cache keeps a step's result.

the segment | its listing | u32 converter version, u64 size of the segment, its SHA-256 and quick sum in hex digits
"""

from __future__ import annotations

import os
import struct
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import read_range
from sifman.base.log import ignoring, logger
from sifman.sif.listing import Listing
from sifman.sif.segment_sums import SegmentSums, crc_of, stretches
from sifman.sif.segments import CONVERTER_VERSION, Segment

_TRAILER = struct.Struct("<IQ64s64s")


def append_description(segment: Segment) -> None:
    """Complete a file that so far holds only the segment, so that `read_segment_file` can read it."""
    sums = (segment.sums.sha256.encode(), (segment.sums.quick or "").encode())
    with open(segment.file, "ab") as file:
        file.write(segment.listing.encoded + _TRAILER.pack(CONVERTER_VERSION, segment.listing.size, *sums))


def read_segment_file(path: Path) -> Segment | None:
    """Return the segment in a file, or None if the file is missing or damaged. Every byte is checked."""
    with ignoring(OSError, SifmanError, struct.error, UnicodeDecodeError), open(path, "rb") as file:
        listing_end = max(os.fstat(file.fileno()).st_size - _TRAILER.size, 0)
        version, size, sha256, quick = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, listing_end))
        if version == CONVERTER_VERSION and size <= listing_end:
            listing = Listing.decode(b"".join(read_range(file, size, listing_end - size)))
            sums = SegmentSums.of(sha256.decode(), [crc_of(file, *stretch) for stretch in stretches(size)])
            if listing.size == size and sums.quick == quick.decode():
                return Segment(layer=None, listing=listing, sums=sums, file=path)
        logger.debug("%s does not match its checksum, or is of another converter", path)
    return None
