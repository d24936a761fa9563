"""Runs: the squashfs data and fragment blocks of one layer, in a form that can lie anywhere in a SIF."""

from __future__ import annotations

import hashlib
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
from sifman.sif.listing import BLOCK_SIZE, Block, Entry, Listing
from sifman.sif.squashfs_format import DATA_UNCOMPRESSED
from sifman.sif.tar import ZEROS

CONVERTER = 1
"""Goes up whenever the same layers would give other bytes."""
_BATCH_BLOCKS = 8
_BATCHES_IN_FLIGHT = 32


@dataclass(frozen=True)
class Segment:
    layer: str | None
    """The layer's digest. None for the files that sifman adds."""
    listing: Listing
    sha256: str
    file: Path
    offset: int = 0
    is_whole: bool = True
    """False once the content of hidden files is gone, so that it cannot serve another image."""
    is_borrowed: bool = False
    """Whether it lies in another SIF, and so must be checked against its hash."""


@dataclass(frozen=True)
class Packing:
    threads: int = 2
    deflate: str = DEFLATE
    reused: Mapping[str, Segment] = field(default_factory=dict)
    """By layer."""


class Output(Protocol):
    def write(self, data: bytes, /) -> object: ...


class SegmentWriter:
    """Appends files to a run. Blocks are deflated on the pool, and written in the order of arrival."""

    def __init__(self, output: Output, pool: Executor, deflate: str = DEFLATE) -> None:
        self._deflate = deflater(deflate)
        self._output = output
        self._pool = pool
        self._hash = hashlib.sha256()
        self._entries: list[Entry] = []
        self._words: list[int] = []
        self._fragments: list[int] = []
        self._fragment = bytearray()
        self._batch: list[Block] = []
        self._pending: deque[Future[tuple[list[int], bytes]]] = deque()
        self._blocks = 0

    def add(self, entry: Entry, content: Iterable[Block] = ()) -> None:
        if entry.size >= BLOCK_SIZE:
            entry = entry._replace(place=self._blocks)
            for block in content:
                self._queue(block)
        elif entry.size:
            if len(self._fragment) + entry.size > BLOCK_SIZE:
                self._close_fragment()
            entry = Entry(*entry[:6], len(self._fragments), len(self._fragment))  # thrice as fast as _replace
            for block in content:
                self._fragment += block
        self._entries.append(entry)

    def add_packed(self, entry: Entry, blocks: Iterable[tuple[int, bytes]]) -> None:
        """Add a large file whose blocks are deflated already."""
        self._drain()
        self._entries.append(entry._replace(place=self._blocks))
        for word, data in blocks:
            self._blocks += 1
            self._write([word], data)

    def finish(self) -> tuple[Listing, str]:
        """The run's listing and its SHA-256."""
        self._close_fragment()
        self._drain()
        return Listing(self._entries, self._words, self._fragments), self._hash.hexdigest()

    def _close_fragment(self) -> None:
        if self._fragment:
            self._fragments.append(self._blocks)
            self._queue(_Fragment(self._fragment))
            self._fragment.clear()

    def _queue(self, block: Block) -> None:
        self._blocks += 1
        self._batch.append(block)
        if len(self._batch) == _BATCH_BLOCKS:
            self._submit()

    def _submit(self) -> None:
        if self._batch:
            self._pending.append(self._pool.submit(_pack, self._batch, self._deflate))
            self._batch = []
        while self._pending and (self._pending[0].done() or len(self._pending) >= _BATCHES_IN_FLIGHT):
            self._write(*self._pending.popleft().result())

    def _drain(self) -> None:
        self._submit()
        while self._pending:
            self._write(*self._pending.popleft().result())

    def _write(self, words: list[int], data: bytes) -> None:
        self._words += words
        self._hash.update(data)
        self._output.write(data)


class _Fragment(bytes):
    """A block that small files share. Unlike a file's own block, it cannot be a hole."""


def pack_entries(
    entries: Iterable[tuple[Entry, Iterable[bytes]]], file: Path, pool: Executor, packing: Packing
) -> Segment:
    with open(file, "wb", opener=private_opener) as output:
        writer = SegmentWriter(output, pool, packing.deflate)
        for entry, content in entries:
            writer.add(entry, content)
        return Segment(None, *writer.finish(), file)


def _pack(blocks: list[Block], deflate: Callable[[Block], bytes]) -> tuple[list[int], bytes]:
    words, parts = [], []
    for block in blocks:
        # startswith, because == goes through a view byte by byte.
        if len(block) == BLOCK_SIZE and ZEROS.startswith(block) and not isinstance(block, _Fragment):
            words.append(0)
            continue
        packed = deflate(block)
        shrank = len(packed) < len(block)
        words.append(len(packed) if shrank else len(block) | DATA_UNCOMPRESSED)
        parts.append(packed if shrank else block)
    return words, b"".join(parts)


def hidden_size(listing: Listing, visible: Container[int]) -> int:
    """About how many bytes of a run belong to files that no longer show. 0 only if there are none."""
    hidden = 0
    for number, entry in enumerate(listing.entries):
        if not entry.size or number in visible:
            continue
        if blocks := entry.blocks:
            hidden += listing.starts[blocks.stop] - listing.starts[blocks.start]
        else:
            word = listing.words[listing.fragments[entry.place]]
            hidden += 1 + (word & ~DATA_UNCOMPRESSED) * entry.size // BLOCK_SIZE
    return hidden


def copy_visible(run: Segment, source: BinaryIO, visible: Container[int], writer: SegmentWriter) -> None:
    """Rewrite a run without the content of its hidden files. Entries keep their numbers."""
    listing = run.listing

    def packed(blocks: range) -> Iterator[tuple[int, bytes]]:
        for block in blocks:
            word = listing.words[block]
            yield word, os.pread(source.fileno(), word & ~DATA_UNCOMPRESSED, run.offset + listing.starts[block])

    @lru_cache(maxsize=1)
    def fragment(number: int) -> bytes:
        block = listing.fragments[number]
        word, data = next(packed(range(block, block + 1)))
        return data if word & DATA_UNCOMPRESSED else inflate(data)

    for number, entry in enumerate(listing.entries):
        if not entry.size or number not in visible:
            writer.add(entry._replace(size=0, place=0, offset=0))
        elif entry.blocks:
            writer.add_packed(entry, packed(entry.blocks))
        else:
            writer.add(entry, [fragment(entry.place)[entry.offset : entry.offset + entry.size]])
