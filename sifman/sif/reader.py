"""Looking into an existing image (a SIF, a bare squashfs or a sandbox) without mounting it."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import zstandard

from sifman.base.contents import START_BYTES, ImageContents, PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import ignoring, logger
from sifman.base.oci import ImageConfig
from sifman.sif import sif_format
from sifman.sif import squashfs_format as layout
from sifman.sif.squashfs_format import Superblock, TablePosition

# An image in the old .simg or ext3 format has a launch line before its file system, so the magic numbers may shift.
_HEAD_BYTES = 2048
_SQUASHFS_MAGIC_WITHIN = 64
_EXT3_MAGIC = b"\x53\xef"
_EXT3_MAGIC_WITHIN = slice(1080, 1120)

_LONGEST_TARGET = 4096
_LARGEST_DIRECTORY = 256 << 20

_Inflate = Callable[[bytes, int], bytes]
"""Takes a compressed block, and the most bytes to return of it."""


@dataclass(frozen=True)
class OpenedImage:
    """What can be read from an image itself, without a store's record of it."""

    contents: ImageContents[Any] | None
    """Its files, or None for a file system or a compression that sifman cannot read."""
    config: ImageConfig | None = None
    architecture: str | None = None
    squashfs_offset: int | None = None
    """Where the file system starts in the file, if it is a squashfs."""
    partition: int = 0
    """The number of a SIF's object that is its file system, counted from 1 as in a SIF that sifman wrote."""


def open_image(path: Path, *, name: str | None = None) -> OpenedImage:
    """Return what is known of an image. Errors call it `name`, if its path would mean nothing to the user."""
    name = name or str(path)
    with wrap_os_error(f"read the image {name}"):
        if path.is_dir():
            return OpenedImage(contents=_SandboxContents(path))
        with open(name, "rb", opener=lambda _, flags: os.open(path, flags)) as file:  # errors use file.name
            config = architecture = None
            partition = 0
            if sif_format.is_sif(file):
                header = sif_format.read_header(file)
                config, architecture = sif_format.read_config(file, header), header.architecture
                offset = header.root.offset if header.root else None
                partition = header.descriptors.index(header.root) + 1 if header.root else 0
            else:
                offset = _bare_squashfs_offset(file)
            superblock = None if offset is None else _read_superblock(file, offset)

    if offset is None or superblock is None:
        logger.debug("cannot look into %s, which has no squashfs file system", name)
        return OpenedImage(contents=None, config=config, architecture=architecture)
    return OpenedImage(
        contents=_squashfs_contents(path, offset, superblock),
        config=config,
        architecture=architecture,
        squashfs_offset=offset,
        partition=partition,
    )


def _bare_squashfs_offset(file: BinaryIO) -> int | None:
    """Return where the squashfs starts in an image that is no SIF, or None if the image is an ext3 file system."""
    head = file.read(_HEAD_BYTES)
    offset = head.find(layout.MAGIC, 0, _SQUASHFS_MAGIC_WITHIN)
    if offset >= 0:
        return offset
    if _EXT3_MAGIC in head[_EXT3_MAGIC_WITHIN]:
        return None
    raise SifmanError(
        f"{file.name} is not a container image: no SIF, squashfs or ext3 file system", code="not-an-image"
    )


def _read_superblock(file: BinaryIO, offset: int) -> Superblock | None:
    """Return the superblock at `offset`, or None if no squashfs starts there."""
    data = os.pread(file.fileno(), layout.SUPERBLOCK.size, offset)
    if not data.startswith(layout.MAGIC) or len(data) < layout.SUPERBLOCK.size:
        return None
    superblock = Superblock._make(layout.SUPERBLOCK.unpack(data))
    if offset + superblock.bytes_used > os.fstat(file.fileno()).st_size:
        raise SifmanError(f"{file.name} is cut short", code="damaged-image")
    return superblock


def _squashfs_contents(path: Path, offset: int, superblock: Superblock) -> _SquashfsContents | None:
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
        return lambda data, most: zlib.decompressobj().decompress(data, most)
    if compression == layout.ZSTD:
        return lambda data, most: zstandard.ZstdDecompressor().stream_reader(data).read(most)
    return None


class _SandboxContents(ImageContents[str]):
    """The files of an unpacked image. The handle of each is its path on this node."""

    def __init__(self, root: Path) -> None:
        self._path = os.path.realpath(root)

    def _root(self) -> str:
        return self._path

    def _child(self, folder: str, name: str) -> str | None:
        path = os.path.join(folder, name)
        return path if os.path.lexists(path) else None

    def _link(self, path: str) -> str | None:
        return os.readlink(path) if os.path.islink(path) else None

    def _describe(self, path: str) -> PathKind:
        if not os.path.isdir(path):
            return PathKind.FILE
        with ignoring(OSError), os.scandir(path) as entries:
            if not any(entries):
                return PathKind.EMPTY_FOLDER
        return PathKind.FOLDER

    def _names(self, folder: str) -> list[str]:
        with ignoring(OSError):
            return os.listdir(folder)
        return []

    def _start(self, file: str) -> bytes:
        if os.path.isfile(file):
            with ignoring(OSError), open(file, "rb") as stream:
                return stream.read(START_BYTES)
        return b""


