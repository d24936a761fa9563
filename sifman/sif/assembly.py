"""Putting layer segments and their merged tree together as a SIF, and taking such a SIF apart again.

Beside the usual objects, the SIF gets two of sifman's own: an index of its segments, and their listings.
docs/formats.md describes them. The index has the segments under the key "runs".
"""

from __future__ import annotations

import json
import os
from collections.abc import Container, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from sifman.base.errors import SifmanError
from sifman.base.files import append_range, sha256_of
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.threads import Pool
from sifman.sif import sif_format, squashfs
from sifman.sif.borrowing import open_checked
from sifman.sif.compression import DEFLATE
from sifman.sif.listing import BLOCK_SIZE, Listing
from sifman.sif.segment_sums import SegmentSums
from sifman.sif.segments import CONVERTER_VERSION, Segment, SegmentWriter, copy_visible, hidden_size
from sifman.sif.sif_format import Descriptor, SifHeader, SifObject
from sifman.sif.squashfs_format import SUPERBLOCK
from sifman.sif.tree import Tree
from sifman.sif.writer import copy_segment

_INDEX_NAME = "sifman.json"
_LISTINGS_NAME = "sifman-listings"
_MOST_HIDDEN_SHARE = 0.1
_EXPORT_THREADS = 2

Checksums = list[tuple[int, str]]
"""The size and SHA-256 of each stretch of a file, from its start to its end."""


@dataclass(frozen=True)
class SifParts:
    """All that a SIF is assembled from.

    A file that an upper layer deletes or replaces is hidden: the tree lacks it, but its segment still has its content.
    """

    header: SifHeader
    objects: Sequence[SifObject]
    """The objects that go before the partition."""
    segments: Sequence[Segment]
    order: Sequence[int]
    """The numbers of the segments as they are applied, lowest first. A layer that occurs twice has one segment."""
    tree: Tree
    deflate: str = DEFLATE

    @cached_property
    def visible_entries(self) -> list[set[int]]:
        """For each segment, the numbers of its files that are not hidden."""
        visible: list[set[int]] = [set() for _ in self.segments]
        for node in self.tree.files():
            visible[node.segment_number].add(node.entry_number)
        return visible

    @cached_property
    def hidden_sizes(self) -> list[int]:
        """For each segment, about how many of its bytes belong to hidden files."""
        return [hidden_size(segment.listing, visible) for segment, visible in zip(self.segments, self.visible_entries)]

    @property
    def is_wasteful(self) -> bool:
        """Whether hidden files take so much of the image that it is worth dropping them."""
        return sum(self.hidden_sizes) > _MOST_HIDDEN_SHARE * sum(segment.listing.size for segment in self.segments)


# Putting a SIF together.


def segments_start(objects: Sequence[SifObject]) -> int:
    """Return the offset of the first segment in a SIF that begins with these objects."""
    objects_end = sif_format.DATA_START + sum(len(sif_object.content) for sif_object in objects)
    padding = -objects_end % sif_format.PARTITION_ALIGNMENT
    return objects_end + padding + SUPERBLOCK.size


