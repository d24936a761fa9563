"""Reading the files of a squashfs, only as far as each look needs. `squashfs_format` describes the layout."""

from __future__ import annotations

import errno
import functools
import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import zstandard

from sifman.base.contents import START_BYTES, ImageContents, PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.sif import squashfs_format as layout
from sifman.sif.compression import INFLATE_ERROR, inflate_start
from sifman.sif.squashfs_format import Superblock, TablePosition

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LONGEST_TARGET = 4096
_CACHED_PIECES = 4
_LARGEST_TABLE_READ = 256 << 20
"""The most bytes that one directory, or the list of one file's blocks, may take."""

_Inflate = Callable[[bytes, int], bytes]
"""Takes a compressed block, and the most bytes to return of it."""


def squashfs_contents(path: Path, offset: int, superblock: Superblock) -> ImageContents[_Inode] | None:
    """Return the files of the squashfs at `offset`, or None if sifman does not know its version or compression."""
    inflate = _inflater(superblock.compression)
    if not inflate or superblock.major != layout.MAJOR_VERSION:
        logger.debug(
            "cannot look into %s, whose squashfs has version %d and compression %d",
            path,
            superblock.major,
            superblock.compression,
        )
        return None
    return _SquashfsContents(path, offset, superblock, inflate)


def _inflater(compression: int) -> _Inflate | None:
    if compression == layout.GZIP:
        return inflate_start
    if compression == layout.ZSTD:
        return lambda data, most: zstandard.ZstdDecompressor().stream_reader(data).read(most)
    return None


class _DamagedSquashfsError(Exception):
    """The file system holds something that no sound one does."""


_SIGNS_OF_DAMAGE = (_DamagedSquashfsError, struct.error, INFLATE_ERROR, zstandard.ZstdError)
"""All that decoding wrong bytes may raise. A failed read, or a bug, must not be reported as damage."""


class _FileData(NamedTuple):
    """Where a regular file's bytes are."""

    size: int
    first_block: int
    fragment: int
    fragment_offset: int
    """Where the file's last bytes begin in their fragment."""
    size_words: TablePosition
    """Where the inode table has the sizes of the file's blocks."""


class _Directory(NamedTuple):
    """Where the directory table has the names in a folder."""

    position: TablePosition
    size: int


class _Inode(NamedTuple):
    """As much of an inode as the reader needs. A folder, a symbolic link and a regular file each have one field set."""

    directory: _Directory | None = None
    target: str | None = None
    data: _FileData | None = None


