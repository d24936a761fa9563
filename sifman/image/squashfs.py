"""The superblock and tables of a squashfs 4.0 file system, around data blocks that are written already.

    superblock | data and fragment blocks | inode table | directory table | fragment table | id table

All numbers are little-endian. A table is a series of metadata blocks: a u16 size (top bit: stored as it
is), then up to 8 KiB, deflated. A place in a table is the offset of its block and an offset inside it.
The fragment and id tables end in an index of their blocks, and the superblock points at that index.

    inode      u16 type, mode, uid index, gid index; u32 mtime, number; then the fields of its type
    directory  groups of (u32 count - 1, inode block, inode number), each with up to 256 of
               (u16 inode offset, s16 difference from that number, u16 type, u16 length - 1, name)

The format is described in the kernel's Documentation/filesystems/squashfs.rst.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from sifman.image.compression import deflate
from sifman.image.listing import BLOCK_SIZE, Kind, Listing
from sifman.image.tree import Node

MAGIC = b"hsqs"
SUPERBLOCK = struct.Struct("<4sIIIIHHHHHHQQQQQQQQ")
METADATA_SIZE = 8192
METADATA_UNCOMPRESSED = 0x8000
GZIP = 1
NONE = 0xFFFFFFFF

INODE = struct.Struct("<HHHHII")
FOLDER, FILE, SYMLINK, FIFO = 1, 2, 3, 6
EXTENDED = 7
"""Added to a basic type."""
BASIC_FOLDER = struct.Struct("<IIHHI")  # listing block, links, listing size + 3, listing offset, parent
EXTENDED_FOLDER = struct.Struct("<IIIIHHI")  # links, size + 3, block, parent, index count, offset, xattr
FOLDER_INDEX = struct.Struct("<III")  # offset in the listing, listing block, name length - 1
BASIC_FILE = struct.Struct("<IIII")  # start, fragment, offset in it, size
EXTENDED_FILE = struct.Struct("<QQQIIII")  # start, size, bytes in holes, links, fragment, offset, xattr
GROUP = struct.Struct("<III")
MEMBER = struct.Struct("<HhHH")

_TYPES = {Kind.FOLDER: FOLDER, Kind.FILE: FILE, Kind.SYMLINK: SYMLINK, Kind.FIFO: FIFO}
_NO_XATTRS = 0x0200
_NO_TABLE = 0xFFFFFFFFFFFFFFFF


class _Place(NamedTuple):
    block: int
    offset: int


class _Table:
    def __init__(self) -> None:
        self._packed = bytearray()
        self._open = bytearray()
        self.blocks: list[int] = []

    @property
    def place(self) -> _Place:
        return _Place(len(self._packed), len(self._open))

    def add(self, data: bytes) -> _Place:
        place = self.place
        self._open += data
        while len(self._open) >= METADATA_SIZE:
            self._close_block()
        return place

    def finish(self) -> bytearray:
        if self._open:
            self._close_block()
        return self._packed

    def _close_block(self) -> None:
        plain = bytes(self._open[:METADATA_SIZE])
        del self._open[:METADATA_SIZE]
        packed = deflate(plain)
        self.blocks.append(len(self._packed))
        if len(packed) < len(plain):
            self._packed += struct.pack("<H", len(packed)) + packed
        else:
            self._packed += struct.pack("<H", len(plain) | METADATA_UNCOMPRESSED) + plain


def build_tables(root: Node, listings: Sequence[Listing], created: int) -> tuple[bytes, bytes]:
    """The superblock and the tables for a tree whose runs lie, in order, straight after the superblock."""
    starts = list(accumulate((listing.size for listing in listings), initial=SUPERBLOCK.size))
    writer = _InodeWriter(root, listings, starts)
    root_place = writer.write()

    fragments = _Table()
    for listing, start in zip(listings, starts):
        for block in listing.fragments:
            fragments.add(struct.pack("<QII", start + listing.starts[block], listing.words[block], 0))
    ids = _Table()
    ids.add(struct.pack("<I", 0))

    inode_start = starts[-1]
    tables = writer.inodes.finish()
    directory_start = inode_start + len(tables)
    tables += writer.directories.finish()
    indexes = []
    for table in (fragments, ids):
        start = inode_start + len(tables)
        tables += table.finish()
        indexes.append(inode_start + len(tables))
        tables += b"".join(struct.pack("<Q", start + block) for block in table.blocks)
    fragment_index, id_index = indexes

    used = inode_start + len(tables)
    counts = (len(writer.numbers), created, BLOCK_SIZE, sum(len(listing.fragments) for listing in listings))
    kind = (GZIP, BLOCK_SIZE.bit_length() - 1, _NO_XATTRS, 1, 4, 0)
    places = (id_index, _NO_TABLE, inode_start, directory_start, fragment_index, _NO_TABLE)
    superblock = SUPERBLOCK.pack(
        MAGIC, *counts, *kind, root_place.block << 16 | root_place.offset, used, *places
    )
    return superblock, bytes(tables) + bytes(-used % 4096)  # a loop device drops a last partial sector


def readable_mode(kind: Kind, mode: int) -> int:
    """All belongs to root, so whoever runs the image needs the rights of "others". No set-id bit stays."""
    if kind is Kind.FOLDER:
        return mode & 0o1777 | 0o755
    if kind is Kind.SYMLINK:
        return 0o777
    return mode & 0o777 | (0o555 if mode & 0o111 else 0o444)


class _InodeWriter:
    def __init__(self, root: Node, listings: Sequence[Listing], starts: Sequence[int]) -> None:
        self.inodes = _Table()
        self.directories = _Table()
        self.numbers = {root: 1}
        self._root = root
        self._listings = listings
        self._starts = starts
        self._first_fragments = list(accumulate((len(item.fragments) for item in listings), initial=0))
        self._extra_names: Counter[Node] = Counter()
        self._folder_fields: dict[Node, tuple[int, bytes]] = {}
        self._linked: dict[Node, _Place] = {}

    def write(self) -> _Place:
        """Write the deepest folders first, because a folder's inode points at its finished listing."""
        folders: list[tuple[Node, Node | None]] = [(self._root, None)]
        for folder, _ in folders:
            for _, node in _members(folder):
                if node in self.numbers:
                    self._extra_names[node] += 1
                    continue
                self.numbers[node] = len(self.numbers) + 1
                if node.children is not None:
                    folders.append((node, folder))
        for folder, parent in reversed(folders):
            self._write_listing(folder, self.numbers[parent] if parent else len(self.numbers) + 1)
        return self._write_inode(self._root)

    def _write_listing(self, folder: Node, parent: int) -> None:
        groups: list[list[tuple[bytes, Node, _Place]]] = []
        links = 2
        for name, node in _members(folder):
            place = self._write_inode(node)
            links += node.children is not None
            if not groups or not self._fits(groups[-1], node, place):
                groups.append([])
            groups[-1].append((name, node, place))

        start = self.directories.place
        indexed_block, size = start.block, 0
        index: list[bytes] = []
        for group in groups:
            first_name, first, first_place = group[0]
            base = self.numbers[first]
            data = GROUP.pack(len(group) - 1, first_place.block, base) + b"".join(
                MEMBER.pack(place.offset, self.numbers[node] - base, _TYPES[node.entry.kind], len(name) - 1)
                + name
                for name, node, place in group
            )
            block = self.directories.add(data).block
            # The index lets a look-up skip to the right block of a large folder.
            if block != indexed_block and len(index) < 0xFFFF:
                index.append(FOLDER_INDEX.pack(size, block, len(first_name) - 1) + first_name)
                indexed_block = block
            size += len(data)

        if index or size + 3 > 0xFFFF:
            fields = EXTENDED_FOLDER.pack(
                links, size + 3, start.block, parent, len(index), start.offset, NONE
            )
            self._folder_fields[folder] = FOLDER + EXTENDED, fields + b"".join(index)
        else:
            self._folder_fields[folder] = (
                FOLDER,
                BASIC_FOLDER.pack(start.block, links, size + 3, start.offset, parent),
            )

    def _fits(self, group: Sequence[tuple[bytes, Node, _Place]], node: Node, place: _Place) -> bool:
        _, first, first_place = group[0]
        near = abs(self.numbers[node] - self.numbers[first]) <= 0x7FFF
        return len(group) < 256 and place.block == first_place.block and near

    def _write_inode(self, node: Node) -> _Place:
        if node in self._linked:
            return self._linked[node]
        entry = node.entry
        links = 1 + self._extra_names[node]
        if entry.kind is Kind.FOLDER:
            kind, fields = self._folder_fields.pop(node)
        elif entry.kind is Kind.FILE:
            kind, fields = self._file_fields(node, links)
        elif entry.kind is Kind.SYMLINK:
            kind, fields = SYMLINK, struct.pack("<II", links, len(entry.target)) + entry.target
        else:
            kind, fields = FIFO, struct.pack("<I", links)
        mode = readable_mode(entry.kind, entry.mode)
        place = self.inodes.add(INODE.pack(kind, mode, 0, 0, entry.mtime, self.numbers[node]) + fields)
        if links > 1:
            self._linked[node] = place
        return place

    def _file_fields(self, node: Node, links: int) -> tuple[int, bytes]:
        listing = self._listings[node.run]
        entry = listing.entries[node.number]
        start, fragment, holes, sizes = 0, NONE, 0, b""
        if blocks := entry.blocks:
            words = listing.words[blocks.start : blocks.stop]
            start = self._starts[node.run] + listing.starts[blocks.start]
            holes = words.count(0) * BLOCK_SIZE
            sizes = struct.pack(f"<{len(words)}I", *words)
        elif entry.size:
            fragment = self._first_fragments[node.run] + entry.place
        if links == 1 and not holes and max(start, entry.size) <= 0xFFFFFFFF:
            return FILE, BASIC_FILE.pack(start, fragment, entry.offset, entry.size) + sizes
        fields = EXTENDED_FILE.pack(start, entry.size, holes, links, fragment, entry.offset, NONE)
        return FILE + EXTENDED, fields + sizes


def _members(folder: Node) -> list[tuple[bytes, Node]]:
    # Device nodes stay in the tree until here, so that they hide lower files as any entry does.
    return sorted(item for item in (folder.children or {}).items() if item[1].entry.kind is not Kind.DEVICE)
