"""A finished run as a file that the next pull can take up, should this one be killed.

    the run | its listing | u64 size of the run | u64 size of the listing | SHA-256

The hash covers the run's hash, the listing, the layer and the converter, so nothing needs flushing: a file
that a crash has spoilt, or another converter has made, just does not count.
"""

from __future__ import annotations

import hashlib
import os
import struct
from pathlib import Path
from typing import BinaryIO

from sifman.base.files import sha256_of
from sifman.base.oci import Layer
from sifman.image.listing import Listing
from sifman.image.runs import CONVERTER, Run

_SEAL = struct.Struct("<QQ32s")


def run_name(layer: Layer) -> str:
    return layer.digest.replace(":", "-") + ".run"


def seal(output: BinaryIO, run: Run, layer: Layer, deflate: str) -> None:
    listing = run.listing.encode()
    output.write(listing + _SEAL.pack(run.listing.size, len(listing), _proof(run.sha256, listing, layer, deflate)))


def unseal(file: Path, layer: Layer, deflate: str) -> Run | None:
    if not file.exists():
        return None
    with open(file, "rb") as source:
        length = os.fstat(source.fileno()).st_size - _SEAL.size
        if length < 0:
            return None
        size, listing_size, proof = _SEAL.unpack(os.pread(source.fileno(), _SEAL.size, length))
        if size + listing_size != length:
            return None
        sha256, listing = sha256_of(source, 0, size), os.pread(source.fileno(), listing_size, size)
    return (
        Run(layer.digest, Listing.decode(listing), sha256, file)
        if proof == _proof(sha256, listing, layer, deflate)
        else None
    )


def _proof(sha256: str, listing: bytes, layer: Layer, deflate: str) -> bytes:
    return hashlib.sha256(f"{CONVERTER} {deflate} {layer.digest} {layer.diff_id} {sha256}".encode() + listing).digest()
