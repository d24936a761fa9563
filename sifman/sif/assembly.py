"""Runs and a merged tree, put together as a SIF. docs/formats.md describes the two objects of our own."""

from __future__ import annotations

import json
import os
from collections.abc import Container, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import append_range, sha256_of
from sifman.base.json_object import JsonObject
from sifman.base.threads import Pool
from sifman.sif import sif_format, squashfs
from sifman.sif.compression import DEFLATE
from sifman.sif.listing import BLOCK_SIZE, Listing
from sifman.sif.segments import CONVERTER, Segment, SegmentWriter, copy_visible, hidden_size
from sifman.sif.squashfs_format import SUPERBLOCK
from sifman.sif.tree import Tree
from sifman.sif.writer import checked, copy_segment

_HIDDEN_SHARE = 0.1
_INDEX = "sifman.json"
_LISTINGS = "sifman-listings"

Checksums = list[tuple[int, str]]
"""The size and SHA-256 of each stretch of a file, from its start to its end."""


@dataclass(frozen=True)
class Parts:
    header: sif_format.Sif
    objects: Sequence[tuple[int, str, bytes]]
    """What goes before the partition: type, name and content."""
    runs: Sequence[Segment]
    order: Sequence[int]
    """The runs as they are applied, lowest first. A layer that occurs twice has one run."""
    tree: Tree
    deflate: str = DEFLATE

    @cached_property
    def visible(self) -> list[set[int]]:
        """For each run, the numbers of its files that show."""
        visible: list[set[int]] = [set() for _ in self.runs]
        for node in self.tree.files():
            visible[node.run].add(node.number)
        return visible

    @cached_property
    def hidden(self) -> list[int]:
        return [hidden_size(run.listing, shown) for run, shown in zip(self.runs, self.visible)]

    @property
    def is_wasteful(self) -> bool:
        return sum(self.hidden) > _HIDDEN_SHARE * sum(run.listing.size for run in self.runs)


def segments_start(objects: Sequence[tuple[int, str, bytes]]) -> int:
    end = sif_format.DATA_START + sum(len(data) for _, _, data in objects)
    return end + -end % 4096 + SUPERBLOCK.size


def assemble(output: BinaryIO, parts: Parts, pool: Executor, *, drop: bool) -> Checksums:
    """Write the SIF, with or without its hidden files. Runs may be in their places already, if nothing is dropped."""
    descriptors = []

    def add(kind: int, name: str, data: bytes) -> None:
        descriptors.append(sif_format.Descriptor(kind, name, output.tell(), len(data)))
        output.write(data)

    output.seek(sif_format.DATA_START)
    for item in parts.objects:
        add(*item)
    data_start = output.seek(segments_start(parts.objects))
    partition = data_start - SUPERBLOCK.size

    placed, records, encoded = [], [], bytearray()
    for run, shown, lost in zip(parts.runs, parts.visible, parts.hidden):
        offset, listing, sha256 = output.tell(), run.listing, run.sha256
        if drop and lost:
            writer = SegmentWriter(output, pool, parts.deflate)
            with checked(run, pool) as source:
                copy_visible(run, source, shown, writer)
            listing, sha256 = writer.finish()
        elif run.file != Path(output.name):
            copy_segment(run, output, pool)
        output.seek(offset + listing.size)
        data = listing.encoded
        span = {"offset": len(encoded), "size": len(data)}
        encoded += data
        is_whole = run.is_whole and not (drop and lost)
        record: dict[str, Any] = {
            "layer": run.layer,
            "offset": offset,
            "listing": None,
            "listing" if is_whole else "remains": span,
        }
        placed.append(listing)
        records.append({**record, "size": listing.size, "sha256": sha256})
    data_end = output.tell()

    superblock, tables = squashfs.build_tables(parts.tree.root, placed, parts.header.created)
    output.write(tables)
    descriptors.append(
        sif_format.Descriptor(sif_format.PARTITION, "", partition, output.tell() - partition, primary=True)
    )
    index = {
        "converter": CONVERTER,
        "settings": _settings(parts.deflate),
        "hidden": 0 if drop else sum(parts.hidden),
        "order": parts.order,
        "runs": records,
    }
    add(sif_format.GENERIC, _INDEX, json.dumps(index).encode())
    add(sif_format.GENERIC, _LISTINGS, bytes(encoded))
    end = output.truncate()
    output.seek(partition)
    output.write(superblock)
    header = replace(parts.header, descriptors=descriptors)
    sif_format.write_header(output, header)

    if sif_format.read_header(output) != header or os.fstat(output.fileno()).st_size != end:
        raise SifmanError(f"{output.name} did not read back as it was written", code="write-not-verified")
    return [
        (data_start, sha256_of(output, 0, data_start)),
        *((record["size"], record["sha256"]) for record in records if record["size"]),
        (end - data_end, sha256_of(output, data_end, end - data_end)),
    ]


