"""Runs and a merged tree, put together as a SIF. docs/formats.md describes the two objects of our own."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from sifman.base.documents import Document
from sifman.base.errors import SifmanError
from sifman.base.files import append_range, sha256_of
from sifman.image import sif, squashfs
from sifman.image.compression import DEFLATE
from sifman.image.listing import BLOCK_SIZE, Listing
from sifman.image.runs import CONVERTER, Run, RunWriter, copy_visible, hidden_size
from sifman.image.squashfs_format import SUPERBLOCK
from sifman.image.tree import Tree

_INDEX = "sifman.json"
_LISTINGS = "sifman-listings"

Checksums = list[tuple[int, str]]
"""The size and SHA-256 of each stretch of a file, from its start to its end."""


@dataclass(frozen=True)
class Parts:
    header: sif.Sif
    objects: Sequence[tuple[int, str, bytes]]
    """What goes before the partition: type, name and content."""
    runs: Sequence[Run]
    order: Sequence[int]
    """The runs as they are applied, lowest first. A layer that occurs twice has one run."""
    tree: Tree


def assemble(
    output: BinaryIO,
    parts: Parts,
    pool: Executor,
    *,
    tolerated: float,
    copied: Callable[[Run], object] = lambda run: None,
) -> Checksums:
    """Write the SIF. Hidden files are dropped if they are over the `tolerated` share of it."""
    descriptors = []

    def add(kind: int, name: str, data: bytes) -> None:
        descriptors.append(sif.Descriptor(kind, name, output.tell(), len(data)))
        output.write(data)

    output.seek(sif.DATA_START)
    for item in parts.objects:
        add(*item)
    partition = output.tell() + -output.tell() % 4096
    data_start = output.seek(partition + SUPERBLOCK.size)

    visible: list[set[int]] = [set() for _ in parts.runs]
    for node in parts.tree.files():
        visible[node.run].add(node.number)
    hidden = [hidden_size(run.listing, shown) for run, shown in zip(parts.runs, visible)]
    drop = sum(hidden) > tolerated * sum(run.listing.size for run in parts.runs)

    placed, records, encoded = [], [], bytearray()
    for run, shown, lost in zip(parts.runs, visible, hidden):
        record: dict[str, Any] = {"layer": run.layer, "offset": output.tell(), "listing": None}
        with open(run.file, "rb") as source:
            if drop and lost:
                writer = RunWriter(output, pool)
                copy_visible(run, source, shown, writer)
                listing, sha256 = writer.finish()
            else:
                append_range(output, source, run.offset, run.listing.size)
                listing, sha256 = run.listing, run.sha256
                data = listing.encode()
                record["listing"] = {"offset": len(encoded), "size": len(data)}
                encoded += data
        copied(run)
        placed.append(listing)
        records.append({**record, "size": listing.size, "sha256": sha256})
    data_end = output.tell()

    superblock, tables = squashfs.build_tables(parts.tree.root, placed, parts.header.created)
    output.write(tables)
    descriptors.append(sif.Descriptor(sif.PARTITION, "", partition, output.tell() - partition, primary=True))
    index = {
        "converter": CONVERTER,
        "settings": {"block_size": BLOCK_SIZE, "deflate": DEFLATE},
        "hidden": 0 if drop else sum(hidden),
        "order": parts.order,
        "runs": records,
    }
    add(sif.GENERIC, _INDEX, json.dumps(index).encode())
    add(sif.GENERIC, _LISTINGS, bytes(encoded))
    end = output.tell()
    output.seek(partition)
    output.write(superblock)
    header = replace(parts.header, descriptors=descriptors)
    sif.write_header(output, header)

    if sif.read_header(output) != header or os.fstat(output.fileno()).st_size != end:
        raise SifmanError(f"{output.name} did not read back as it was written")
    return [
        (data_start, sha256_of(output, 0, data_start)),
        *((record["size"], record["sha256"]) for record in records if record["size"]),
        (end - data_end, sha256_of(output, data_end, end - data_end)),
    ]


def export(image: Path, output: BinaryIO, *, converted: bool = True) -> None:
    """Copy a SIF for use outside the store, without the files that its upper layers deleted or replaced."""
    with open(image, "rb") as file:
        parts = _parts_with_hidden_files(file, image) if converted else None
        if parts is None:
            append_range(output, file, 0, os.fstat(file.fileno()).st_size)
            return
    with ThreadPoolExecutor(2) as pool:
        assemble(output, parts, pool, tolerated=0)


def has_hidden_files(image: Path) -> bool:
    with open(image, "rb") as file:
        return _index(file, sif.read_header(file)).get("hidden", int, 0) > 0


def _index(file: BinaryIO, header: sif.Sif) -> Document:
    descriptor = header.named(_INDEX)
    return Document.parse(sif.read_object(file, descriptor) if descriptor else b"{}", f"{_INDEX} in {file.name}")


def _parts_with_hidden_files(file: BinaryIO, image: Path) -> Parts | None:
    header = sif.read_header(file)
    index, listings, root = _index(file, header), header.named(_LISTINGS), header.root
    if not listings or not root or not index.get("hidden", int, 0):
        return None
    runs = []
    for record in index.children("runs"):
        span, offset = record.child("listing"), record.get("offset", int)
        encoded = os.pread(file.fileno(), span.get("size", int), listings.offset + span.get("offset", int))
        run = Run(
            record.get("layer", str, "") or None, Listing.decode(encoded), record.get("sha256", str), image, offset
        )
        if sha256_of(file, offset, run.listing.size) != run.sha256:
            raise SifmanError(f"{image} is damaged", "sifman verify --repair")
        runs.append(run)
    order: list[int] = index.get("order", list)
    tree = Tree()
    for number in order:
        tree.apply(runs[number].listing.entries, number)
    before = [item for item in header.descriptors if item.offset < root.offset]
    objects = [(item.type, item.name, sif.read_object(file, item)) for item in before]
    return Parts(header, objects, runs, order, tree)
