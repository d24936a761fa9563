"""Layer segments: the squashfs data and fragment blocks of one layer, in a form that can lie anywhere in a SIF.

A segment does not depend on its offset. So an interrupted pull can resume, another image can reuse the layer, and a
build can add to a base without compressing it again.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Protocol

from sifman.base.files import private_opener
from sifman.sif.compression import DEFLATE, deflater, inflate
from sifman.sif.listing import BLOCK_SIZE, ZERO_BLOCK, Block, Entry, Listing
from sifman.sif.segment_sums import SegmentHasher, SegmentSums
from sifman.sif.squashfs_format import DATA_UNCOMPRESSED, HOLE

CONVERTER_VERSION = 1
"""Goes up whenever the same layers would give other segments."""

_BLOCKS_IN_A_BATCH = 8
_BATCHES_IN_FLIGHT = 32


@dataclass(frozen=True)
class Segment:
    """A finished layer segment, and where it lies."""

    layer: str | None
    """The layer's digest, or None for the files that sifman adds."""
    listing: Listing
    sums: SegmentSums
    file: Path
    offset: int = 0
    is_whole: bool = True
    """False once the content of its hidden files is gone, after which it cannot serve another image."""
    is_borrowed: bool = False
    """Whether it lies in another SIF, and so must be checked against its sums."""


@dataclass(frozen=True)
class PackOptions:
    """How to pack layers into segments."""

    threads: int = 2
    deflate: str = DEFLATE
    """The way of deflating blocks: `compression.DEFLATE` or `compression.SMALL`."""
    reused: Mapping[str, Segment] = field(default_factory=dict)
    """The segments that other SIFs have already, keyed by their layer's digest."""


class SegmentOutput(Protocol):
    """Anything that a segment can be written to."""

    def write(self, data: bytes, /) -> object:
        """Append all of the bytes."""


class SegmentWriter:
    """Appends files to a segment. Blocks are deflated on the pool, and written in the order of their arrival."""

    def __init__(self, output: SegmentOutput, pool: Executor, deflate: str = DEFLATE) -> None:
        self._deflate = deflater(deflate)
        self._output = output
        self._pool = pool
        self._hasher = SegmentHasher()
        self._entries: list[Entry] = []
        self._size_words: list[int] = []
        self._fragments: list[int] = []
        self._open_fragment = bytearray()
        self._batch: list[Block] = []
        self._pending: deque[Future[tuple[list[int], bytes]]] = deque()
        self._block_count = 0

    def add(self, entry: Entry, content: Iterable[Block] = ()) -> None:
        """Add an entry, with its content in blocks if it is a file."""
        if entry.size >= BLOCK_SIZE:
            entry = entry._replace(place=self._block_count)
            for block in content:
                self._queue(block)
        elif entry.size:
            if len(self._open_fragment) + entry.size > BLOCK_SIZE:
                self._close_fragment()
            # This is three times as fast as _replace.
            path, kind, mode, mtime, target, size, _, _ = entry
            entry = Entry(path, kind, mode, mtime, target, size, len(self._fragments), len(self._open_fragment))
            for block in content:
                self._open_fragment += block
        self._entries.append(entry)

    def add_packed(self, entry: Entry, blocks: Iterable[tuple[int, bytes]]) -> None:
        """Add a large file whose blocks are deflated already. Each comes after its size word."""
        self._drain()
        self._entries.append(entry._replace(place=self._block_count))
        for size_word, data in blocks:
            self._block_count += 1
            self._write([size_word], data)

    def finish(self) -> tuple[Listing, SegmentSums]:
        """Write the remaining blocks, and return the segment's listing and its checksums."""
        self._close_fragment()
        self._drain()
        listing = Listing(entries=self._entries, size_words=self._size_words, fragments=self._fragments)
        return listing, self._hasher.sums()

    def _close_fragment(self) -> None:
        if self._open_fragment:
            self._fragments.append(self._block_count)
            self._queue(_Fragment(self._open_fragment))
            self._open_fragment.clear()

    def _queue(self, block: Block) -> None:
        self._block_count += 1
        self._batch.append(block)
        if len(self._batch) == _BLOCKS_IN_A_BATCH:
            self._submit_batch()

    def _submit_batch(self) -> None:
        """Hand the batch to the pool, and write the batches that are done. Wait if too many are in flight."""
        if self._batch:
            self._pending.append(self._pool.submit(_deflate_batch, self._batch, self._deflate))
            self._batch = []
        while self._pending and (self._pending[0].done() or len(self._pending) >= _BATCHES_IN_FLIGHT):
            self._write_oldest_batch()

    def _drain(self) -> None:
        self._submit_batch()
        while self._pending:
            self._write_oldest_batch()

    def _write_oldest_batch(self) -> None:
        size_words, data = self._pending.popleft().result()
        self._write(size_words, data)

    def _write(self, size_words: list[int], data: bytes) -> None:
        self._size_words += size_words
        self._hasher.update(data)
        self._output.write(data)


