"""Writing files so that a kill or a full disk leaves the old state or the new one."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from sifman.base.log import ignoring
from sifman.base.process_id import owner_token

if TYPE_CHECKING:
    from hashlib import _Hash


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def set_mode(path: Path, mode: int) -> None:
    """Set the permissions. A folder keeps its setgid bit: that gives new files its group, and quotas go by group."""
    with ignoring(PermissionError):  # some file systems have modes of their own, and refuse any other
        old = path.stat().st_mode
        setgid = old & stat.S_ISGID if stat.S_ISDIR(old) else 0
        path.chmod(mode | setgid)


def sha256_hex(data: str | bytes) -> str:
    """Return the SHA-256 of a name or another small value, in hex digits. Text is encoded as a file name is."""
    return hashlib.sha256(os.fsencode(data)).hexdigest()


def sha256_of(file: BinaryIO, offset: int, size: int) -> str:

    digest = hashlib.sha256()
    hash_range(digest, file, offset, size)
    return digest.hexdigest()


def hash_range(digest: _Hash, file: BinaryIO, offset: int, size: int) -> None:
    for start in range(offset, offset + size, 1 << 20):
        digest.update(os.pread(file.fileno(), min(offset + size - start, 1 << 20), start))


def flush_folder(folder: Path) -> None:
    # Some network and FUSE file systems cannot sync a folder, and then need no such call.
    with ignoring(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(target: Path, *, via: Path | None = None, mode: int = 0o666, exact: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes `target`'s name once it is whole. It starts in `via`, or beside the target.

    The umask applies to `mode`, unless it is to be `exact`.
    """
    draft = (via or target.parent) / owner_token(".sifman-")
    try:
        with open(draft, "x+b", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            if exact:
                set_mode(draft, mode)
            yield file
            flush(file)
        os.replace(draft, target)
    finally:
        with ignoring(OSError):
            draft.unlink()
    flush_folder(target.parent)


def append_range(target: BinaryIO, source: BinaryIO, offset: int, size: int) -> None:
    """Copy part of a file, inside the kernel or the file server where they can do that."""
    target.flush()
    position = target.tell()
    end = offset + size
    while offset < end:
        wanted = min(end - offset, 32 << 20)
        try:
            copied = os.copy_file_range(source.fileno(), target.fileno(), wanted, offset, position)
        except (OSError, AttributeError):  # a real fault of the disk shows again in the plain copy
            copied = 0
        if not copied:
            data = os.pread(source.fileno(), min(wanted, 4 << 20), offset)
            if not data:
                raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
            copied = os.pwrite(target.fileno(), data, position)
        start_writing(target)
        offset += copied
        position += copied
    target.seek(position)


def start_writing(file: BinaryIO) -> None:
    """So that the final flush has little left to wait for. What is on disk already leaves the node's memory."""
    uncache(file, 0, 0)


def uncache(file: BinaryIO, offset: int, size: int) -> None:
    """Let part of a file leave the node's memory. A `size` of 0 reaches to its end."""
    with ignoring(OSError):
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def write_json(target: Path, fields: Mapping[str, Any], *, via: Path | None = None, mode: int | None = None) -> None:
    with replacing(target, via=via, mode=mode or 0o666, exact=mode is not None) as file:
        file.write(json.dumps(fields, indent=1).encode() + b"\n")


def size_of_files(paths: Iterable[Path]) -> int:
    """A file with several names counts once."""
    return sum({status.st_ino: status.st_size for status in map(os.lstat, paths)}.values())


def discard_tree(folder: Path) -> None:
    """Remove as much of a folder as can be."""

    shutil.rmtree(folder, ignore_errors=True)


def remove_tree(folder: Path) -> None:
    """Remove a folder if it is there, with any read-only folders in it."""

    if not os.path.lexists(folder):
        return
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(folder)
