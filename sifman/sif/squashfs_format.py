"""The layout of a squashfs 4.0 file system.

    superblock | data and fragment blocks | inode table | directory table | fragment table | id table

All numbers are little-endian. A table is a series of metadata blocks: a u16 size (top bit: stored as it
is), then up to 8 KiB, deflated. A position in a table is the offset of its block and an offset inside it.
The fragment and id tables end in an index of their blocks, and the superblock points at that index.

    inode      u16 type, mode, uid index, gid index; u32 mtime, number; then the fields of its type
    directory  groups of (u32 count - 1, inode block, inode number), each with up to 256 of
               (u16 inode offset, s16 difference from that number, u16 type, u16 length - 1, name)

The format is described in the kernel's Documentation/filesystems/squashfs.rst.
"""

import struct
from typing import NamedTuple

MAGIC = b"hsqs"
MAJOR_VERSION = 4
SUPERBLOCK = struct.Struct("<4sIIIIHHHHHHQQQQQQQQ")
INODE_OFFSET_BITS = 16
"""The superblock has the root inode's position as one number, whose low bits are the offset inside the block."""

# The compressions that sifman can read. It writes only the first.
GZIP = 1
ZSTD = 6

METADATA_SIZE = 8192
METADATA_HEADER = struct.Struct("<H")
METADATA_UNCOMPRESSED = 0x8000
INDEX_ENTRY = struct.Struct("<Q")  # where a block of the fragment table or the id table starts

SIZE_WORD = struct.Struct("<I")
"""The stored size of a data block."""
DATA_UNCOMPRESSED = 1 << 24
"""Set in a block's size word if the block is stored as it is."""
HOLE = 0
"""The size word of a block of zeros, which is not stored at all."""
LARGEST_BLOCK = 1 << 20
NONE = 0xFFFFFFFF
"""Stands in an inode for the number of its fragment, or of its extended attributes, if it has none."""

# The types of inode. The extended form of each has wider fields, and more of them.
FOLDER = 1
FILE = 2
SYMLINK = 3
FIFO = 6
EXTENDED_FOLDER = 8
EXTENDED_FILE = 9
EXTENDED_SYMLINK = 10

INODE_HEADER = struct.Struct("<HHHHII")
FOLDER_FIELDS = struct.Struct("<IIHHI")  # directory block, links, size, offset in the block, parent
EXTENDED_FOLDER_FIELDS = struct.Struct("<IIIIHHI")  # links, size, block, parent, index count, offset, xattr
FOLDER_INDEX = struct.Struct("<III")  # offset in the directory, directory block, name length - 1
FOLDER_SIZE_EXCESS = 3
"""By how much the size in a folder's inode exceeds that of its directory."""
FILE_FIELDS = struct.Struct("<IIII")  # start, fragment, offset in it, size
EXTENDED_FILE_FIELDS = struct.Struct("<QQQIIII")  # start, size, bytes in holes, links, fragment, offset, xattr
SYMLINK_FIELDS = struct.Struct("<II")  # links, target length
FIFO_FIELDS = struct.Struct("<I")  # links

FRAGMENT = struct.Struct("<QII")  # start, size word, unused
GROUP = struct.Struct("<III")
MEMBER = struct.Struct("<HhHH")
MOST_GROUP_MEMBERS = 256


class TablePosition(NamedTuple):
    """A position in a table."""

    block: int
    """Where the metadata block starts."""
    offset: int
    """The offset in that block, once it is inflated."""


class Superblock(NamedTuple):
    """The fields of SUPERBLOCK, in order. A table's field says where that table, or its index, starts."""

    magic: bytes
    inodes: int
    created: int
    block_size: int
    fragments: int
    compression: int
    block_log: int
    flags: int
    ids: int
    major: int
    minor: int
    root_inode: int
    bytes_used: int
    id_table: int
    xattr_table: int
    inode_table: int
    directory_table: int
    fragment_table: int
    export_table: int
