"""The layout of a squashfs 4.0 file system.

    superblock | data and fragment blocks | inode table | directory table | fragment table | id table

All numbers are little-endian. A table is a series of metadata blocks: a u16 size (top bit: stored as it
is), then up to 8 KiB, deflated. A place in a table is the offset of its block and an offset inside it.
The fragment and id tables end in an index of their blocks, and the superblock points at that index.

    inode      u16 type, mode, uid index, gid index; u32 mtime, number; then the fields of its type
    directory  groups of (u32 count - 1, inode block, inode number), each with up to 256 of
               (u16 inode offset, s16 difference from that number, u16 type, u16 length - 1, name)

The format is described in the kernel's Documentation/filesystems/squashfs.rst.
"""

import struct
from typing import NamedTuple

MAGIC = b"hsqs"
SUPERBLOCK = struct.Struct("<4sIIIIHHHHHHQQQQQQQQ")
METADATA_SIZE = 8192
METADATA_UNCOMPRESSED = 0x8000
DATA_UNCOMPRESSED = 1 << 24
"""Set in a block's size word if it is stored as it is. A word of 0 is a block of zeros, not stored at all."""
LARGEST_BLOCK = 1 << 20
GZIP, ZSTD = 1, 6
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
FRAGMENT = struct.Struct("<QII")  # start, stored size, unused
GROUP = struct.Struct("<III")
MEMBER = struct.Struct("<HhHH")


class Superblock(NamedTuple):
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
