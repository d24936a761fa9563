"""Workspaces, which are writers' private folders in a store, and the leftovers of writers who were stopped or killed.

A workspace lies in tmp/, is named by its writer's owner token, and has a heartbeat. If its writer fails, the finished
layer segments in it are kept, so that the next pull of the same user can take them up.
"""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sifman.base import leases
from sifman.base.amounts import DAY, HOUR
from sifman.base.client_cache import modified_ns
from sifman.base.errors import StoreError
from sifman.base.files import discard_tree, in_subfolders, private_opener, remove_tree, size_of_files
from sifman.base.log import ignoring, logger
from sifman.base.process_id import is_alive, is_owner_token, owner_token
from sifman.store.disk import Disk
from sifman.store.layout import LEASES, TMP

_KEPT_PREFIX = "kept-"
"""What a failed writer puts before the name of its workspace, to show that it has stopped."""
RESUMABLE_SUFFIX = ".run"
"""How the names of finished layer segments end, and that of a SIF whose download has begun."""
_KEPT_SECONDS = 7 * DAY
"""How long finished layer segments wait for a pull to take them up."""
_FOREIGN_SECONDS = HOUR
"""How old the heartbeat of a writer on another node must look, before that writer is suspected to be dead."""
_HEARTBEATS_TO_WATCH = 4
_COPY_STEP_BYTES = 1 << 20


@contextmanager
def workspace(disk: Disk, reusable: Collection[str] = (), *, private: bool = False) -> Iterator[Path]:
    """Yield a new folder in the store, and remove it afterwards. If it is `private`, only its owner can enter it.

    Files with `reusable` names outlast a failure, and are in the next workspace that asks for those names.
    """
    folder = disk.tmp / owner_token()
    with disk.writing():
        disk.create()
        try:
            disk.new_folder(folder, 0o700 if private else None)
            logger.debug("made the workspace %s, private: %s", folder, private)
            with leases.heartbeat(folder):
                _gather_reusable(disk, folder, reusable)
                for leftover in leftovers(disk, kept=False):
                    discard_leftover(leftover)
                yield folder
        except BaseException as error:
            if not isinstance(error, (OSError, StoreError)):  # on a full disk, the space is worth more
                _keep_reusable(folder, reusable)
            raise
        finally:
            discard_tree(folder)


def leftovers(disk: Disk, *, kept: bool) -> list[Path]:
    """Return the files, workspaces and leases that stopped or dead writers have left in a store.

    Unless `kept` is set, recent workspaces with finished layer segments are left out: a pull could still use those.
    """
    stopped, writers = [], {}
    in_tmp = [disk.tmp / name for name in disk.entries(TMP)]
    for entry in [*in_tmp, *in_subfolders(disk.root / LEASES, "*")]:
        with ignoring(OSError):
            if not kept and _has_recent_segments(entry):
                continue
            if entry.name.startswith(_KEPT_PREFIX) and is_owner_token(entry.name.removeprefix(_KEPT_PREFIX)):
                stopped.append(entry)
            else:
                writers[entry] = entry.name
    return stopped + abandoned(writers)


def abandoned(writers: Mapping[Path, str]) -> list[Path]:
    """Return the paths whose writer is dead. `writers` gives the owner token of each; a path without one stays.

    A writer on another node counts as dead if its heartbeat looks old, and also stands still for a few seconds.
    """
    dead, suspects = [], {}
    for entry, token in writers.items():
        if not is_owner_token(token):
            continue
        with ignoring(OSError):
            is_running = is_alive(token)
            if is_running is False:
                dead.append(entry)
            elif is_running is None and abs(time.time() - entry.lstat().st_mtime) > _FOREIGN_SECONDS:
                suspects[entry] = modified_ns(entry)
    if suspects:  # their age may be only the difference between two clocks
        logger.debug("watching the heartbeats of %d writers on other nodes", len(suspects))
        time.sleep(_HEARTBEATS_TO_WATCH * leases.HEARTBEAT_SECONDS)
    return dead + [entry for entry, heartbeat in suspects.items() if modified_ns(entry) == heartbeat]


def size_of_leftover(leftover: Path) -> int:
    """Return the bytes in a leftover file or folder, or 0 if it cannot be read."""
    with ignoring(OSError):
        return size_of_files(path for path in (leftover, *leftover.rglob("*")) if path.is_file())
    return 0


def discard_leftover(leftover: Path) -> None:
    """Remove as much of a leftover file, folder or lease as can be removed, and raise no error."""
    logger.debug("removing the leftover %s", leftover)
    shutil.rmtree(leftover, ignore_errors=True)
    if os.path.isdir(leftover) and not os.path.islink(leftover):
        with ignoring(OSError):
            remove_tree(leftover)  # a sandbox has read-only folders
    with suppress(OSError):
        leftover.rmdir()  # this serves for an empty folder that is closed to us
    with ignoring(OSError):
        leftover.unlink(missing_ok=True)
    if leftover.parent.parent.name == LEASES:
        with suppress(OSError):  # the next owner may be there already
            leftover.parent.rmdir()


def _has_recent_segments(entry: Path) -> bool:
    return time.time() - entry.lstat().st_mtime < _KEPT_SECONDS and any(entry.glob(f"*{RESUMABLE_SUFFIX}"))


def _keep_reusable(folder: Path, reusable: Collection[str]) -> None:
    """Leave the reusable files of a failed writer in a kept workspace, if there are any."""
    with ignoring(OSError):
        # Renamed first, because threads that are still winding down write to the old name.
        kept = folder.rename(folder.with_name(_KEPT_PREFIX + folder.name))
        kept_files = 0
        for entry in kept.iterdir():
            if entry.name in reusable:
                kept_files += 1
            else:
                discard_leftover(entry)
        if kept_files:
            logger.debug("kept %d files in %s for the next try", kept_files, kept)
        else:
            kept.rmdir()


def _gather_reusable(disk: Disk, folder: Path, reusable: Collection[str]) -> None:
    """Bring the reusable files of other workspaces into `folder`."""
    if not reusable:
        return
    for entry in disk.entries(TMP):
        other = disk.tmp / entry
        with ignoring(OSError):
            names = set(os.listdir(other)) & set(reusable)
            for name in names - set(os.listdir(folder)):
                _take_up(other / name, folder / name)


def _take_up(source: Path, target: Path) -> None:
    """Take a file from another workspace, if it is this user's: nothing can tell whether a segment holds its layer."""
    if not _is_ours(source):
        logger.debug("%s is not reused, because another user could have written it", source)
        return
    other = source.parent
    if other.name.startswith(_KEPT_PREFIX) or is_alive(other.name) is False:
        os.rename(source, target)
    else:  # its writer may still be at work
        _link_or_copy(source, target)
    if _is_ours(target):
        logger.debug("reusing %s", source)
    else:
        logger.debug("%s is not reused, because it was swapped for another file meanwhile", source)
        target.unlink()


def _is_ours(file: Path) -> bool:
    """Return whether this is a regular file that nobody but this user can have written."""
    status = file.lstat()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and not others_can_write


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        logger.debug("copying, because a hard link is refused: %s", error)
        with open(source, "rb") as original, open(target, "xb", opener=private_opener) as copy:
            if os.fstat(original.fileno()).st_uid == os.getuid():
                shutil.copyfileobj(original, copy, _COPY_STEP_BYTES)
