"""Keeping finished layer segments as files that the next pull can take up, should this one be killed.

    LAYER.run    a hard link to the file that holds the segment, which is often the unfinished SIF
    LAYER.seal   u64 offset of the segment | u64 its size | SHA-256 | its listing

That SHA-256 covers the segment's own hash, the listing, the layer and the converter. So nothing needs flushing: a
file that a crash has spoilt, or that another converter has made, is simply not used.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sifman.base.files import private_opener, read_range
from sifman.base.log import ignoring, logger
from sifman.base.oci import Layer, short_digest
from sifman.sif.listing import Listing
from sifman.sif.segment_sums import SegmentHasher
from sifman.sif.segments import CONVERTER_VERSION, Segment

_RECORD_HEADER = struct.Struct("<QQ32s")


def resume_file_names(layers: Iterable[Layer]) -> set[str]:
    """Return the names of the files that an interrupted pull of these layers may have left."""
    return {path.name for layer in layers for path in _resume_files(Path(), layer)}


def keep_for_resume(segment: Segment, folder: Path, layer: Layer, deflate: str) -> None:
    """Record a finished segment in `folder`, if the file system allows that."""
    link, record = _resume_files(folder, layer)
    listing = segment.listing.encoded
    checksum = _checksum(segment.sums.sha256, listing, layer, deflate)
    try:
        for path in (link, record):
            path.unlink(missing_ok=True)  # another pull may have taken it up
        with open(record, "xb", opener=private_opener) as output:
            output.write(_RECORD_HEADER.pack(segment.offset, segment.listing.size, checksum))
            output.write(listing)
        os.link(segment.file, link)
    except OSError as error:  # a file system without hard links only costs a killed pull its layers
        logger.debug("layer %s: cannot be kept for a later pull to resume: %s", short_digest(layer.digest), error)


def resumed_segment(folder: Path, layer: Layer, deflate: str) -> Segment | None:
    """Return the layer's segment if an earlier pull has left a sound one in `folder`."""
    link, record = _resume_files(folder, layer)
    with ignoring(OSError, struct.error), suppress(FileNotFoundError), open(link, "rb") as source:
        data = record.read_bytes()
        offset, size, checksum = _RECORD_HEADER.unpack_from(data)
        listing = data[_RECORD_HEADER.size :]
        if offset + size <= os.fstat(source.fileno()).st_size:
            hasher = SegmentHasher()
            for chunk in read_range(source, offset, size):
                hasher.update(chunk)
            sums = hasher.sums()
            if checksum == _checksum(sums.sha256, listing, layer, deflate):
                return Segment(
                    layer=layer.digest,
                    listing=Listing.decode(listing),
                    sums=sums,
                    file=link,
                    offset=offset,
                )
        logger.debug("layer %s: not resumed, because %s does not match its record", short_digest(layer.digest), link)
    return None


def _resume_files(folder: Path, layer: Layer) -> tuple[Path, Path]:
    """Return the paths of a layer's hard link and of its record."""
    name = layer.digest.replace(":", "-")
    # A store knows by the ending .run which workspaces are worth keeping: see RESUMABLE_SUFFIX in `store/workspaces`.
    return folder / f"{name}.run", folder / f"{name}.seal"


def _checksum(segment_sha256: str, listing: bytes, layer: Layer, deflate: str) -> bytes:
    facts = f"{CONVERTER_VERSION} {deflate} {layer.digest} {layer.diff_id} {segment_sha256}"
    return hashlib.sha256(facts.encode() + listing).digest()
