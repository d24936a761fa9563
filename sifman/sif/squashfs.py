"""Writing the superblock and the tables of a squashfs file system, around data blocks that are there already.

`squashfs_format` describes the layout.
"""

from __future__ import annotations

import stat
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from sifman.sif import squashfs_format as layout
from sifman.sif.compression import deflate
from sifman.sif.listing import BLOCK_SIZE, EntryType, Listing
from sifman.sif.squashfs_format import TablePosition
from sifman.sif.tree import TreeNode

_INODE_TYPES = {
    EntryType.FOLDER: layout.FOLDER,
    EntryType.FILE: layout.FILE,
    EntryType.SYMLINK: layout.SYMLINK,
    EntryType.FIFO: layout.FIFO,
}
_NO_XATTRS = 0x0200
_NO_TABLE = 0xFFFFFFFFFFFFFFFF
_ROOT_ID = struct.pack("<I", 0)
_PADDING_BYTES = 4096

_MAX_S16 = 0x7FFF
_MAX_U16 = 0xFFFF
_MAX_U32 = 0xFFFFFFFF

_ALL_RIGHTS = 0o777
_ALL_MAY_READ = 0o444
_ALL_MAY_EXECUTE = 0o111
_LEAST_FOLDER_RIGHTS = 0o755

_Group = list[tuple[bytes, TreeNode, TablePosition]]
"""Members of a directory that share one header. Each has its name, its node and the position of its inode."""


def build_tables(root: TreeNode, listings: Sequence[Listing], created: int) -> tuple[bytes, bytes]:
    """Return the superblock and the tables for a tree whose segments lie, in order, straight after the superblock."""
    segment_starts = list(accumulate((listing.size for listing in listings), initial=layout.SUPERBLOCK.size))
    writer = _InodeWriter(root, listings, segment_starts)
    root_position = writer.write()

    inode_table = segment_starts[-1]
    tables = writer.inodes.finish()
    directory_table = inode_table + len(tables)
    tables += writer.directories.finish()
    fragment_index = _append_with_index(tables, inode_table, _fragment_table(listings, segment_starts))
    ids = _MetadataTable()
    ids.add(_ROOT_ID)
    id_index = _append_with_index(tables, inode_table, ids)

    bytes_used = inode_table + len(tables)
    superblock = layout.Superblock(
        magic=layout.MAGIC,
        inodes=len(writer.inode_numbers),
        created=created,
        block_size=BLOCK_SIZE,
        fragments=sum(len(listing.fragments) for listing in listings),
        compression=layout.GZIP,
        block_log=BLOCK_SIZE.bit_length() - 1,
        flags=_NO_XATTRS,
        ids=1,
        major=layout.MAJOR_VERSION,
        minor=0,
        root_inode=root_position.block << layout.INODE_OFFSET_BITS | root_position.offset,
        bytes_used=bytes_used,
        id_table=id_index,
        xattr_table=_NO_TABLE,
        inode_table=inode_table,
        directory_table=directory_table,
        fragment_table=fragment_index,
        export_table=_NO_TABLE,
    )
    tables += bytes(-bytes_used % _PADDING_BYTES)  # a loop device drops a last partial sector
    return layout.SUPERBLOCK.pack(*superblock), bytes(tables)


def _fragment_table(listings: Sequence[Listing], segment_starts: Sequence[int]) -> _MetadataTable:
    table = _MetadataTable()
    for listing, segment_start in zip(listings, segment_starts):
        for block in listing.fragments:
            table.add(layout.FRAGMENT.pack(segment_start + listing.block_starts[block], listing.size_words[block], 0))
    return table


def _append_with_index(tables: bytearray, tables_start: int, table: _MetadataTable) -> int:
    """Append a table and then the index of its blocks, and return where that index starts in the file system."""
    table_start = tables_start + len(tables)
    tables += table.finish()
    index_start = tables_start + len(tables)
    tables += b"".join(layout.INDEX_ENTRY.pack(table_start + start) for start in table.block_starts)
    return index_start


