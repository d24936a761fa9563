"""Writing files so that a kill or a full disk leaves the old state or the new one."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO


def private_name(prefix: str = "") -> str:
    return f"{prefix}{os.getpid()}-{os.urandom(6).hex()}"


def is_private_name(name: str) -> bool:
    return re.fullmatch(r"(\.sifman-)?[0-9]+-[0-9a-f]{12}", name) is not None


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    # Some network and FUSE file systems cannot sync a folder, and then need no such call.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(target: Path, *, via: Path | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes `target`'s name once it is whole. It starts in `via`, or beside the target."""
    draft = (via or target.parent) / private_name(".sifman-")
    try:
        with open(draft, "x+b", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            yield file
            flush(file)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()
    flush_folder(target.parent)


def append_range(target: BinaryIO, source: BinaryIO, offset: int, size: int) -> None:
    """Copy part of a file, inside the kernel or the file server where they can do that."""
    target.flush()
    position = target.tell()
    end = offset + size
    while offset < end:
        wanted = min(end - offset, 64 << 20)
        try:
            copied = os.copy_file_range(source.fileno(), target.fileno(), wanted, offset, position)
        except (OSError, AttributeError):  # a real fault of the disk shows again in the plain copy
            copied = 0
        if not copied:
            data = os.pread(source.fileno(), min(wanted, 4 << 20), offset)
            if not data:
                raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
            copied = os.pwrite(target.fileno(), data, position)
        offset += copied
        position += copied
    target.seek(position)


def write_json(target: Path, fields: Mapping[str, Any], *, via: Path | None = None, mode: int = 0o666) -> None:
    with replacing(target, via=via, mode=mode) as file:
        file.write(json.dumps(fields, indent=1).encode() + b"\n")


def remove_tree(folder: Path) -> None:
    """Remove a folder if it is there, with any read-only folders in it."""
    if not os.path.lexists(folder):
        return
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(folder)