def export(image: Path, output: BinaryIO, *, converted: bool = True) -> None:
    """Copy a SIF for use outside the store, without the files that its upper layers deleted or replaced."""
    if converted and has_hidden_files(image) and (parts := read_parts(image)):
        with Pool(2) as pool:
            assemble(output, parts, pool, drop=True)
        return
    with open(image, "rb") as file:
        append_range(output, file, 0, os.fstat(file.fileno()).st_size)


def has_hidden_files(image: Path) -> bool:
    with open(image, "rb") as file:
        return _index(file, sif_format.read_header(file)).get("hidden", int, 0) > 0


def read_parts(image: Path) -> Parts | None:
    """A SIF that sifman wrote, taken apart again. None if it does not describe all of its runs."""
    with open(image, "rb") as file:
        header = sif_format.read_header(file)
        index, root = _index(file, header), header.root
        found = [_run(file, header, record, image) for record in index.children("runs")]
        runs = list(filter(None, found))
        if not root or not runs or len(runs) < len(found):
            return None
        before = [item for item in header.descriptors if item.offset < root.offset]
        objects = [(item.type, item.name, sif_format.read_object(file, item)) for item in before]
    order: list[int] = index.get("order", list)
    tree = Tree()
    for number in order:
        tree.apply(runs[number].listing.entries, number)
    return Parts(header, objects, runs, order, tree, index.child("settings").get("deflate", str))


def reusable_segments(image: Path, layers: Container[str], deflate: str) -> dict[str, Segment]:
    """Only those that are, byte for byte, what converting their layer would give now."""
    with open(image, "rb") as file:
        header = sif_format.read_header(file)
        index = _index(file, header)
        if index.get("converter", int) != CONVERTER or index.fields.get("settings") != _settings(deflate):
            return {}
        records = (record for record in index.children("runs") if record.get("layer", str, "") in layers)
        runs = (_run(file, header, record, image) for record in records)
        return {run.layer: run for run in runs if run and run.layer and run.is_whole}


def _settings(deflate: str) -> dict[str, object]:
    return {"block_size": BLOCK_SIZE, "deflate": deflate}


def _index(file: BinaryIO, header: sif_format.Sif) -> JsonObject:
    descriptor = header.named(_INDEX)
    return JsonObject.parse(
        sif_format.read_object(file, descriptor) if descriptor else b"{}", f"{_INDEX} in {file.name}"
    )


def _run(file: BinaryIO, header: sif_format.Sif, record: JsonObject, image: Path) -> Segment | None:
    listings, is_whole = header.named(_LISTINGS), bool(record.fields.get("listing"))
    span = record.child("listing" if is_whole else "remains")
    if not listings or not span.fields:
        return None
    # A listing's own checksum is that of its zlib stream.
    listing = Listing.decode(os.pread(file.fileno(), span.get("size", int), listings.offset + span.get("offset", int)))
    layer, sha256 = record.get("layer", str, "") or None, record.get("sha256", str)
    return Segment(layer, listing, sha256, image, record.get("offset", int), is_whole, is_borrowed=True)