def readable_mode(kind: EntryType, mode: int) -> int:
    """Return the mode with which a file is stored.

    Every file belongs to root, so whoever runs the image needs the rights of "others". No set-id bit stays.
    """
    if kind is EntryType.FOLDER:
        return mode & (stat.S_ISVTX | _ALL_RIGHTS) | _LEAST_FOLDER_RIGHTS
    if kind is EntryType.SYMLINK:
        return _ALL_RIGHTS
    if mode & _ALL_MAY_EXECUTE:
        mode |= _ALL_MAY_EXECUTE
    return mode & _ALL_RIGHTS | _ALL_MAY_READ


class _MetadataTable:
    """A table that is being written, which is cut into metadata blocks as it grows."""

    def __init__(self) -> None:
        self.block_starts: list[int] = []
        self._stored = bytearray()
        self._open_block = bytearray()

    @property
    def position(self) -> TablePosition:
        """Where the next bytes will lie."""
        return TablePosition(len(self._stored), len(self._open_block))

    def add(self, data: bytes) -> TablePosition:
        """Append bytes, and return where they start."""
        position = self.position
        self._open_block += data
        while len(self._open_block) >= layout.METADATA_SIZE:
            self._close_block()
        return position

    def finish(self) -> bytearray:
        """Return the whole table as it is stored."""
        if self._open_block:
            self._close_block()
        return self._stored

    def _close_block(self) -> None:
        plain = bytes(self._open_block[: layout.METADATA_SIZE])
        del self._open_block[: layout.METADATA_SIZE]
        deflated = deflate(plain)
        self.block_starts.append(len(self._stored))
        if len(deflated) < len(plain):
            self._stored += layout.METADATA_HEADER.pack(len(deflated)) + deflated
        else:
            self._stored += layout.METADATA_HEADER.pack(len(plain) | layout.METADATA_UNCOMPRESSED) + plain


