"""Cheap looks at files, by which the launcher tells whether anything has changed since a start was planned."""

from __future__ import annotations

import itertools
import os
import stat


def version_of(path: str) -> tuple[int, ...]:
    """Return numbers that change when a file or a folder is written, replaced, closed to this user, made or removed."""
    try:
        # Opening makes NFS ask the server, where stat would answer from its cache.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return (error.errno or 0,)
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def shape_of(path: str) -> str:
    """Return what following a path depends on: whether it exists, whether it can be entered, and where a link leads."""
    if target := link_target(path):
        return f"link to {target}"
    if os.path.isdir(f"{path}/."):
        return "folder"
    return "file" if os.path.lexists(path) else "nothing"


def link_target(path: str) -> str | None:
    """Return the text of a symbolic link, or None if the path is no link."""
    try:
        return os.readlink(path)
    except OSError:
        return None


def links_in(folder: str, most: int) -> list[str]:
    """Return the names of the links among the first `most` entries of a folder. One that is closed has none."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in itertools.islice(entries, most) if entry.is_symlink())
    except OSError:
        return []


def is_private(folder: str | os.PathLike[str]) -> bool:
    """Return whether a path is a folder of this user's, and no link, that nobody else can write to."""
    status = os.lstat(folder)
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not others_can_write


def refresh(path: str | os.PathLike[str]) -> None:
    """Make a network file system's client look `path` up on the server again. Nothing is written."""
    parent = os.path.dirname(path)
    try:
        # NFS asks the server about a folder that is opened, and forgets its missing names if it has changed.
        os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        if parent:
            refresh(parent)
    except OSError:
        return
    # FUSE asks again about a name that is to be created. This never creates one: a folder cannot have a hard link.
    # The dot makes sure that it is the folder, and not a symbolic link to it, which can.
    try:  # noqa: SIM105  (`contextlib` is slow to load)
        os.link(os.path.join(parent, os.curdir), path)
    except OSError:
        pass
