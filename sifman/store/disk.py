"""Reading and writing the files of one store. All that is written gets the permissions of the store's own folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

from sifman._launcher.files import refresh
from sifman.base import leases
from sifman.base.client_cache import confirming_absence
from sifman.base.errors import SifmanError, StoreError, wrap_os_error
from sifman.base.files import make_folder, set_mode, write_json
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.text import format_size
from sifman.store.layout import FOLDERS, FORMAT, LEASES, MARKER, TMP
from sifman.store.records import StoreConfig

T = TypeVar("T")

_REMEDY_FOR_NO_ROOM = (
    "free some space there (sifman gc), or set SIFMAN_STORE to a folder with room that you can write to"
)
_SHARED_BITS = stat.S_ISGID | stat.S_IWGRP
_LONGEST_RECORD_BYTES = 16 << 20


class Disk:
    """The files of one store. A `name` in its methods is a path relative to the store's root."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.tmp = root / TMP
        self.damaged: dict[str, str] = {}
        """The files that have been read and could not be used, each with the cause."""

    @property
    def is_shared(self) -> bool:
        """Whether this is a group's store: its folder is setgid, and the group can write to it."""
        return _is_shared(self.root)

    @property
    def folder_mode(self) -> int:
        """The mode for a new folder: the root's, but always open to its owner and never writable for everybody."""
        return self.root.stat().st_mode & 0o2775 | 0o700

    @property
    def file_mode(self) -> int:
        """The mode for a new file: a folder's, without the bits for entering it and for setgid."""
        return self.folder_mode & 0o664

    # Reading.

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if there is no such file."""
        try:
            with confirming_absence(FileIO, f"{self.root}/{name}") as file:
                return file.read(min(os.fstat(file.fileno()).st_size + 1, _LONGEST_RECORD_BYTES))
        except FileNotFoundError:
            return None

    def record(self, name: str, read: Callable[[JsonObject], T]) -> T | None:
        """Return what `read` makes of a JSON file, or None if the file is missing or cannot be used.

        A damaged record raises no error, because it must not hide the others. It is noted in `damaged`.
        """
        path = f"{self.root}/{name}"
        try:
            data = self.read(name)
            return None if data is None else read(JsonObject.parse(data, path))
        except PermissionError as error:
            if name not in self.damaged:
                logger.debug("skipped a record, which may be that of somebody's private image: %s", error)
            self.damaged[name] = f"{path} is closed to you"
        except (OSError, SifmanError) as error:
            cause = f"cannot read {path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            if name not in self.damaged:
                logger.warning("ignored a damaged record: %s", cause)
            self.damaged[name] = cause
        return None

    def entries(self, folder: str, prefix: str = "") -> list[str]:
        """Return the sorted names in one of the store's folders that start with `prefix`. A missing one has none."""
        with wrap_os_error(f"read {self.root / folder}", kind=StoreError):
            try:
                entries: list[str] = confirming_absence(os.listdir, self.root / folder)
            except FileNotFoundError:
                return []
        return sorted(entry for entry in entries if entry.startswith(prefix))

    def read_config(self) -> StoreConfig:
        """Return the rules in store.json, or the defaults if there is none. A store of another format is an error."""
        hint = "set SIFMAN_STORE to a folder that you can use"
        with wrap_os_error(f"read {self.root / MARKER}", when_unusable=hint, kind=StoreError):
            data = self.read(MARKER)
        if data is None:
            return StoreConfig()
        try:
            marker = JsonObject.parse(data, str(self.root / MARKER))
            store_format = marker.fields.get("format")
            if store_format == FORMAT:
                return StoreConfig.read(marker)
        except SifmanError as error:
            logger.warning("%s; sifman store init %s writes it again", error, self.root)
            return StoreConfig(site=True)  # a clean-up is most cautious in a site's store
        raise StoreError(
            f"the store {self.root} has format {store_format}, and this sifman knows only format {FORMAT}",
            "upgrade sifman, or set SIFMAN_STORE to another folder",
            code="newer-format",
        )

    # Writing.

    def writing(self) -> AbstractContextManager[None]:
        """Return a context that turns an OSError into a StoreError about writing to this store."""
        return wrap_os_error(f"write to the store {self.root}", when_unusable=_REMEDY_FOR_NO_ROOM, kind=StoreError)

    def require_free_space(self, purpose: str, size: int) -> None:
        """Raise an error unless the file system has `size` bytes free. `purpose` starts the error's message."""
        with self.writing():
            usage = os.statvfs(self.root)
        if not usage.f_blocks:  # as on some FUSE file systems
            logger.debug("the file system of %s does not report its free space", self.root)
            return
        free = usage.f_bavail * usage.f_frsize
        logger.debug("%s needs %d bytes, and %s has %d free", purpose, size, self.root, free)
        if free < size:
            raise StoreError(
                f"{purpose} needs about {format_size(size)}, but {self.root} has {format_size(free)} free",
                _REMEDY_FOR_NO_ROOM,
                code="no-space",
            )

    def create(self) -> None:
        """Make whatever is missing of an empty store. In a group's folder, a new store is the group's."""
        missing_folders = [path for path in (self.root, *self.root.parents) if not os.path.isdir(path)]
        for folder in reversed(missing_folders):
            if _is_shared(folder.parent):
                make_folder(folder, folder.parent.stat().st_mode & 0o775)
            else:
                folder.mkdir(0o775, exist_ok=True)
        for name in FOLDERS:
            if not os.path.isdir(self.root / name):
                make_folder(self.root / name, self.folder_mode)
        if not os.path.exists(self.root / MARKER):
            write_json(self.root / MARKER, {"format": FORMAT}, via=self.tmp, mode=self.file_mode)
            logger.debug("made the store %s; its folders have mode %o", self.root, self.folder_mode)

    def new_folder(self, path: Path, mode: int | None = None) -> Path:
        """Make a folder that nobody else uses yet, with this mode or else the store's, and return it."""
        path.mkdir(0o700)
        set_mode(path, self.folder_mode if mode is None else mode)
        return path

    def write(self, name: str, fields: Mapping[str, Any], *, private: bool = False) -> None:
        """Write or replace a JSON file in one step, after making the store if need be.

        Only its owner can read a `private` one.
        """
        with self.writing():
            self.create()
            write_json(self.root / name, fields, via=self.tmp, mode=0o600 if private else self.file_mode)
        logger.debug("wrote %s/%s", self.root, name)

    def write_config(self, config: StoreConfig) -> None:
        """Replace the rules in store.json."""
        self.write(MARKER, {"format": FORMAT, **asdict(config)})

    def remove(self, name: str) -> None:
        """Remove a file if it is there."""
        with self.writing():
            (self.root / name).unlink(missing_ok=True)
        logger.debug("removed %s/%s", self.root, name)

    # Leases.

    def lease_folder(self, key: str) -> Path:
        """Return the folder that stands for the lease of this key while somebody has it."""
        return self.root / LEASES / key

    def lease(
        self,
        key: str,
        activity: str,
        *,
        seconds: float | None = None,
        until: Callable[[], object] = lambda: None,
    ) -> AbstractContextManager[None]:
        """Return a context that holds the store's lease of this key. `leases.lease` explains the other arguments.

        All versions of sifman that share a store must use the same keys.
        """
        with ignoring(OSError):
            self.create()
        seconds = seconds or leases.SHORT_WORK_SECONDS
        return leases.lease(self.lease_folder(key), activity, drafts=self.tmp, seconds=seconds, until=until)

    @contextmanager
    def changing(self, name: str, key: str, activity: str) -> Iterator[None]:
        """Hold the lease `key` while the caller reads the file `name` afresh and writes it back."""
        with self.lease(key, activity):
            refresh(self.root / name)
            yield


def _is_shared(folder: Path) -> bool:
    with suppress(OSError):  # a store need not exist yet
        return folder.stat().st_mode & _SHARED_BITS == _SHARED_BITS
    return False
