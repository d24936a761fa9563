"""Looking into an existing image (a SIF, a bare squashfs or a sandbox) without mounting it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sifman.base.contents import ImageContents
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.sif import sif_format
from sifman.sif import squashfs_format as layout
from sifman.sif.sandbox_contents import SandboxContents
from sifman.sif.squashfs_contents import squashfs_contents
from sifman.sif.squashfs_format import Superblock

# An image in the old .simg or ext3 format has a launch line before its file system, so the magic numbers may shift.
_HEAD_BYTES = 2048
_SQUASHFS_MAGIC_WITHIN = 64
_EXT3_MAGIC = b"\x53\xef"
_EXT3_MAGIC_WITHIN = slice(1080, 1120)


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
            return OpenedImage(contents=SandboxContents(path))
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
        contents=squashfs_contents(path, offset, superblock),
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
