"""Seeing what another node has just written, although this node's file system client remembers an older state.

An NFS client keeps a file's attributes, and the fact that a name is missing, for up to a minute. So do the FUSE clients
of other network file systems.

The calls in this module fail by design, and polling loops make them often, so their errors are not logged.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sifman._launcher.files import refresh

T = TypeVar("T")


def confirming_absence(operation: Callable[[str], T], path: str | os.PathLike[str]) -> T:
    """Return `operation(path)`. It raises FileNotFoundError only if the server, too, has no such file."""
    try:
        return operation(os.fspath(path))
    except FileNotFoundError:
        refresh(path)
        return operation(os.fspath(path))


def exists(path: str | os.PathLike[str]) -> bool:
    """Return whether the path exists. If the client remembers it as missing, the server is asked again."""
    with suppress(OSError):
        confirming_absence(os.stat, path)
        return True
    return False


def modified_ns(path: str | os.PathLike[str]) -> int | None:
    """Return the modification time that the server has now, or None if the file is missing or may not be read."""
    refresh(path)
    with suppress(OSError):
        # Opening makes NFS ask the server, where stat would answer from its cache.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)
    return None