class _InodeWriter:
    """Writes the inode table and the directory table of one tree."""

    def __init__(self, root: TreeNode, listings: Sequence[Listing], segment_starts: Sequence[int]) -> None:
        self.inodes = _MetadataTable()
        self.directories = _MetadataTable()
        self.inode_numbers = {root: 1}
        self._root = root
        self._listings = listings
        self._segment_starts = segment_starts
        self._first_fragments = list(accumulate((len(listing.fragments) for listing in listings), initial=0))
        self._extra_names: Counter[TreeNode] = Counter()
        self._folder_fields: dict[TreeNode, tuple[int, bytes]] = {}
        self._hard_linked: dict[TreeNode, TablePosition] = {}

    def write(self) -> TablePosition:
        """Write both tables, and return the position of the root's inode."""
        folders = self._number_inodes()
        # The deepest folders go first, because a folder's inode points at its finished directory.
        for folder, parent in reversed(folders):
            parent_number = self.inode_numbers[parent] if parent else len(self.inode_numbers) + 1
            self._write_directory(folder, parent_number)
        return self._write_inode(self._root)

    def _number_inodes(self) -> list[tuple[TreeNode, TreeNode | None]]:
        """Number each node and count its names. Return each folder with its parent, the shallowest first."""
        folders: list[tuple[TreeNode, TreeNode | None]] = [(self._root, None)]
        for folder, _ in folders:  # the list grows meanwhile
            for _, node in _sorted_members(folder):
                if node in self.inode_numbers:
                    self._extra_names[node] += 1
                    continue
                self.inode_numbers[node] = len(self.inode_numbers) + 1
                if node.children is not None:
                    folders.append((node, folder))
        return folders

    def _write_directory(self, folder: TreeNode, parent_number: int) -> None:
        """Write the inodes of a folder's members and its directory, and keep the fields for the folder's own inode."""
        groups: list[_Group] = []
        links = 2  # its name and its own ".", and then the ".." of each folder in it
        for name, node in _sorted_members(folder):
            position = self._write_inode(node)
            if node.children is not None:
                links += 1
            if not groups or not self._fits_group(groups[-1], node, position):
                groups.append([])
            groups[-1].append((name, node, position))

        start = self.directories.position
        size, index = self._write_groups(groups, start.block)
        size += layout.FOLDER_SIZE_EXCESS
        if index or size > _MAX_U16:
            fields = layout.EXTENDED_FOLDER_FIELDS.pack(
                links, size, start.block, parent_number, len(index), start.offset, layout.NONE
            )
            self._folder_fields[folder] = layout.EXTENDED_FOLDER, fields + b"".join(index)
        else:
            fields = layout.FOLDER_FIELDS.pack(start.block, links, size, start.offset, parent_number)
            self._folder_fields[folder] = layout.FOLDER, fields

    def _fits_group(self, group: _Group, node: TreeNode, position: TablePosition) -> bool:
        """Return whether a member can be described relative to the first of the group."""
        _, first_node, first_position = group[0]
        return (
            len(group) < layout.MOST_GROUP_MEMBERS
            and position.block == first_position.block
            and abs(self.inode_numbers[node] - self.inode_numbers[first_node]) <= _MAX_S16
        )

    def _write_groups(self, groups: Sequence[_Group], first_block: int) -> tuple[int, list[bytes]]:
        """Write a directory. Return its size, and the index that lets a look-up skip to the right block of it."""
        size, indexed_block = 0, first_block
        index: list[bytes] = []
        for group in groups:
            first_name, first_node, first_position = group[0]
            first_number = self.inode_numbers[first_node]
            data = bytearray(layout.GROUP.pack(len(group) - 1, first_position.block, first_number))
            for name, node, position in group:
                difference = self.inode_numbers[node] - first_number
                data += layout.MEMBER.pack(position.offset, difference, _INODE_TYPES[node.entry.kind], len(name) - 1)
                data += name
            block = self.directories.add(bytes(data)).block
            if block != indexed_block and len(index) < _MAX_U16:
                index.append(layout.FOLDER_INDEX.pack(size, block, len(first_name) - 1) + first_name)
                indexed_block = block
            size += len(data)
        return size, index

    def _write_inode(self, node: TreeNode) -> TablePosition:
        """Write a node's inode unless another of its names has led here before, and return its position."""
        if node in self._hard_linked:
            return self._hard_linked[node]
        entry = node.entry
        links = 1 + self._extra_names[node]
        if entry.kind is EntryType.FOLDER:
            inode_type, fields = self._folder_fields.pop(node)
        elif entry.kind is EntryType.FILE:
            inode_type, fields = self._file_fields(node, links)
        elif entry.kind is EntryType.SYMLINK:
            inode_type, fields = layout.SYMLINK, layout.SYMLINK_FIELDS.pack(links, len(entry.target)) + entry.target
        else:
            inode_type, fields = layout.FIFO, layout.FIFO_FIELDS.pack(links)
        mode = readable_mode(entry.kind, entry.mode)
        header = layout.INODE_HEADER.pack(inode_type, mode, 0, 0, entry.mtime, self.inode_numbers[node])
        position = self.inodes.add(header + fields)
        if links > 1:
            self._hard_linked[node] = position
        return position

    def _file_fields(self, node: TreeNode, links: int) -> tuple[int, bytes]:
        """Return the type and the fields of a regular file's inode."""
        listing = self._listings[node.segment_number]
        # Not the node's own entry: the file has moved if its segment was rewritten without hidden files.
        entry = listing.entries[node.entry_number]
        start, fragment, hole_bytes, block_sizes = 0, layout.NONE, 0, b""
        if blocks := entry.blocks:
            size_words = listing.size_words[blocks.start : blocks.stop]
            start = self._segment_starts[node.segment_number] + listing.block_starts[blocks.start]
            hole_bytes = size_words.count(layout.HOLE) * BLOCK_SIZE
            block_sizes = struct.pack(f"<{len(size_words)}I", *size_words)
        elif entry.size:
            fragment = self._first_fragments[node.segment_number] + entry.place

        if links == 1 and not hole_bytes and max(start, entry.size) <= _MAX_U32:
            return layout.FILE, layout.FILE_FIELDS.pack(start, fragment, entry.offset, entry.size) + block_sizes
        fields = layout.EXTENDED_FILE_FIELDS.pack(
            start, entry.size, hole_bytes, links, fragment, entry.offset, layout.NONE
        )
        return layout.EXTENDED_FILE, fields + block_sizes


def _sorted_members(folder: TreeNode) -> list[tuple[bytes, TreeNode]]:
    """Return the name and the node of all that a folder holds, apart from devices."""
    # Devices stay in the tree until here, so that they hide lower files as any entry does.
    children = folder.children or {}
    return sorted((name, node) for name, node in children.items() if node.entry.kind is not EntryType.DEVICE)
