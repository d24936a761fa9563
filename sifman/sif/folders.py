"""Reading a folder on disk as the entries of a layer."""

from __future__ import annotations

import os
import stat
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.sif.listing import BLOCK_SIZE, LATEST_MTIME, Entry, EntryType
from sifman.sif.tree import WHITEOUT_PREFIX

EntriesWithContent = Iterable[tuple[Entry, Iterable[bytes]]]
"""The entries of a layer, each with its content in blocks. A content must be read before the next entry is taken."""

_KINDS = {
    stat.S_IFDIR: EntryType.FOLDER,
    stat.S_IFREG: EntryType.FILE,
    stat.S_IFLNK: EntryType.SYMLINK,
    stat.S_IFIFO: EntryType.FIFO,
}
_RIGHTS_TO_READ = {EntryType.FOLDER: stat.S_IRUSR | stat.S_IXUSR, EntryType.FILE: stat.S_IRUSR}


def read_folder(folder: Path, path_in_image: str, *, without: Container[bytes] = ()) -> EntriesWithContent:
    """Yield an entry, with its content in blocks, for all that is in `folder`, as if that lay at `path_in_image`.

    Devices, sockets and the paths in `without` are left out. The folder must be scratch, because unreadable files in
    it are made readable.
    """
    return read_paths(_paths_below(os.fsencode(folder), os.fsencode(path_in_image).strip(b"/"), without))


def _paths_below(folder: bytes, path_in_image: bytes, without: Container[bytes]) -> Iterator[tuple[bytes, bytes]]:
    pending = [(folder, path_in_image)]
    while pending:
        parent, inner_parent = pending.pop()
        with os.scandir(parent) as listing:
            members = sorted(listing, key=lambda member: member.name)
        for member in members:
            if member.path not in without:
                paths = (member.path, os.path.join(inner_parent, member.name))
                yield paths
                if member.is_dir(follow_symlinks=False):
                    pending.append(paths)


def read_paths(paths: Iterable[tuple[bytes, bytes]]) -> EntriesWithContent:
    """Yield what `read_folder` does for these paths alone. Each comes with the path that it has in the image."""
    first_names: dict[tuple[int, int], bytes] = {}  # of the files that have several, by device and inode
    for path, inner_path in paths:
        status = os.lstat(path)
        entry = entry_of(path, status, inner_path)
        rights = _RIGHTS_TO_READ.get(entry.kind, 0)
        if entry.mode & rights != rights:
            os.chmod(path, entry.mode | rights)
        if entry.kind is EntryType.FILE:
            yield _file_or_hard_link(entry, path, status, first_names)
        elif entry.kind is not EntryType.DEVICE:
            yield entry, ()


def whiteouts(paths: Iterable[bytes]) -> EntriesWithContent:
    """Yield the entries by which a layer deletes these paths."""
    for path in paths:
        parent, name = os.path.split(path)
        yield Entry(path=os.path.join(parent, WHITEOUT_PREFIX + name), kind=EntryType.FILE, mode=0, mtime=0), ()


def read_file(file: Path, path_in_image: str) -> tuple[Entry, Iterator[bytes]]:
    """Return the entry of one regular file, with its content in blocks."""
    path = os.fsencode(file)
    entry = entry_of(path, file.stat(), os.fsencode(path_in_image).strip(b"/"))
    return entry, read_blocks(path, entry.size)


def entry_of(path: bytes, status: os.stat_result, path_in_image: bytes) -> Entry:
    """Return the entry for a path on disk that has this status. A socket counts as a device."""
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), EntryType.DEVICE)
    return Entry(
        path_in_image,
        kind,
        stat.S_IMODE(status.st_mode),
        storable_time(status.st_mtime),
        os.readlink(path) if kind is EntryType.SYMLINK else b"",
        status.st_size if kind is EntryType.FILE else 0,
    )


def storable_time(seconds: float) -> int:
    """Return the nearest modification time that an entry can hold."""
    return int(min(max(seconds, 0), LATEST_MTIME))


def _file_or_hard_link(
    entry: Entry, path: bytes, status: os.stat_result, first_names: dict[tuple[int, int], bytes]
) -> tuple[Entry, Iterable[bytes]]:
    """Return a file with its content, or a hard link if the file has been seen under another name."""
    if status.st_nlink > 1:
        first_name = first_names.setdefault((status.st_dev, status.st_ino), entry.path)
        if first_name != entry.path:
            return entry._replace(kind=EntryType.HARD_LINK, target=first_name, size=0), ()
    return entry, read_blocks(path, status.st_size)


def read_blocks(path: bytes, size: int) -> Iterator[bytes]:
    """Yield the first `size` bytes of a file in blocks."""
    with open(path, "rb") as file:
        for remaining in range(size, 0, -BLOCK_SIZE):
            wanted = min(remaining, BLOCK_SIZE)
            block = file.read(wanted)
            if len(block) < wanted:
                raise SifmanError(f"{os.fsdecode(path)} changed while it was packed", code="file-changed")
            yield block
