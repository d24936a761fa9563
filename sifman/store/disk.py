"""Reading and writing the files of one store. All that is written gets the permissions of the store's own folder."""

from __future__ import annotations

import os
import stat
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

from sifman.base import leases
from sifman.base.client_cache import confirming_absence, refresh
from sifman.base.errors import SifmanError, StoreError, wrap_os_error
from sifman.base.files import set_mode, write_json
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.store.layout import FOLDERS, FORMAT, LEASES, MARKER, TMP

T = TypeVar("T")

ELSEWHERE = "free some space there (sifman gc), or set SIFMAN_STORE to a folder with room that you can write to"
_SHARED = stat.S_ISGID | stat.S_IWGRP
_LONGEST_RECORD = 16 << 20


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.tmp = root / TMP
        self.damaged: dict[str, str] = {}
        """The records that could not be used, with the cause."""

    @property
    def is_shared(self) -> bool:
        return _is_shared(self.root)

    @property
    def folder_mode(self) -> int:
        return self.root.stat().st_mode & 0o2775 | 0o700

    @property
    def file_mode(self) -> int:
        return self.folder_mode & 0o664

    def read(self, name: str) -> bytes | None:
        try:
            with confirming_absence(FileIO, f"{self.root}/{name}") as file:
                return file.read(min(os.fstat(file.fileno()).st_size + 1, _LONGEST_RECORD))
        except FileNotFoundError:
            return None

    def record(self, name: str, read: Callable[[JsonObject], T]) -> T | None:
        """None also for a damaged one, so that it does not hide the others."""
        path = f"{self.root}/{name}"
        try:
            data = self.read(name)
            return None if data is None else read(JsonObject.parse(data, path))
        except PermissionError:  # somebody's private image
            self.damaged[name] = f"{path} is closed to you"
        except (OSError, SifmanError) as error:
            cause = f"cannot read {path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            if name not in self.damaged:
                logger.warning("ignored a damaged record: %s", cause)
            self.damaged[name] = cause
        return None

    def entries(self, folder: str, prefix: str = "") -> list[str]:
        with wrap_os_error(f"read {self.root / folder}", kind=StoreError):
            try:
                entries: list[str] = confirming_absence(os.listdir, self.root / folder)
            except FileNotFoundError:
                return []
        return sorted(entry for entry in entries if entry.startswith(prefix))

    def write(self, name: str, fields: Mapping[str, Any]) -> None:
        with self.writing():
            self.create()
            write_json(self.root / name, fields, via=self.tmp, mode=self.file_mode)

    def remove(self, name: str) -> None:
        with self.writing():
            (self.root / name).unlink(missing_ok=True)

    def lease_folder(self, key: str) -> Path:
        return self.root / LEASES / key

    def lease(
        self, key: str, work: str, *, seconds: float | None = None, until: Callable[[], object] = lambda: None
    ) -> AbstractContextManager[None]:
        """Return the store's claim of this key. All versions of sifman that share a store use the same keys."""
        with ignoring(OSError):
            self.create()
        seconds = seconds or leases.SHORT_WORK_SECONDS
        return leases.lease(self.lease_folder(key), work, drafts=self.tmp, seconds=seconds, until=until)

    @contextmanager
    def changing(self, name: str, key: str, work: str) -> Iterator[None]:
        """Hold the claim `key` while the caller reads the file `name` afresh and writes it back."""
        with self.lease(key, work):
            refresh(self.root / name)
            yield

    def writing(self) -> AbstractContextManager[None]:
        return wrap_os_error(f"write to the store {self.root}", when_unusable=ELSEWHERE, kind=StoreError)

    def create(self) -> None:
        """Make whatever is missing of an empty store. In a group's folder, a new store is the group's."""
        for folder in reversed([path for path in (self.root, *self.root.parents) if not os.path.isdir(path)]):
            if _is_shared(folder.parent):
                _make_folder(folder, folder.parent.stat().st_mode & 0o775)
            else:
                folder.mkdir(0o775, exist_ok=True)
        for name in FOLDERS:
            if not os.path.isdir(self.root / name):
                _make_folder(self.root / name, self.folder_mode)
        if not os.path.exists(self.root / MARKER):
            write_json(self.root / MARKER, {"format": FORMAT}, via=self.tmp, mode=self.file_mode)

    def new_folder(self, path: Path, mode: int | None = None) -> Path:
        path.mkdir(0o700)
        set_mode(path, self.folder_mode if mode is None else mode)
        return path


def _is_shared(folder: Path) -> bool:
    with ignoring(OSError):
        return folder.stat().st_mode & _SHARED == _SHARED
    return False


def _make_folder(folder: Path, mode: int) -> None:
    """Make a folder with exactly this mode, whatever the umask."""
    if mode & stat.S_IWGRP:
        # Between a mkdir and a chmod a colleague would be shut out, and after a kill for good. Only the umask gives
        # a mode in one step, and ours belongs to the caller. If the child fails, the mkdir below tells why.
        with ignoring(OSError):
            subprocess.run(["/bin/mkdir", "--", folder], umask=~mode & 0o777, capture_output=True, check=False)
    if not os.path.isdir(folder):
        folder.mkdir(exist_ok=True)
        set_mode(folder, mode)
