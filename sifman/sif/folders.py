"""A folder on disk as the entries of a layer."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.sif.listing import BLOCK_SIZE, Entry, EntryType

_KINDS = {
    stat.S_IFDIR: EntryType.FOLDER,
    stat.S_IFREG: EntryType.FILE,
    stat.S_IFLNK: EntryType.SYMLINK,
    stat.S_IFIFO: EntryType.FIFO,
}


def read_folder(folder: Path, inside: str) -> Iterator[tuple[Entry, Iterator[bytes]]]:
    """What is in `folder`, as if that lay at `inside`. The folder is scratch: closed files in it are opened up."""
    linked: dict[tuple[int, int], bytes] = {}
    pending = [(os.fsencode(folder), os.fsencode(inside).strip(b"/"))]
    while pending:
        parent, prefix = pending.pop()
        for name in sorted(os.listdir(parent)):
            path, inner = os.path.join(parent, name), os.path.join(prefix, name)
            status = os.lstat(path)
            if not (kind := _KINDS.get(stat.S_IFMT(status.st_mode))):
                continue
            entry = Entry(inner, kind, stat.S_IMODE(status.st_mode), min(max(int(status.st_mtime), 0), 0xFFFFFFFF))
            needed = {EntryType.FOLDER: 0o500, EntryType.FILE: 0o400}.get(kind, 0)
            if entry.mode & needed != needed:
                os.chmod(path, entry.mode | needed)
            if kind is EntryType.FOLDER:
                pending.append((path, inner))
            if kind is EntryType.SYMLINK:
                yield entry._replace(target=os.readlink(path)), iter(())
            elif kind is not EntryType.FILE:
                yield entry, iter(())
            elif status.st_nlink > 1 and (first := linked.setdefault((status.st_dev, status.st_ino), inner)) != inner:
                yield entry._replace(kind=EntryType.HARD_LINK, target=first), iter(())
            else:
                yield entry._replace(size=status.st_size), _blocks(path, status.st_size)


def _blocks(path: bytes, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for left in range(size, 0, -BLOCK_SIZE):
            block = file.read(min(left, BLOCK_SIZE))
            if len(block) < min(left, BLOCK_SIZE):
                raise SifmanError(f"{os.fsdecode(path)} changed while it was packed", code="file-changed")
            yield block