class _Fragment(bytes):
    """A block that small files share. Unlike a file's own block, it cannot be a hole."""


def _deflate_batch(blocks: list[Block], deflate: Callable[[Block], bytes]) -> tuple[list[int], bytes]:
    """Return the size word of each block, and the bytes to store for them all."""
    size_words: list[int] = []
    stored: list[Block] = []
    for block in blocks:
        # startswith, because == goes through a view byte by byte.
        if len(block) == BLOCK_SIZE and ZERO_BLOCK.startswith(block) and not isinstance(block, _Fragment):
            size_words.append(HOLE)
            continue
        deflated = deflate(block)
        if len(deflated) < len(block):
            size_words.append(len(deflated))
            stored.append(deflated)
        else:
            size_words.append(len(block) | DATA_UNCOMPRESSED)
            stored.append(block)
    return size_words, b"".join(stored)


def pack_entries(
    entries: Iterable[tuple[Entry, Iterable[bytes]]], file: Path, pool: Executor, packing: PackOptions
) -> Segment:
    """Write entries that come from no layer to `file`, and return them as a segment."""
    with open(file, "wb", opener=private_opener) as output:
        writer = SegmentWriter(output, pool, packing.deflate)
        for entry, content in entries:
            writer.add(entry, content)
        listing, sums = writer.finish()
    return Segment(layer=None, listing=listing, sums=sums, file=file)


def in_blocks(entries: Iterable[tuple[Entry, bytes]]) -> Iterator[tuple[Entry, Iterator[bytes]]]:
    """Yield each entry with its content cut into blocks, as `pack_entries` takes it."""
    for entry, data in entries:
        yield entry, iter([data[start : start + BLOCK_SIZE] for start in range(0, len(data), BLOCK_SIZE)])


def hidden_size(listing: Listing, visible: Container[int]) -> int:
    """Return about how many bytes of a segment belong to hidden files. It is 0 only if there are none.

    A file is hidden if an upper layer has deleted or replaced it. `visible` has the numbers of the other entries.
    """
    hidden = 0
    for number, entry in enumerate(listing.entries):
        if not entry.size or number in visible:
            continue
        if blocks := entry.blocks:
            hidden += listing.block_starts[blocks.stop] - listing.block_starts[blocks.start]
        else:
            fragment_size = listing.size_words[listing.fragments[entry.place]] & ~DATA_UNCOMPRESSED
            hidden += 1 + fragment_size * entry.size // BLOCK_SIZE
    return hidden


def copy_visible(segment: Segment, source: BinaryIO, visible: Container[int], writer: SegmentWriter) -> None:
    """Rewrite a segment, which `source` holds, without the content of its hidden files. Entries keep their numbers."""
    listing = segment.listing

    def stored_block(number: int) -> tuple[int, bytes]:
        size_word, start = listing.size_words[number], segment.offset + listing.block_starts[number]
        return size_word, os.pread(source.fileno(), size_word & ~DATA_UNCOMPRESSED, start)

    @lru_cache(maxsize=1)
    def fragment(number: int) -> bytes:
        size_word, data = stored_block(listing.fragments[number])
        return data if size_word & DATA_UNCOMPRESSED else inflate(data)

    for number, entry in enumerate(listing.entries):
        if not entry.size or number not in visible:
            writer.add(entry._replace(size=0, place=0, offset=0))
        elif entry.blocks:
            writer.add_packed(entry, map(stored_block, entry.blocks))
        else:
            writer.add(entry, [fragment(entry.place)[entry.offset : entry.offset + entry.size]])
