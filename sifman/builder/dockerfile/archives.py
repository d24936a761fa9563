"""The tar archives that ADD unpacks. As in Docker, the content tells whether a file is one, and the name does not."""

from __future__ import annotations

import lzma
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import zstandard

from sifman.base.text import excerpt
from sifman.builder.dockerfile.faults import InstructionError
from sifman.sif.folders import EntriesWithContent, storable_time
from sifman.sif.listing import BLOCK_SIZE, Entry, EntryType

_SIGNS_OF_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_KINDS = {
    tarfile.DIRTYPE: EntryType.FOLDER,
    tarfile.SYMTYPE: EntryType.SYMLINK,
    tarfile.LNKTYPE: EntryType.HARD_LINK,
    tarfile.FIFOTYPE: EntryType.FIFO,
}


def is_archive(file: Path) -> bool:
    """Return whether a path is a tar archive, plain or compressed with gzip, bzip2, xz or zstd."""
    if file.is_file():
        with suppress(OSError, *_SIGNS_OF_DAMAGE), _opened(file) as archive:
            return archive.next() is not None
    return False


def read_archive(file: Path) -> EntriesWithContent:
    """Yield an archive's entries, without its devices. No path leads out of the folder that they are put into."""
    with _reporting_damage(file), _opened(file) as archive:
        for member in archive:
            kind = EntryType.FILE if member.isreg() else _KINDS.get(member.type)
            if kind and (path := _inner_path(member.name)):
                entry = Entry(
                    path=path,
                    kind=kind,
                    mode=member.mode & 0o7777,
                    mtime=storable_time(member.mtime),
                    target=_inner_path(member.linkname) if member.islnk() else os.fsencode(member.linkname),
                    size=member.size if member.isreg() else 0,
                )
                yield entry, _blocks_of(member, archive, file) if entry.size else ()


@contextmanager
def _opened(file: Path) -> Iterator[tarfile.TarFile]:
    with open(file, "rb") as stream:
        is_zstd = stream.peek(len(zstandard.FRAME_HEADER)).startswith(zstandard.FRAME_HEADER)
        if is_zstd:
            plain = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        with tarfile.open(fileobj=plain, mode="r|") if is_zstd else tarfile.open(fileobj=stream) as archive:
            yield archive


def _blocks_of(member: tarfile.TarInfo, archive: tarfile.TarFile, file: Path) -> Iterator[bytes]:
    with _reporting_damage(file):
        if content := archive.extractfile(member):
            yield from iter(partial(content.read, BLOCK_SIZE), b"")


@contextmanager
def _reporting_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise InstructionError(
            f"the archive {excerpt(file.name)} is damaged: {error}", code="damaged-archive"
        ) from error


def _inner_path(name: str) -> bytes:
    return os.fsencode(os.path.normpath(f"/{name}").lstrip("/"))