class _DamagedSquashfsError(Exception):
    """The file system holds something that no sound one does."""


_SIGNS_OF_DAMAGE = (_DamagedSquashfsError, struct.error, zlib.error, zstandard.ZstdError)
"""All that decoding wrong bytes may raise. A failed read, or a bug, must not be reported as damage."""


class _FileStart(NamedTuple):
    """Where a regular file's first bytes are."""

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
    start: _FileStart | None = None


class _SquashfsContents(ImageContents[_Inode]):
    """The files of a squashfs, which is read only as far as each look needs. `squashfs_format` describes the layout.

    All blocks here, those of a TablePosition too, are counted from the start of the file system.
    """

    def __init__(self, path: Path, offset: int, superblock: Superblock, inflate: _Inflate) -> None:
        self._path = path
        self._offset = offset
        self._superblock = superblock
        self._inflate = inflate
        self._metadata_blocks: dict[int, tuple[bytes, int]] = {}
        self._directories: dict[_Directory, dict[bytes, TablePosition]] = {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with wrap_os_error(f"read the image {self._path}"):
                yield
        except _SIGNS_OF_DAMAGE as error:
            raise SifmanError(
                f"cannot read the file system in {self._path}: it is damaged",
                code="damaged-image",
            ) from error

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
        start = file.start
        if not start or not start.size:
            return b""
        if start.size >= self._superblock.block_size or start.fragment == layout.NONE:
            (size_word,) = self._read_fields(start.size_words, layout.SIZE_WORD)
            data = self._read_data_block(start.first_block, size_word)
        else:
            data = self._read_fragment(start.fragment)[start.fragment_offset :]
        return data[: min(start.size, START_BYTES)]

    # Inodes and directories.

    def _read_inode(self, position: TablePosition) -> _Inode:
        inode_type, *_ = self._read_fields(position, layout.INODE_HEADER)
        fields = _after(position, layout.INODE_HEADER)
        if inode_type in (layout.FOLDER, layout.EXTENDED_FOLDER):
            return _Inode(directory=self._read_folder_fields(fields, inode_type))
        if inode_type in (layout.FILE, layout.EXTENDED_FILE):
            return _Inode(start=self._read_file_fields(fields, inode_type))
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

    def _read_file_fields(self, position: TablePosition, inode_type: int) -> _FileStart:
        if inode_type == layout.FILE:
            fields = layout.FILE_FIELDS
            first_block, fragment, fragment_offset, size = self._read_fields(position, fields)
        else:
            fields = layout.EXTENDED_FILE_FIELDS
            first_block, size, _, _, fragment, fragment_offset, _ = self._read_fields(position, fields)
        return _FileStart(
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
            self._directories[directory] = dict(self._read_directory(directory))
        return self._directories[directory]

    def _read_directory(self, directory: _Directory) -> Iterator[tuple[bytes, TablePosition]]:
        data = self._read_table(directory.position, min(directory.size, _LARGEST_DIRECTORY))
        cursor = 0
        while cursor < len(data):
            count_less_one, relative_block, _ = layout.GROUP.unpack_from(data, cursor)
            inode_block = self._superblock.inode_table + relative_block
            cursor += layout.GROUP.size
            for _ in range(count_less_one + 1):
                inode_offset, _, _, length_less_one = layout.MEMBER.unpack_from(data, cursor)
                name_start = cursor + layout.MEMBER.size
                cursor = name_start + length_less_one + 1
                yield data[name_start:cursor], TablePosition(inode_block, inode_offset)

    # Blocks.

    def _read_fragment(self, number: int) -> bytes:
        block_number, offset = divmod(number * layout.FRAGMENT.size, layout.METADATA_SIZE)
        index_entry = self._superblock.fragment_table + block_number * layout.INDEX_ENTRY.size
        (block,) = layout.INDEX_ENTRY.unpack(self._read_bytes(index_entry, layout.INDEX_ENTRY.size))
        start, size_word, _ = self._read_fields(TablePosition(block, offset), layout.FRAGMENT)
        return self._read_data_block(start, size_word)

    def _read_data_block(self, start: int, size_word: int) -> bytes:
        block_size = min(self._superblock.block_size, layout.LARGEST_BLOCK)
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
        with open(self._path, "rb") as file:
            return os.pread(file.fileno(), size, self._offset + start)


def _after(position: TablePosition, fields: struct.Struct) -> TablePosition:
    """Return the position that follows some fields. Its offset may reach into the next block."""
    return TablePosition(position.block, position.offset + fields.size)
