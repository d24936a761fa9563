"""A stack of layer segments whose files can be looked up and read, without a SIF and without unpacking them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sifman.sif.borrowing import DamagedSegmentError
from sifman.sif.compression import INFLATE_ERROR, inflate
from sifman.sif.listing import BLOCK_SIZE, ZERO_BLOCK
from sifman.sif.segments import Segment
from sifman.sif.squashfs_format import DATA_UNCOMPRESSED, HOLE
from sifman.sif.tree import Tree, TreeNode


class SegmentStack:
    """Segments in the order in which they apply, lowest first."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self.segments = list(segments)
        self._tree = Tree()
        self._applied = 0

    @property
    def tree(self) -> Tree:
        """The files that the segments show together. Merging waits until here, because many builds never look."""
        self.merge()
        return self._tree

    def merge(self) -> None:
        """Apply the segments that the tree does not have yet."""
        while self._applied < len(self.segments):
            self._tree.apply(self.segments[self._applied].listing.entries, self._applied)
            self._applied += 1

    def nodes(self) -> dict[bytes, TreeNode]:
        """Return all that is below the root, keyed by path. A folder comes before what it holds."""
        nodes = {}
        pending = [(b"", self.tree.root)]
        while pending:
            prefix, folder = pending.pop()
            for name, node in (folder.children or {}).items():
                nodes[prefix + name] = node
                if node.children:
                    pending.append((prefix + name + b"/", node))
        return nodes

    @contextmanager
    def reading(self) -> Iterator[StackReader]:
        """Yield a reader of the files' contents, for one thread."""
        with ExitStack() as open_files:
            yield StackReader(self, open_files)


class StackReader:
    """Reads the files of a stack. It is fastest in the order of their entries, because neighbours share a fragment."""

    def __init__(self, stack: SegmentStack, open_files: ExitStack) -> None:
        self._stack = stack
        self._open_files = open_files
        self._descriptors: dict[Path, int] = {}
        self._last_fragment: tuple[tuple[int, int], bytes] | None = None

    def blocks_of(self, file: TreeNode) -> Iterator[bytes]:
        """Yield a file's content in blocks. A hole is ZERO_BLOCK itself."""
        segment, entry = self._stack.segments[file.segment_number], file.entry
        if entry.size >= BLOCK_SIZE:
            for number in entry.blocks:
                yield self._block(segment, number)
        elif entry.size:
            place = (file.segment_number, entry.place)
            if not self._last_fragment or self._last_fragment[0] != place:
                self._last_fragment = (place, self._block(segment, segment.listing.fragments[entry.place]))
            yield self._last_fragment[1][entry.offset : entry.offset + entry.size]

    def _block(self, segment: Segment, number: int) -> bytes:
        size_word = segment.listing.size_words[number]
        if size_word == HOLE:
            return ZERO_BLOCK
        size, start = size_word & ~DATA_UNCOMPRESSED, segment.offset + segment.listing.block_starts[number]
        try:
            stored = os.pread(self._descriptor_of(segment.file), size, start)
            if len(stored) == size:
                return stored if size_word & DATA_UNCOMPRESSED else inflate(stored)
        except (FileNotFoundError, INFLATE_ERROR) as error:
            raise DamagedSegmentError(segment.file) from error
        raise DamagedSegmentError(segment.file)

    def _descriptor_of(self, file: Path) -> int:
        if file not in self._descriptors:
            self._descriptors[file] = os.open(file, os.O_RDONLY)
            self._open_files.callback(os.close, self._descriptors[file])
        return self._descriptors[file]
