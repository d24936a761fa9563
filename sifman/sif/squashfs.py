"""Writing the superblock and tables of a squashfs file system, around data blocks that are there already."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from sifman.sif import squashfs_format
from sifman.sif.compression import deflate
from sifman.sif.listing import BLOCK_SIZE, EntryType, Listing
from sifman.sif.tree import TreeNode

_TYPES = {
    EntryType.FOLDER: squashfs_format.FOLDER,
    EntryType.FILE: squashfs_format.FILE,
    EntryType.SYMLINK: squashfs_format.SYMLINK,
    EntryType.FIFO: squashfs_format.FIFO,
}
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
        while len(self._open) >= squashfs_format.METADATA_SIZE:
            self._close_block()
        return place

    def finish(self) -> bytearray:
        if self._open:
            self._close_block()
        return self._packed

    def _close_block(self) -> None:
        plain = bytes(self._open[: squashfs_format.METADATA_SIZE])
        del self._open[: squashfs_format.METADATA_SIZE]
        packed = deflate(plain)
        self.blocks.append(len(self._packed))
        if len(packed) < len(plain):
            self._packed += struct.pack("<H", len(packed)) + packed
        else:
            self._packed += struct.pack("<H", len(plain) | squashfs_format.METADATA_UNCOMPRESSED) + plain


def build_tables(root: TreeNode, listings: Sequence[Listing], created: int) -> tuple[bytes, bytes]:
    """The superblock and the tables for a tree whose runs lie, in order, straight after the superblock."""
    starts = list(accumulate((listing.size for listing in listings), initial=squashfs_format.SUPERBLOCK.size))
    writer = _InodeWriter(root, listings, starts)
    root_place = writer.write()

    fragments = _Table()
    for listing, start in zip(listings, starts):
        for block in listing.fragments:
            fragments.add(squashfs_format.FRAGMENT.pack(start + listing.starts[block], listing.words[block], 0))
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
    superblock = squashfs_format.Superblock(
        magic=squashfs_format.MAGIC,
        inodes=len(writer.numbers),
        created=created,
        block_size=BLOCK_SIZE,
        fragments=sum(len(listing.fragments) for listing in listings),
        compression=squashfs_format.GZIP,
        block_log=BLOCK_SIZE.bit_length() - 1,
        flags=_NO_XATTRS,
        ids=1,
        major=4,
        minor=0,
        root_inode=root_place.block << 16 | root_place.offset,
        bytes_used=used,
        id_table=id_index,
        xattr_table=_NO_TABLE,
        inode_table=inode_start,
        directory_table=directory_start,
        fragment_table=fragment_index,
        export_table=_NO_TABLE,
    )
    tables += bytes(-used % 4096)  # a loop device drops a last partial sector
    return squashfs_format.SUPERBLOCK.pack(*superblock), bytes(tables)


def readable_mode(kind: EntryType, mode: int) -> int:
    """All belongs to root, so whoever runs the image needs the rights of "others". No set-id bit stays."""
    if kind is EntryType.FOLDER:
        return mode & 0o1777 | 0o755
    if kind is EntryType.SYMLINK:
        return 0o777
    return mode & 0o777 | (0o555 if mode & 0o111 else 0o444)


class _InodeWriter:
    def __init__(self, root: TreeNode, listings: Sequence[Listing], starts: Sequence[int]) -> None:
        self.inodes = _Table()
        self.directories = _Table()
        self.numbers = {root: 1}
        self._root = root
        self._listings = listings
        self._starts = starts
        self._first_fragments = list(accumulate((len(item.fragments) for item in listings), initial=0))
        self._extra_names: Counter[TreeNode] = Counter()
        self._folder_fields: dict[TreeNode, tuple[int, bytes]] = {}
        self._linked: dict[TreeNode, _Place] = {}

    def write(self) -> _Place:
        """Write the deepest folders first, because a folder's inode points at its finished listing."""
        folders: list[tuple[TreeNode, TreeNode | None]] = [(self._root, None)]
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

    def _write_listing(self, folder: TreeNode, parent: int) -> None:
        groups: list[list[tuple[bytes, TreeNode, _Place]]] = []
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
            data = squashfs_format.GROUP.pack(len(group) - 1, first_place.block, base) + b"".join(
                squashfs_format.MEMBER.pack(
                    place.offset, self.numbers[node] - base, _TYPES[node.entry.kind], len(name) - 1
                )
                + name
                for name, node, place in group
            )
            block = self.directories.add(data).block
            # The index lets a look-up skip to the right block of a large folder.
            if block != indexed_block and len(index) < 0xFFFF:
                index.append(squashfs_format.FOLDER_INDEX.pack(size, block, len(first_name) - 1) + first_name)
                indexed_block = block
            size += len(data)

        if index or size + 3 > 0xFFFF:
            fields = squashfs_format.EXTENDED_FOLDER.pack(
                links, size + 3, start.block, parent, len(index), start.offset, squashfs_format.NONE
            )
            self._folder_fields[folder] = squashfs_format.FOLDER + squashfs_format.EXTENDED, fields + b"".join(index)
        else:
            self._folder_fields[folder] = (
                squashfs_format.FOLDER,
                squashfs_format.BASIC_FOLDER.pack(start.block, links, size + 3, start.offset, parent),
            )

    def _fits(self, group: Sequence[tuple[bytes, TreeNode, _Place]], node: TreeNode, place: _Place) -> bool:
        _, first, first_place = group[0]
        near = abs(self.numbers[node] - self.numbers[first]) <= 0x7FFF
        return len(group) < 256 and place.block == first_place.block and near

    def _write_inode(self, node: TreeNode) -> _Place:
        if node in self._linked:
            return self._linked[node]
        entry = node.entry
        links = 1 + self._extra_names[node]
        if entry.kind is EntryType.FOLDER:
            kind, fields = self._folder_fields.pop(node)
        elif entry.kind is EntryType.FILE:
            kind, fields = self._file_fields(node, links)
        elif entry.kind is EntryType.SYMLINK:
            kind, fields = squashfs_format.SYMLINK, struct.pack("<II", links, len(entry.target)) + entry.target
        else:
            kind, fields = squashfs_format.FIFO, struct.pack("<I", links)
        mode = readable_mode(entry.kind, entry.mode)
        place = self.inodes.add(squashfs_format.INODE.pack(kind, mode, 0, 0, entry.mtime, self.numbers[node]) + fields)
        if links > 1:
            self._linked[node] = place
        return place

    def _file_fields(self, node: TreeNode, links: int) -> tuple[int, bytes]:
        listing = self._listings[node.run]
        entry = listing.entries[node.number]
        start, fragment, holes, sizes = 0, squashfs_format.NONE, 0, b""
        if blocks := entry.blocks:
            words = listing.words[blocks.start : blocks.stop]
            start = self._starts[node.run] + listing.starts[blocks.start]
            holes = words.count(0) * BLOCK_SIZE
            sizes = struct.pack(f"<{len(words)}I", *words)
        elif entry.size:
            fragment = self._first_fragments[node.run] + entry.place
        if links == 1 and not holes and max(start, entry.size) <= 0xFFFFFFFF:
            return squashfs_format.FILE, squashfs_format.BASIC_FILE.pack(
                start, fragment, entry.offset, entry.size
            ) + sizes
        fields = squashfs_format.EXTENDED_FILE.pack(
            start, entry.size, holes, links, fragment, entry.offset, squashfs_format.NONE
        )
        return squashfs_format.FILE + squashfs_format.EXTENDED, fields + sizes


def _members(folder: TreeNode) -> list[tuple[bytes, TreeNode]]:
    # Device nodes stay in the tree until here, so that they hide lower files as any entry does.
    return sorted(item for item in (folder.children or {}).items() if item[1].entry.kind is not EntryType.DEVICE)
