"""Looking into an existing image (a SIF, a bare squashfs or a folder) without mounting it."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from sifman.base.contents import START_BYTES, ImageContents, PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import ignoring
from sifman.base.oci import Config
from sifman.sif import sif_format, squashfs_format

_Inflate = Callable[[bytes, int], bytes]
"""Takes a compressed block, and the most bytes to give of it."""


@dataclass(frozen=True)
class OpenedImage:
    contents: ImageContents[Any] | None
    """None for a file system or a compression that sifman cannot read."""
    config: Config | None = None
    architecture: str | None = None
    squashfs_offset: int | None = None


def open_image(path: Path, *, name: str | None = None) -> OpenedImage:
    """Return what is known of an image. Errors call it `name`, if its path would mean nothing to the user."""
    name = name or str(path)
    with wrap_os_error(f"read the image {name}"):
        if path.is_dir():
            return OpenedImage(_Folder(path))
        with open(name, "rb", opener=lambda _, flags: os.open(path, flags)) as file:  # errors use file.name
            config = architecture = None
            if sif_format.is_sif(file):
                header = sif_format.read_header(file)
                config, architecture = sif_format.read_config(file, header), header.architecture
                start = header.root.offset if header.root else None
            else:
                head = file.read(2048)
                start = head.find(squashfs_format.MAGIC, 0, 64)  # a .simg has a launch line first
                if start < 0 and b"\x53\xef" not in head[1080:1120]:  # ext3's magic number
                    raise SifmanError(
                        f"{name} is not a container image: no SIF, squashfs or ext3 file system", code="not-an-image"
                    )
            superblock = (
                b"" if start is None or start < 0 else os.pread(file.fileno(), squashfs_format.SUPERBLOCK.size, start)
            )
    if (
        start is None
        or not superblock.startswith(squashfs_format.MAGIC)
        or len(superblock) < squashfs_format.SUPERBLOCK.size
    ):
        return OpenedImage(None, config, architecture)
    fields = squashfs_format.Superblock(*squashfs_format.SUPERBLOCK.unpack(superblock))
    if start + fields.bytes_used > path.stat().st_size:
        raise SifmanError(f"{name} is cut short", code="damaged-image")
    inflate = _inflater(fields.compression) if fields.major == 4 else None
    return OpenedImage(_Squashfs(path, start, fields, inflate) if inflate else None, config, architecture, start)


def _inflater(compression: int) -> _Inflate | None:
    if compression == squashfs_format.GZIP:
        return lambda data, most: zlib.decompressobj().decompress(data, most)
    if compression == squashfs_format.ZSTD:
        return lambda data, most: zstandard.ZstdDecompressor().stream_reader(data).read(most)
    return None


class _Folder(ImageContents[str]):
    def __init__(self, root: Path) -> None:
        self._path = os.path.realpath(root)

    def _root(self) -> str:
        return self._path

    def _child(self, folder: str, name: str) -> str | None:
        path = os.path.join(folder, name)
        return path if os.path.lexists(path) else None

    def _link(self, item: str) -> str | None:
        return os.readlink(item) if os.path.islink(item) else None

    def _describe(self, item: str) -> PathKind:
        if not os.path.isdir(item):
            return PathKind.FILE
        try:
            with os.scandir(item) as entries:
                return PathKind.FOLDER if any(entries) else PathKind.EMPTY_FOLDER
        except OSError:
            return PathKind.FOLDER

    def _names(self, folder: str) -> list[str]:
        with ignoring(OSError):
            return os.listdir(folder)
        return []

    def _start(self, file: str) -> bytes:
        with ignoring(OSError):
            if os.path.isfile(file):
                with open(file, "rb") as data:
                    return data.read(START_BYTES)
        return b""


class _FileStart(NamedTuple):
    """Where a regular file's first bytes are."""

    size: int
    block: int
    fragment: int
    offset: int
    """Where the file's last bytes begin in their fragment block."""
    sizes: tuple[int, int]
    """The place of its blocks' sizes in the inode table."""


class _Inode(NamedTuple):
    listing: tuple[int, int, int] | None = None
    """A folder's: block, offset and size."""
    target: str | None = None
    start: _FileStart | None = None


