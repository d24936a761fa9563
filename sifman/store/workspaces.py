"""Writers' private folders in a store, and what stopped or killed writers leave in them."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sifman.base import leases
from sifman.base.client_cache import modified_ns
from sifman.base.errors import StoreError
from sifman.base.files import private_opener, remove_tree, size_of_files
from sifman.base.log import ignoring
from sifman.base.process_id import is_alive, is_owner_token, owner_token
from sifman.store.disk import Disk
from sifman.store.layout import LEASES, TMP

_KEPT = "kept-"
_KEPT_SECONDS = 7 * 86400
_FOREIGN_SECONDS = 3600
_BEATS_TO_WATCH = 4


@contextmanager
def workspace(disk: Disk, reusable: Collection[str] = (), *, private: bool = False) -> Iterator[Path]:
    """A folder of our own. Files with `reusable` names outlast a failure, and are in the next one that wants them."""
    folder = disk.tmp / owner_token()
    with disk.writing():
        disk.create()
        try:
            disk.new_folder(folder, 0o700 if private else None)
            with leases.heartbeat(folder):
                _gather(disk, folder, reusable)
                for leftover in leftovers(disk, kept=False):
                    discard(leftover)
                yield folder
        except BaseException as error:
            if not isinstance(error, (OSError, StoreError)):  # on a full disk, the space is worth more
                _keep(folder, reusable)
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def leftovers(disk: Disk, *, kept: bool) -> list[Path]:
    """What dead writers left. With `kept`, also the finished layers that a pull could still take up."""
    stopped, writers = [], {}
    entries = [disk.tmp / name for name in disk.entries(TMP)]
    for entry in [*entries, *(disk.root / LEASES).glob("*/*")]:
        with ignoring(OSError):
            if not kept and time.time() - entry.lstat().st_mtime < _KEPT_SECONDS and any(entry.glob("*.run")):
                continue
            if entry.name.startswith(_KEPT) and is_owner_token(entry.name.removeprefix(_KEPT)):
                stopped.append(entry)
            else:
                writers[entry] = entry.name
    return stopped + abandoned(writers)


def abandoned(writers: Mapping[Path, str]) -> list[Path]:
    """Return the paths whose writer is dead. Each comes with its writer's private name, or else it stays."""
    dead, doubtful = [], {}
    for entry, writer in writers.items():
        with ignoring(OSError):
            if not is_owner_token(writer) or (is_running := is_alive(writer)):
                continue
            if is_running is False:
                dead.append(entry)
            elif abs(time.time() - entry.lstat().st_mtime) > _FOREIGN_SECONDS:
                doubtful[entry] = modified_ns(entry)
    if doubtful:  # their age may be only the difference between two clocks
        time.sleep(_BEATS_TO_WATCH * leases.BEAT_SECONDS)
    return dead + [entry for entry, beat in doubtful.items() if modified_ns(entry) == beat]


def size_of(leftover: Path) -> int:
    with ignoring(OSError):
        return size_of_files(path for path in (leftover, *leftover.rglob("*")) if path.is_file())
    return 0


def discard(leftover: Path) -> None:
    shutil.rmtree(leftover, ignore_errors=True)
    if not leftover.is_symlink():
        with ignoring(OSError):
            remove_tree(leftover)  # an unpacked image has read-only folders
    for remove in (leftover.rmdir, leftover.unlink):  # rmdir serves for an empty one that is closed to us
        with ignoring(OSError):
            remove()
    if leftover.parent.parent.name == LEASES:
        with ignoring(OSError):
            leftover.parent.rmdir()


def _is_left(entry: Path) -> bool:
    return entry.name.startswith(_KEPT) or is_alive(entry.name) is False


def _keep(folder: Path, reusable: Collection[str]) -> None:
    with ignoring(OSError):
        # Renamed first, because threads that are still winding down write to the old name.
        kept = folder.rename(folder.with_name(_KEPT + folder.name))
        for entry in kept.iterdir():
            if entry.name not in reusable:
                discard(entry)
        kept.rmdir()


def _gather(disk: Disk, folder: Path, reusable: Collection[str]) -> None:
    """Only our own files count: nothing can tell whether a run really holds its layer."""
    for other in (disk.tmp / name for name in disk.entries(TMP) if reusable):
        with ignoring(OSError):
            for name in set(os.listdir(other)) & set(reusable) - set(os.listdir(folder)):
                if not _is_ours(other / name):
                    continue
                if _is_left(other):
                    os.rename(other / name, folder / name)
                else:  # its writer may still be at work
                    _link_or_copy(other / name, folder / name)
                if not _is_ours(folder / name):  # swapped in between
                    (folder / name).unlink()


def _is_ours(file: Path) -> bool:
    status = file.lstat()
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        with open(source, "rb") as old, open(target, "xb", opener=private_opener) as new:
            if os.fstat(old.fileno()).st_uid == os.getuid():
                shutil.copyfileobj(old, new, 1 << 20)