class _SquashfsContents(ImageContents[_Inode]):
    """The files of a squashfs.

    All blocks here, those of a TablePosition too, are counted from the start of the file system.
    """

    def __init__(self, path: Path, offset: int, superblock: Superblock, inflate: _Inflate) -> None:
        self._path = path
        self._offset = offset
        self._superblock = superblock
        self._inflate = inflate
        self._metadata_blocks: dict[int, tuple[bytes, int]] = {}
        self._directories: dict[_Directory, dict[bytes, TablePosition]] = {}
        self._descriptor: int | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with wrap_os_error(f"read the image {self._path}"), self._opened():
                yield
        except _SIGNS_OF_DAMAGE as error:
            raise SifmanError(
                f"cannot read the file system in {self._path}: it is damaged",
                code="damaged-image",
            ) from error

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Yield the image's descriptor. Nested uses share one, because an open is slow on a network file system."""
        if self._descriptor is not None:
            yield self._descriptor
            return
        with open(self._path, "rb", buffering=0) as file:
            self._descriptor = file.fileno()
            try:
                yield self._descriptor
            finally:
                self._descriptor = None

    def _root(self) -> _Inode:
        block, offset = divmod(self._superblock.root_inode, 1 << layout.INODE_OFFSET_BITS)
        return self._read_inode(TablePosition(self._superblock.inode_table + block, offset))

    def _child(self, folder: _Inode, name: str) -> _Inode | None:
        try:
            encoded_name = os.fsencode(name)
        except UnicodeEncodeError:  # no file can have this name
            return None
        position = self._members(folder).get(encoded_name)
        return self._read_inode(position) if position else None

    def _link(self, inode: _Inode) -> str | None:
        return inode.target

    def _describe(self, inode: _Inode) -> PathKind:
        if inode.directory is None:
            return PathKind.FILE
        return PathKind.FOLDER if inode.directory.size > 0 else PathKind.EMPTY_FOLDER

    def _names(self, folder: _Inode) -> list[str]:
        return [os.fsdecode(name) for name in self._members(folder)]

    def _start(self, file: _Inode) -> bytes:
        data = file.data
        if not data or not data.size:
            return b""
        return self._piece_reader(data, most_blocks=1)(0)[: min(data.size, START_BYTES)]

    def _open(self, file: _Inode) -> IO[bytes] | None:
        if not file.data:
            return None
        size, block_size = file.data.size, self._superblock.block_size
        read_piece = self._piece_reader(file.data, most_blocks=_LARGEST_TABLE_READ // layout.SIZE_WORD.size)

        def read_whole_piece(number: int) -> bytes:
            with self.reading():
                wanted = min(block_size, size - number * block_size)
                piece = read_piece(number)[:wanted]
                if len(piece) < wanted:
                    raise _DamagedSquashfsError(f"piece {number} of a file is too short")
                return piece

        return io.BufferedReader(_PiecewiseFile(size, block_size, read_whole_piece))

    def _list(self, folder: _Inode) -> tuple[list[str], dict[str, _Inode]]:
        names, subfolders = [], {}
        for encoded_name, inode_type, block, offset in self._read_directory(folder.directory):
            names.append(name := os.fsdecode(encoded_name))
            if inode_type == layout.FOLDER:  # a directory knows only the basic types
                subfolders[name] = self._read_inode(TablePosition(block, offset))
        return names, subfolders

    # Inodes and directories.

    def _read_inode(self, position: TablePosition) -> _Inode:
        inode_type, *_ = self._read_fields(position, layout.INODE_HEADER)
        fields = _after(position, layout.INODE_HEADER)
        if inode_type in (layout.FOLDER, layout.EXTENDED_FOLDER):
            return _Inode(directory=self._read_folder_fields(fields, inode_type))
        if inode_type in (layout.FILE, layout.EXTENDED_FILE):
            return _Inode(data=self._read_file_fields(fields, inode_type))
        if inode_type in (layout.SYMLINK, layout.EXTENDED_SYMLINK):
            _, length = self._read_fields(fields, layout.SYMLINK_FIELDS)
            target = self._read_table(_after(fields, layout.SYMLINK_FIELDS), min(length, _LONGEST_TARGET))
            return _Inode(target=os.fsdecode(target))
        return _Inode()

    def _read_folder_fields(self, position: TablePosition, inode_type: int) -> _Directory:
        if inode_type == layout.FOLDER:
            block, _, size, offset, _ = self._read_fields(position, layout.FOLDER_FIELDS)
        else:
            _, size, block, _, _, offset, _ = self._read_fields(position, layout.EXTENDED_FOLDER_FIELDS)
        return _Directory(
            position=TablePosition(self._superblock.directory_table + block, offset),
            size=size - layout.FOLDER_SIZE_EXCESS,
        )

    def _read_file_fields(self, position: TablePosition, inode_type: int) -> _FileData:
        if inode_type == layout.FILE:
            fields = layout.FILE_FIELDS
            first_block, fragment, fragment_offset, size = self._read_fields(position, fields)
        else:
            fields = layout.EXTENDED_FILE_FIELDS
            first_block, size, _, _, fragment, fragment_offset, _ = self._read_fields(position, fields)
        return _FileData(
            size=size,
            first_block=first_block,
            fragment=fragment,
            fragment_offset=fragment_offset,
            size_words=_after(position, fields),
        )

    def _members(self, folder: _Inode) -> dict[bytes, TablePosition]:
        """Return the position of the inode of all that a folder holds, keyed by name."""
        directory = folder.directory
        if directory is None:
            return {}
        if directory not in self._directories:
            members = self._read_directory(directory)
            self._directories[directory] = {name: TablePosition(block, offset) for name, _, block, offset in members}
        return self._directories[directory]

    def _read_directory(self, directory: _Directory | None) -> Iterator[tuple[bytes, int, int, int]]:
        """Yield each member's name, the type of its inode, and the block and the offset of that inode."""
        data = self._read_table(directory.position, min(directory.size, _LARGEST_TABLE_READ)) if directory else b""
        cursor = 0
        while cursor < len(data):
            count_less_one, relative_block, _ = layout.GROUP.unpack_from(data, cursor)
            inode_block = self._superblock.inode_table + relative_block
            cursor += layout.GROUP.size
            for _ in range(count_less_one + 1):
                inode_offset, _, inode_type, length_less_one = layout.MEMBER.unpack_from(data, cursor)
                name_start = cursor + layout.MEMBER.size
                cursor = name_start + length_less_one + 1
                yield data[name_start:cursor], inode_type, inode_block, inode_offset

    # Blocks.

    def _piece_reader(self, data: _FileData, *, most_blocks: int) -> Callable[[int], bytes]:
        """Return a function that reads a file's piece of some number: one of its blocks, or at last its fragment."""
        block_size = self._superblock.block_size
        if not 0 < block_size <= layout.LARGEST_BLOCK:
            raise _DamagedSquashfsError(f"the block size is {block_size}")
        whole_blocks, rest = divmod(data.size, block_size)
        count = min(whole_blocks + 1 if rest and data.fragment == layout.NONE else whole_blocks, most_blocks)
        table = self._read_table(data.size_words, count * layout.SIZE_WORD.size) if count else b""
        size_words = [word for (word,) in layout.SIZE_WORD.iter_unpack(table)]
        starts = list(accumulate((word & ~layout.DATA_UNCOMPRESSED for word in size_words), initial=data.first_block))

        def read_piece(number: int) -> bytes:
            if number < count:
                return self._read_data_block(starts[number], size_words[number])
            return self._read_fragment(data.fragment)[data.fragment_offset :]

        return read_piece

    def _read_fragment(self, number: int) -> bytes:
        block_number, offset = divmod(number * layout.FRAGMENT.size, layout.METADATA_SIZE)
        index_entry = self._superblock.fragment_table + block_number * layout.INDEX_ENTRY.size
        (block,) = layout.INDEX_ENTRY.unpack(self._read_bytes(index_entry, layout.INDEX_ENTRY.size))
        start, size_word, _ = self._read_fields(TablePosition(block, offset), layout.FRAGMENT)
        return self._read_data_block(start, size_word)

    def _read_data_block(self, start: int, size_word: int) -> bytes:
        block_size = self._superblock.block_size
        stored_size = min(size_word & ~layout.DATA_UNCOMPRESSED, block_size)
        if not stored_size:  # a hole
            return bytes(block_size)
        stored = self._read_bytes(start, stored_size)
        return stored if size_word & layout.DATA_UNCOMPRESSED else self._inflate(stored, block_size)

    def _read_fields(self, position: TablePosition, fields: struct.Struct) -> tuple[int, ...]:
        return fields.unpack(self._read_table(position, fields.size))

    def _read_table(self, position: TablePosition, size: int) -> bytes:
        """Return bytes of a table, which may lie in several of its blocks."""
        block, offset = position
        data = bytearray()
        while len(data) < offset + size:
            if block not in self._metadata_blocks:
                self._metadata_blocks[block] = self._read_metadata_block(block)
            plain, block = self._metadata_blocks[block]
            data += plain
        return bytes(data[offset : offset + size])

    def _read_metadata_block(self, start: int) -> tuple[bytes, int]:
        """Return what a metadata block holds, and where the next one starts."""
        data = self._read_bytes(start, layout.METADATA_HEADER.size + layout.METADATA_SIZE)
        (header,) = layout.METADATA_HEADER.unpack_from(data)
        stored = data[layout.METADATA_HEADER.size :][: header & ~layout.METADATA_UNCOMPRESSED]
        plain = stored if header & layout.METADATA_UNCOMPRESSED else self._inflate(stored, layout.METADATA_SIZE)
        if not plain:
            raise _DamagedSquashfsError(f"the metadata block at {start} is empty")
        return plain, start + layout.METADATA_HEADER.size + len(stored)

    def _read_bytes(self, start: int, size: int) -> bytes:
        # The system would refuse a wild offset with an error that looks like a failed read.
        if start >= self._superblock.bytes_used:
            raise _DamagedSquashfsError(f"the offset {start} is past the end of the file system")
        with self._opened() as descriptor:
            return os.pread(descriptor, size, self._offset + start)


class _PiecewiseFile(io.RawIOBase):
    """A seekable file that consists of pieces of one size, each of which is fetched when it is read."""

    def __init__(self, size: int, piece_size: int, read_piece: Callable[[int], bytes]) -> None:
        self._size = size
        self._piece_size = piece_size
        self._read_piece = functools.lru_cache(maxsize=_CACHED_PIECES)(read_piece)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self._position >= self._size:
            return 0
        view = memoryview(buffer)
        number, offset = divmod(self._position, self._piece_size)
        data = self._read_piece(number)[offset : offset + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


def _after(position: TablePosition, fields: struct.Struct) -> TablePosition:
    """Return the position that follows some fields. Its offset may reach into the next block."""
    return TablePosition(position.block, position.offset + fields.size)