class _Squashfs(ImageContents[_Inode]):
    def __init__(self, path: Path, start: int, superblock: squashfs_format.Superblock, inflate: _Inflate) -> None:
        self._path = path
        self._offset = start
        self._superblock = superblock
        self._inflate = inflate
        self._blocks: dict[int, tuple[bytes, int]] = {}
        self._listings: dict[_Inode, dict[bytes, tuple[int, int]]] = {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of the file, of struct or of any decompressor
            raise SifmanError(
                f"cannot read the file system in {self._path}: it is damaged", code="damaged-image"
            ) from error

    def _root(self) -> _Inode:
        return self._inode(*divmod(self._superblock.root_inode, 1 << 16))

    def _child(self, folder: _Inode, name: str) -> _Inode | None:
        place = self._listing(folder).get(os.fsencode(name))
        return self._inode(*place) if place else None

    def _names(self, folder: _Inode) -> list[str]:
        return list(map(os.fsdecode, self._listing(folder)))

    def _listing(self, folder: _Inode) -> dict[bytes, tuple[int, int]]:
        if folder not in self._listings:
            self._listings[folder] = dict(self._members(*folder.listing)) if folder.listing else {}
        return self._listings[folder]

    def _start(self, file: _Inode) -> bytes:
        if not (start := file.start) or not start.size:
            return b""
        if start.size >= self._superblock.block_size or start.fragment == squashfs_format.NONE:
            (stored_size,) = struct.unpack("<I", self._read(*start.sizes, 4))
            return self._data(start.block, stored_size)[: min(start.size, START_BYTES)]
        number, at = divmod(start.fragment * squashfs_format.FRAGMENT.size, squashfs_format.METADATA_SIZE)
        (table,) = struct.unpack("<Q", self._raw(self._superblock.fragment_table + 8 * number, 8))
        block, stored_size, _ = squashfs_format.FRAGMENT.unpack(self._read(table, at, squashfs_format.FRAGMENT.size))
        return self._data(block, stored_size)[start.offset :][: min(start.size, START_BYTES)]

    def _data(self, block: int, stored_size: int) -> bytes:
        most = min(self._superblock.block_size, squashfs_format.LARGEST_BLOCK)
        stored = self._raw(block, min(stored_size & ~squashfs_format.DATA_UNCOMPRESSED, most))
        if not stored:
            return bytes(most)  # a hole
        return stored if stored_size & squashfs_format.DATA_UNCOMPRESSED else self._inflate(stored, most)

    def _raw(self, offset: int, size: int) -> bytes:
        with open(self._path, "rb") as file:
            return os.pread(file.fileno(), size, self._offset + offset)

    def _link(self, item: _Inode) -> str | None:
        return item.target

    def _describe(self, item: _Inode) -> PathKind:
        if item.listing is None:
            return PathKind.FILE
        return PathKind.FOLDER if item.listing[2] > 0 else PathKind.EMPTY_FOLDER

    def _inode(self, block: int, offset: int) -> _Inode:
        def fields(size: int, skip: int = 0) -> bytes:
            return self._read(self._superblock.inode_table + block, offset + squashfs_format.INODE.size + skip, size)

        def sizes_after(layout: struct.Struct) -> tuple[int, int]:
            return self._superblock.inode_table + block, offset + squashfs_format.INODE.size + layout.size

        kind = squashfs_format.INODE.unpack(fields(squashfs_format.INODE.size, -squashfs_format.INODE.size))[0]
        if kind == squashfs_format.FOLDER:
            start, _, size, inside, _ = squashfs_format.BASIC_FOLDER.unpack(fields(squashfs_format.BASIC_FOLDER.size))
        elif kind == squashfs_format.FOLDER + squashfs_format.EXTENDED:
            _, size, start, _, _, inside, _ = squashfs_format.EXTENDED_FOLDER.unpack(
                fields(squashfs_format.EXTENDED_FOLDER.size)
            )
        elif kind in (squashfs_format.SYMLINK, squashfs_format.SYMLINK + squashfs_format.EXTENDED):
            return _Inode(target=os.fsdecode(fields(min(struct.unpack("<II", fields(8))[1], 4096), 8)))
        elif kind == squashfs_format.FILE:
            first, fragment, inside, size = squashfs_format.BASIC_FILE.unpack(fields(squashfs_format.BASIC_FILE.size))
            return _Inode(start=_FileStart(size, first, fragment, inside, sizes_after(squashfs_format.BASIC_FILE)))
        elif kind == squashfs_format.FILE + squashfs_format.EXTENDED:
            first, size, _, _, fragment, inside, _ = squashfs_format.EXTENDED_FILE.unpack(
                fields(squashfs_format.EXTENDED_FILE.size)
            )
            return _Inode(start=_FileStart(size, first, fragment, inside, sizes_after(squashfs_format.EXTENDED_FILE)))
        else:
            return _Inode()
        return _Inode(listing=(start, inside, size - 3))

    def _members(self, block: int, offset: int, size: int) -> Iterator[tuple[bytes, tuple[int, int]]]:
        data = self._read(self._superblock.directory_table + block, offset, min(size, 256 << 20))
        at = 0
        while at < len(data):
            count, inode_block, _ = squashfs_format.GROUP.unpack_from(data, at)
            at += squashfs_format.GROUP.size
            for _ in range(count + 1):
                inode_offset, _, _, length = squashfs_format.MEMBER.unpack_from(data, at)
                at += squashfs_format.MEMBER.size + length + 1
                yield data[at - length - 1 : at], (inode_block, inode_offset)

    def _read(self, block: int, offset: int, size: int) -> bytes:
        data = bytearray()
        while len(data) < offset + size:
            if block not in self._blocks:
                raw = self._raw(block, 2 + squashfs_format.METADATA_SIZE)
                (word,) = struct.unpack_from("<H", raw)
                stored = raw[2 : 2 + (word & ~squashfs_format.METADATA_UNCOMPRESSED)]
                plain = (
                    stored
                    if word & squashfs_format.METADATA_UNCOMPRESSED
                    else self._inflate(stored, squashfs_format.METADATA_SIZE)
                )
                self._blocks[block] = plain, block + 2 + len(stored)
            plain, block = self._blocks[block]
            if not plain:
                raise ValueError("an empty metadata block")
            data += plain
        return bytes(data[offset : offset + size])
