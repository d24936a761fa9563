"""Finished runs as files that the next pull can take up, should this one be killed.

    LAYER.run    a hard link to the file that holds the run, which is often the unfinished SIF
    LAYER.seal   u64 offset of the run | u64 its size | SHA-256 | its listing

The hash covers the run's hash, the listing, the layer and the converter, so nothing needs flushing: a file
that a crash has spoilt, or another converter has made, just does not count.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from sifman.base.files import private_opener, sha256_of
from sifman.base.log import ignoring
from sifman.base.oci import Layer
from sifman.sif.listing import Listing
from sifman.sif.segments import CONVERTER, Segment

_SEAL = struct.Struct("<QQ32s")


def resume_file_names(layers: Iterable[Layer]) -> set[str]:
    return {path.name for layer in layers for path in _files(Path(), layer)}


def seal(run: Segment, folder: Path, layer: Layer, deflate: str) -> None:
    link, record = _files(folder, layer)
    listing = run.listing.encoded
    with ignoring(OSError):  # a file system without hard links only costs a killed pull its layers
        for path in (link, record):
            path.unlink(missing_ok=True)  # another pull may have taken it up
        with open(record, "xb", opener=private_opener) as output:
            output.write(_SEAL.pack(run.offset, run.listing.size, _proof(run.sha256, listing, layer, deflate)))
            output.write(listing)
        os.link(run.file, link)


def unseal(folder: Path, layer: Layer, deflate: str) -> Segment | None:
    link, record = _files(folder, layer)
    with ignoring(OSError, struct.error), open(link, "rb") as source:
        data = record.read_bytes()
        (offset, size, proof), listing = _SEAL.unpack_from(data), data[_SEAL.size :]
        if offset + size <= os.fstat(source.fileno()).st_size:
            sha256 = sha256_of(source, offset, size)
            if proof == _proof(sha256, listing, layer, deflate):
                return Segment(layer.digest, Listing.decode(listing), sha256, link, offset)
    return None


def _files(folder: Path, layer: Layer) -> tuple[Path, Path]:
    name = layer.digest.replace(":", "-")
    return folder / f"{name}.run", folder / f"{name}.seal"


def _proof(sha256: str, listing: bytes, layer: Layer, deflate: str) -> bytes:
    return hashlib.sha256(f"{CONVERTER} {deflate} {layer.digest} {layer.diff_id} {sha256}".encode() + listing).digest()
