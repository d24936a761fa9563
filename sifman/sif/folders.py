"""Reading a folder on disk as the entries of a layer."""

from __future__ import annotations

import os
import stat
from collections.abc import Container, Iterator
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.sif.listing import BLOCK_SIZE, LATEST_MTIME, Entry, EntryType

_KINDS = {
    stat.S_IFDIR: EntryType.FOLDER,
    stat.S_IFREG: EntryType.FILE,
    stat.S_IFLNK: EntryType.SYMLINK,
    stat.S_IFIFO: EntryType.FIFO,
}
_RIGHTS_TO_READ = {EntryType.FOLDER: stat.S_IRUSR | stat.S_IXUSR, EntryType.FILE: stat.S_IRUSR}


def read_folder(
    folder: Path, path_in_image: str, *, without: Container[bytes] = ()
) -> Iterator[tuple[Entry, Iterator[bytes]]]:
    """Yield an entry, with its content in blocks, for all that is in `folder`, as if that lay at `path_in_image`.

    Devices, sockets and the paths in `without` are left out. The folder must be scratch, because unreadable files in
    it are made readable.
    """
    first_names: dict[tuple[int, int], bytes] = {}  # of the files that have several, by device and inode
    pending = [(os.fsencode(folder), os.fsencode(path_in_image).strip(b"/"))]
    while pending:
        parent, inner_parent = pending.pop()
        for name in sorted(os.listdir(parent)):
            path, inner_path = os.path.join(parent, name), os.path.join(inner_parent, name)
            if path in without:
                continue
            status = os.lstat(path)
            kind = _KINDS.get(stat.S_IFMT(status.st_mode))
            if not kind:
                continue
            entry = _entry_of(status, kind, inner_path)
            rights = _RIGHTS_TO_READ.get(kind, 0)
            if entry.mode & rights != rights:
                os.chmod(path, entry.mode | rights)

            if kind is EntryType.FILE:
                yield _file_or_hard_link(entry, path, status, first_names)
            elif kind is EntryType.SYMLINK:
                yield entry._replace(target=os.readlink(path)), iter(())
            else:
                yield entry, iter(())
            if kind is EntryType.FOLDER:
                pending.append((path, inner_path))


def read_file(file: Path, path_in_image: str) -> tuple[Entry, Iterator[bytes]]:
    """Return the entry of one regular file, with its content in blocks."""
    status = file.stat()
    entry = _entry_of(status, EntryType.FILE, os.fsencode(path_in_image).strip(b"/"))
    return entry._replace(size=status.st_size), _read_blocks(os.fsencode(file), status.st_size)


def _entry_of(status: os.stat_result, kind: EntryType, path_in_image: bytes) -> Entry:
    return Entry(path_in_image, kind, stat.S_IMODE(status.st_mode), min(max(int(status.st_mtime), 0), LATEST_MTIME))


def _file_or_hard_link(
    entry: Entry, path: bytes, status: os.stat_result, first_names: dict[tuple[int, int], bytes]
) -> tuple[Entry, Iterator[bytes]]:
    """Return a file with its content, or a hard link if the file has been seen under another name."""
    if status.st_nlink > 1:
        first_name = first_names.setdefault((status.st_dev, status.st_ino), entry.path)
        if first_name != entry.path:
            return entry._replace(kind=EntryType.HARD_LINK, target=first_name), iter(())
    return entry._replace(size=status.st_size), _read_blocks(path, status.st_size)


def _read_blocks(path: bytes, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for remaining in range(size, 0, -BLOCK_SIZE):
            wanted = min(remaining, BLOCK_SIZE)
            block = file.read(wanted)
            if len(block) < wanted:
                raise SifmanError(f"{os.fsdecode(path)} changed while it was packed", code="file-changed")
            yield block
