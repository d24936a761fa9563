"""A store: immutable images, and names that point at them. Reading takes no lock and needs no write."""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from sifman.base.documents import Document
from sifman.base.errors import SifmanError, explained
from sifman.base.files import flush_folder, is_private_name, private_name, write_json
from sifman.base.text import in_units, notes
from sifman.store.layout import FORMAT, RECORD, SIF, Layout
from sifman.store.records import ImageRecord, NameRecord, Pointer

T = TypeVar("T")
Use = Literal["found", "started"]

_ELSEWHERE = "free some space there, or set SIFMAN_STORE to a folder with room that you can write to"
_ABANDONED_SECONDS = 86400


@dataclass(frozen=True)
class StoredImage:
    path: Path
    record: ImageRecord


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._layout = Layout(root)
        data = self._read(self._layout.marker)
        found = FORMAT if data is None else Document.parse(data, str(self._layout.marker)).get("format", int)
        if found != FORMAT:
            raise SifmanError(
                f"the store {root} has format {found}, and this sifman knows only format {FORMAT}",
                "upgrade sifman, or set SIFMAN_STORE to another folder",
            )

    def image(self, digest: str) -> StoredImage | None:
        """The image, if it is there and of the right size."""
        folder = self._layout.image(digest)
        record = self._record(folder / RECORD, ImageRecord.read)
        if record is None:
            return None
        with suppress(OSError):
            if (folder / SIF).stat().st_size == record.size:
                return StoredImage(folder / SIF, record)
        if folder.exists():
            notes.warning("%s is missing or cut short", folder / SIF)
        return None

    def digests(self) -> list[str]:
        return [entry.replace("-", ":", 1) for entry in self._list(self._layout.images, "sha256-")]

    def name(self, name: str, platform: str) -> NameRecord | None:
        return self._record(self._layout.name(name, platform), NameRecord.read)

    def names(self) -> list[NameRecord]:
        files = (self._layout.names / entry for entry in self._list(self._layout.names))
        records = (self._record(file, NameRecord.read) for file in files if file.suffix == ".json")
        return [record for record in records if record]

    def mark_use(self, digest: str, use: Use) -> None:
        with suppress(OSError):  # a read-only or full store still serves
            self._layout.use_marker(digest, use).touch()

    def last_use(self, digest: str, use: Use) -> float | None:
        try:
            return self._layout.use_marker(digest, use).stat().st_mtime
        except OSError:
            return None

    def require_space(self, size: int, purpose: str) -> None:
        with self._writing():
            usage = shutil.disk_usage(self.root)
        if usage.total and usage.free < size:  # some FUSE file systems report no figures
            raise SifmanError(
                f"{purpose} needs about {in_units(size)}, but {self.root} has {in_units(usage.free)} free", _ELSEWHERE
            )

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A private folder in the store, removed on leaving."""
        with self._writing():
            self._create()
            self._sweep()
            folder = self._layout.tmp / private_name()
            try:
                folder.mkdir()
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def add(self, sif: Path, record: ImageRecord) -> StoredImage:
        """Take a flushed SIF from a workspace. If another writer was first, that one's image stands."""
        draft, target = sif.parent / "image", self._layout.image(record.digest)
        draft.mkdir()
        sif.chmod(sif.stat().st_mode & 0o444)
        sif.rename(draft / SIF)
        write_json(draft / RECORD, record.fields())
        while True:
            try:
                draft.rename(target)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                if winner := self.image(record.digest):
                    return winner
                with suppress(FileNotFoundError):
                    target.rename(sif.parent / private_name("damaged-"))
            else:
                flush_folder(self._layout.images)
                return StoredImage(target / SIF, record)

    def point(self, name: str, platform: str, pointer: Pointer) -> None:
        old = self.name(name, platform)
        if old and old.current.digest == pointer.digest:
            return
        record = NameRecord(name, platform, [*(old.history if old else ()), pointer])
        with self._writing():
            self._create()
            write_json(self._layout.name(name, platform), record.fields(), via=self._layout.tmp)

    def remove_name(self, record: NameRecord) -> None:
        with self._writing():
            self._layout.name(record.name, record.platform).unlink(missing_ok=True)

    def remove_image(self, digest: str) -> None:
        # One rename and no new folder, so that it works on a full disk.
        doomed = self._layout.tmp / private_name()
        with self._writing():
            self._layout.tmp.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                self._layout.image(digest).rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)
            for use in ("found", "started"):
                self._layout.use_marker(digest, use).unlink(missing_ok=True)

    def _create(self) -> None:
        layout = self._layout
        for folder in (layout.tmp, layout.images, layout.names, layout.used):
            folder.mkdir(parents=True, exist_ok=True)
        if not layout.marker.exists():
            write_json(layout.marker, {"format": FORMAT}, via=layout.tmp)

    def _sweep(self) -> None:
        """Remove what killed writers left, once nothing in it has changed for a day."""
        for entry in self._layout.tmp.iterdir():
            if not is_private_name(entry.name):
                continue
            with suppress(OSError):
                changed = max(path.lstat().st_mtime for path in (entry, *entry.glob("*")))
                if time.time() - changed > _ABANDONED_SECONDS:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _record(self, file: Path, read: Callable[[Document], T]) -> T | None:
        data = self._read(file)
        try:
            return None if data is None else read(Document.parse(data, str(file)))
        except SifmanError as error:
            notes.warning("ignored a damaged record: %s", error)
            return None

    def _read(self, file: Path) -> bytes | None:
        with explained(f"read {file}", when_unusable="set SIFMAN_STORE to a folder that you can use"):
            try:
                return file.read_bytes()
            except FileNotFoundError:
                return None

    def _list(self, folder: Path, prefix: str = "") -> list[str]:
        with explained(f"read {folder}"):
            try:
                return sorted(entry for entry in os.listdir(folder) if entry.startswith(prefix))
            except FileNotFoundError:
                return []

    def _writing(self) -> AbstractContextManager[None]:
        return explained(f"write to the store {self.root}", when_unusable=_ELSEWHERE)