def assemble(output: BinaryIO, parts: SifParts, pool: Executor, *, drop_hidden_from: int | None) -> Checksums:
    """Write the SIF, and return its checksums.

    The segment with the number `drop_hidden_from`, and all later ones, lose their hidden files. If it is None, none
    does, and segments may lie in their places in `output` already.
    """
    first_to_drop = len(parts.segments) if drop_hidden_from is None else drop_hidden_from
    hidden_bytes = sum(parts.hidden_sizes[:first_to_drop])
    logger.debug(
        "assembling %s from %d segments; of %d bytes of hidden files, %d are kept",
        output.name,
        len(parts.segments),
        sum(parts.hidden_sizes),
        hidden_bytes,
    )
    output.seek(sif_format.DATA_START)
    descriptors = [_write_object(output, sif_object) for sif_object in parts.objects]

    data_start = output.seek(segments_start(parts.objects))
    segments = _write_segments(output, parts, pool, first_to_drop=first_to_drop)
    data_end = output.tell()

    listings = [segment.listing for segment in segments]
    superblock, tables = squashfs.build_tables(parts.tree.root, listings, parts.header.created)
    output.write(tables)
    partition_start = data_start - SUPERBLOCK.size
    partition_size = output.tell() - partition_start
    descriptors.append(
        Descriptor(type=sif_format.PARTITION, name="", offset=partition_start, size=partition_size, primary=True)
    )

    for sif_object in _index_and_listings(parts, segments, hidden_bytes=hidden_bytes):
        descriptors.append(_write_object(output, sif_object))
    file_size = output.truncate()

    output.seek(partition_start)
    output.write(superblock)
    header = replace(parts.header, descriptors=descriptors)
    sif_format.write_header(output, header)
    if sif_format.read_header(output) != header or os.fstat(output.fileno()).st_size != file_size:
        raise SifmanError(f"{output.name} did not read back as it was written", code="write-not-verified")

    return [
        (data_start, sha256_of(output, 0, data_start)),
        *((segment.listing.size, segment.sums.sha256) for segment in segments if segment.listing.size),
        (file_size - data_end, sha256_of(output, data_end, file_size - data_end)),
    ]


def _write_object(output: BinaryIO, sif_object: SifObject) -> Descriptor:
    offset = output.tell()
    output.write(sif_object.content)
    return Descriptor(type=sif_object.type, name=sif_object.name, offset=offset, size=len(sif_object.content))


def _write_segments(output: BinaryIO, parts: SifParts, pool: Executor, *, first_to_drop: int) -> list[Segment]:
    """Write the segments one after the other, and return them as they lie in `output`."""
    file = Path(output.name)
    placed = []
    for number, segment in enumerate(parts.segments):
        offset = output.tell()
        if number >= first_to_drop and parts.hidden_sizes[number]:
            writer = SegmentWriter(output, pool, parts.deflate)
            with open_checked(segment, pool) as source:
                copy_visible(segment, source, parts.visible_entries[number], writer)
            listing, sums = writer.finish()
            segment = replace(segment, listing=listing, sums=sums, is_whole=False)
        elif segment.file != file:
            segment = replace(segment, sums=copy_segment(segment, output, offset, pool))
        output.seek(offset + segment.listing.size)
        placed.append(replace(segment, file=file, offset=offset, is_borrowed=False))
    return placed


def _index_and_listings(parts: SifParts, placed: Sequence[Segment], *, hidden_bytes: int) -> list[SifObject]:
    """Return sifman's own two objects, which describe the segments as they were placed."""
    listings = bytearray()
    records = []
    for segment in placed:
        span = {"offset": len(listings), "size": len(segment.listing.encoded)}
        listings += segment.listing.encoded
        spans = {"listing": span} if segment.is_whole else {"listing": None, "remains": span}
        records.append(
            {
                "layer": segment.layer,
                "offset": segment.offset,
                **spans,
                "size": segment.listing.size,
                "sha256": segment.sums.sha256,
                "quick_sum": segment.sums.quick,
            }
        )
    index = {
        "converter": CONVERTER_VERSION,
        "settings": _packing_settings(parts.deflate),
        "hidden": hidden_bytes,
        "order": parts.order,
        "runs": records,
    }
    return [
        SifObject(type=sif_format.GENERIC, name=_INDEX_NAME, content=json.dumps(index).encode()),
        SifObject(type=sif_format.GENERIC, name=_LISTINGS_NAME, content=bytes(listings)),
    ]


def _packing_settings(deflate: str) -> dict[str, object]:
    """Return the settings that, with the converter's version, decide a segment's bytes."""
    return {"block_size": BLOCK_SIZE, "deflate": deflate}


# Taking a SIF apart.


