"""Writing, copying, hashing and removing files on any cluster's file system.

A file that is written through `replacing` has its old content or its new one, even after a kill or on a full disk.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from sifman.base.log import ignoring, logger
from sifman.base.process_id import is_alive, owner_token

DRAFT_PREFIX = ".sifman-"
"""With an owner token after it, this is the name of a file or a folder that is not finished yet."""

_DISK_BLOCK_BYTES = 4096
_READ_STEP_BYTES = 1 << 20
_KERNEL_COPY_STEP_BYTES = 32 << 20
_PLAIN_COPY_STEP_BYTES = 4 << 20


# Writing.


@contextmanager
def replacing(target: Path, *, via: Path | None = None, mode: int = 0o666, exact: bool = False) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the name `target` once it is complete and flushed.

    Until then it lies in the folder `via`, or beside the target. The umask applies to `mode`, unless `exact` is set.
    """
    if not via:
        discard_dead_drafts(target.parent)
    draft = (via or target.parent) / owner_token(DRAFT_PREFIX)
    try:
        with open(draft, "x+b", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            if exact:
                set_mode(draft, mode)
            yield file
            flush(file)
        os.replace(draft, target)
    finally:
        with ignoring(OSError):
            draft.unlink(missing_ok=True)
    flush_folder(target.parent)


def write_json(target: Path, fields: Mapping[str, Any], *, via: Path | None = None, mode: int | None = None) -> None:
    """Write a JSON object in one step, as `replacing` does. A `mode` is set exactly; without one the umask decides."""
    with replacing(target, via=via, mode=mode or 0o666, exact=mode is not None) as file:
        file.write(json.dumps(fields, indent=1).encode() + b"\n")


def private_opener(path: str, flags: int) -> int:
    """Open a file so that, if it is new, only its owner can read it. This is an `opener` for the built-in `open`."""
    return os.open(path, flags, 0o600)


def set_mode(path: Path, mode: int) -> None:
    """Set the permissions. A folder keeps its setgid bit: that gives new files its group, and quotas go by group."""
    try:
        old_mode = path.stat().st_mode
        setgid = old_mode & stat.S_ISGID if stat.S_ISDIR(old_mode) else 0
        path.chmod(mode | setgid)
    except PermissionError as error:  # some file systems have modes of their own, and refuse any other
        logger.debug("chmod %o is refused: %s", mode, error)


def make_folder(folder: Path, mode: int) -> None:
    """Make a folder with exactly these permissions, whatever the umask. It inherits its parent's setgid bit."""
    permissions = mode & 0o777
    if permissions & _umask():
        # Between a mkdir and a chmod others would be shut out, and after a kill for good. Only the umask gives
        # a mode in one step, and ours belongs to the caller. If the child fails, the mkdir below tells why.
        with ignoring(OSError):
            umask = 0o777 & ~permissions
            child = subprocess.run(["/bin/mkdir", "--", folder], umask=umask, capture_output=True, check=False)
            logger.debug("/bin/mkdir of %s, with umask %03o, ended with status %d", folder, umask, child.returncode)
    if not os.path.isdir(folder):
        folder.mkdir(permissions, exist_ok=True)
        # A needless chmod could cost the setgid bit: the kernel clears that for a user who is not in the group.
        if folder.stat().st_mode & 0o777 != permissions:
            set_mode(folder, permissions)


def make_public_parents(path: Path) -> None:
    """Make the missing folders above a path, so that everybody can read them. Those that exist stay as they are."""
    for parent in reversed(path.parents):
        if not parent.exists():
            make_folder(parent, 0o777 & ~_umask() | 0o055)


def make_public_folder(folder: Path) -> None:
    """Make a folder that everybody can read, and likewise any missing ones above it. One that exists is opened."""
    make_public_parents(folder)
    folder.mkdir(exist_ok=True)
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode & 0o055 != 0o055:
        set_mode(folder, mode | 0o055)


def _umask() -> int:
    """Return the process's umask, or a strict one if the kernel does not show it. `os.umask` would change it."""
    with ignoring(OSError):
        if match := re.search(rb"(?m)^Umask:\s*([0-7]+)$", Path("/proc/self/status").read_bytes()):
            return int(match[1], 8)
    return 0o077


def flush(file: BinaryIO) -> None:
    """Wait until all that was written to the file is on the disk."""
    file.flush()
    os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    """Wait until the folder's entries are on the disk, so that a rename in it survives a crash."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # some network and FUSE file systems cannot sync a folder, and then need no such call
        logger.debug("fsync of the folder %s is refused: %s", folder, error)


def start_writing(file: BinaryIO) -> None:
    """Have the kernel start to write the file out, so that the final flush has little left to wait for.

    The parts that are on the disk already leave the node's memory.
    """
    uncache(file, 0, 0)


def uncache(file: BinaryIO, offset: int, size: int) -> None:
    """Let part of a file leave the node's memory. A `size` of 0 reaches to its end."""
    with suppress(OSError):  # it is only advice, and is given too often to be logged
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


# Copying.


def append_range(target: BinaryIO, source: BinaryIO, offset: int, size: int) -> None:
    """Copy part of `source` to the position of `target`, and move that position past the copy."""
    target.flush()
    position = target.tell()
    copy_range(target, source, offset=offset, position=position, size=size)
    target.seek(position + size)


def copy_range(target: BinaryIO, source: BinaryIO, *, offset: int, position: int, size: int) -> None:
    """Copy from `offset` in the source to `position` in the target, inside the kernel or the file server if they can.

    It uses neither file's own position or buffer, so several threads may copy into one file.
    """
    end = offset + size
    is_fallback_logged = False
    while offset < end:
        # XFS and Btrfs share blocks in place of copying them, but only in a copy that starts where a block does.
        to_next_block = -offset % _DISK_BLOCK_BYTES
        wanted = min(end - offset, to_next_block or _KERNEL_COPY_STEP_BYTES)
        refusal = "it copied nothing"
        try:
            copied = os.copy_file_range(source.fileno(), target.fileno(), wanted, offset, position)
        except (OSError, AttributeError) as error:  # a real fault of the disk shows again in the plain copy
            copied, refusal = 0, str(error)
        if not copied:
            if not is_fallback_logged:
                logger.debug("copying %d bytes with pread, because copy_file_range failed: %s", end - offset, refusal)
                is_fallback_logged = True
            copied = _copy_plainly(target, source, offset=offset, position=position, size=wanted)
        start_writing(target)
        offset += copied
        position += copied


def _copy_plainly(target: BinaryIO, source: BinaryIO, *, offset: int, position: int, size: int) -> int:
    """Copy up to `size` bytes from `offset` in the source to `position` in the target, and return how many."""
    data = os.pread(source.fileno(), min(size, _PLAIN_COPY_STEP_BYTES), offset)
    if not data:
        raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
    return os.pwrite(target.fileno(), data, position)


# Hashing.


def sha256_hex(data: str | bytes) -> str:
    """Return the SHA-256 of a name or another small value, in hex digits. Text is encoded as a file name is."""
    return hashlib.sha256(os.fsencode(data)).hexdigest()


def hash_of_file(path: Path) -> str:
    """Return the SHA-256 of a small file in hex digits, or "" if it is missing or cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return sha256_of(file, 0, os.fstat(file.fileno()).st_size)
    return ""


def sha256_of(file: BinaryIO, offset: int, size: int) -> str:
    """Return the SHA-256 of part of a file, in hex digits."""
    digest = hashlib.sha256()
    for chunk in read_range(file, offset, size):
        digest.update(chunk)
    return digest.hexdigest()


def read_range(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    """Yield part of a file in chunks. The file's position does not change."""
    end = offset + size
    for start in range(offset, end, _READ_STEP_BYTES):
        yield os.pread(file.fileno(), min(end - start, _READ_STEP_BYTES), start)


# Measuring and removing.


def names_in(folder: Path) -> list[str]:
    """Return the sorted names in a folder. One that is missing or closed has none."""
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []


def in_subfolders(folder: Path, pattern: str) -> list[Path]:
    """Return what matches in each folder inside `folder`. `Path.glob` fails if one of those is removed meanwhile."""
    paths: list[Path] = []
    for subfolder in folder.glob("*"):
        with suppress(OSError):
            paths += subfolder.glob(pattern)
    return sorted(paths)


def size_of_files(paths: Iterable[Path]) -> int:
    """Return the bytes that the files hold together. A file with several names counts once."""
    size_by_inode = {status.st_ino: status.st_size for status in map(os.lstat, paths)}
    return sum(size_by_inode.values())


def discard_tree(folder: Path) -> None:
    """Remove as much of a folder as can be removed, and raise no error."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        logger.debug("could not remove all of %s", folder)


def discard_dead_drafts(folder: Path) -> None:
    """Remove the drafts that killed processes of this node have left in a folder. No `gc` looks outside the store."""
    for name in names_in(folder):
        if name.startswith(DRAFT_PREFIX) and is_alive(name) is False:
            draft = folder / name
            logger.debug("removing %s, which a killed process has left", draft)
            with ignoring(OSError):
                if stat.S_ISDIR(draft.lstat().st_mode):
                    discard_tree(draft)
                else:
                    draft.unlink()


def remove_tree(folder: Path) -> None:
    """Remove a folder if it is there, with any read-only folders in it."""
    if not os.path.lexists(folder):
        return
    for parent, names, _ in os.walk(folder):
        for name in names:
            child = Path(parent, name)
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(folder)