def export(image: Path, output: BinaryIO, *, converted: bool = True) -> None:
    """Copy a SIF for use outside the store, without the files that its upper layers deleted or replaced.

    `converted` says whether sifman wrote the SIF. Any other is copied as it is.
    """
    parts = read_parts(image) if converted and has_hidden_files(image) else None
    if parts:
        with Pool(_EXPORT_THREADS) as pool:
            assemble(output, parts, pool, drop_hidden_from=0)
        return
    logger.debug("copying %s as it is", image)
    with open(image, "rb") as file:
        append_range(output, file, 0, os.fstat(file.fileno()).st_size)


def has_hidden_files(image: Path) -> bool:
    """Return whether a SIF still holds the content of files that its upper layers deleted or replaced."""
    with open(image, "rb") as file:
        return _read_index(file, sif_format.read_header(file)).get("hidden", int, 0) > 0


def read_parts(image: Path) -> SifParts | None:
    """Return the parts of a SIF that sifman wrote, or None if it does not describe all of its segments."""
    with open(image, "rb") as file:
        header = sif_format.read_header(file)
        index = _read_index(file, header)
        records = index.children("runs")
        segments = list(filter(None, (_read_segment(file, header, record) for record in records)))
        if not header.root or not segments or len(segments) < len(records):
            logger.debug("%s does not describe all of its segments", image)
            return None
        objects = [
            SifObject(type=descriptor.type, name=descriptor.name, content=sif_format.read_object(file, descriptor))
            for descriptor in header.descriptors
            if descriptor.offset < header.root.offset
        ]
    order: list[int] = index.get("order", list)
    return SifParts(
        header=header,
        objects=objects,
        segments=segments,
        order=order,
        tree=merged_tree(segments, order),
        deflate=index.child("settings").get("deflate", str),
    )


def merged_tree(segments: Sequence[Segment], order: Sequence[int]) -> Tree:
    """Return the tree that the segments make, if they are applied by their numbers in `order`."""
    tree = Tree()
    for number in order:
        tree.apply(segments[number].listing.entries, number)
    return tree


def reusable_segments(image: Path, layers: Container[str], deflate: str) -> dict[str, Segment]:
    """Return a SIF's segments of the wanted layers, keyed by their layer's digest.

    It returns only those that are, byte for byte, what converting their layer would give now.
    """
    with open(image, "rb") as file:
        header = sif_format.read_header(file)
        index = _read_index(file, header)
        is_same_converter = index.get("converter", int) == CONVERTER_VERSION
        if not is_same_converter or index.fields.get("settings") != _packing_settings(deflate):
            logger.debug("taking no layers from %s, which has another converter or compression", image)
            return {}
        records = (record for record in index.children("runs") if record.get("layer", str, "") in layers)
        segments = (_read_segment(file, header, record) for record in records)
        return {segment.layer: segment for segment in segments if segment and segment.layer and segment.is_whole}


def _read_index(file: BinaryIO, header: SifHeader) -> JsonObject:
    """Return the index of a SIF's segments. It is empty if another program wrote the SIF."""
    descriptor = header.named(_INDEX_NAME)
    data = sif_format.read_object(file, descriptor) if descriptor else b"{}"
    return JsonObject.parse(data, f"{_INDEX_NAME} in {file.name}")


def _read_segment(file: BinaryIO, header: SifHeader, record: JsonObject) -> Segment | None:
    """Return the segment that a record of the index describes, or None if the SIF has no listing of it."""
    listings = header.named(_LISTINGS_NAME)
    is_whole = bool(record.fields.get("listing"))
    span = record.child("listing" if is_whole else "remains")
    if not listings or not span.fields:
        return None
    encoded = os.pread(file.fileno(), span.get("size", int), listings.offset + span.get("offset", int))
    return Segment(
        layer=record.get("layer", str, "") or None,
        listing=Listing.decode(encoded),
        sums=SegmentSums(sha256=record.get("sha256", str), quick=record.get("quick_sum", str, "") or None),
        file=Path(file.name),
        offset=record.get("offset", int),
        is_whole=is_whole,
        is_borrowed=True,
    )
