"""Names and aliases: small records that point at an image, for each platform, with their history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict

from sifman.store.disk import Disk
from sifman.store.layout import hashed, readable
from sifman.store.records import HistoryEntry, NameRecord

_ENDING = len(f".{hashed()}.json")


class Names:
    def __init__(self, disk: Disk, folder: str, leaving: Callable[[str], None]) -> None:
        """`leaving` is told of an image before a name leaves it."""
        self._disk = disk
        self._folder = folder
        self._leaving = leaving

    def get(self, name: str, platform: str) -> NameRecord | None:
        return self._disk.record(self._file(name, platform), NameRecord.read)

    def all(self, prefix: str = "") -> list[NameRecord]:
        records = (self._disk.record(f"{self._folder}/{entry}", NameRecord.read) for entry in self._entries(prefix))
        return [record for record in records if record and record.name.startswith(prefix)]

    def damaged(self) -> dict[str, str]:
        """Among those that have been read."""
        return {file: cause for file, cause in self._disk.damaged.items() if file.startswith(f"{self._folder}/")}

    def has(self, name: str) -> bool:
        """For any platform, and even if the record is damaged."""
        return any(entry[:-_ENDING] == readable(name) for entry in self._entries(name))

    def has_any(self, prefix: str) -> bool:
        return bool(self._entries(prefix))

    def changing(self, name: str, platform: str) -> AbstractContextManager[None]:
        """To be around a look at a name and the change that follows, so that no step of its history is lost."""
        key = f"name-{hashed(self._folder, name, platform)}"
        return self._disk.changing(self._file(name, platform), key, f"changing {name}")

    def point(self, name: str, platform: str, pointer: HistoryEntry, earlier: Sequence[HistoryEntry] = ()) -> None:
        """`earlier` is the history that the name has in another store."""
        old = self.get(name, platform)
        if old and old.current.digest == pointer.digest:
            return
        if old:
            self._leaving(old.current.digest)
        record = NameRecord(name, platform, [*(old.history if old else earlier), pointer])
        self._disk.write(self._file(name, platform), asdict(record))

    def remove(self, record: NameRecord) -> None:
        self._leaving(record.current.digest)
        self._disk.remove(self._file(record.name, record.platform))

    def _entries(self, prefix: str) -> list[str]:
        return [entry for entry in self._disk.entries(self._folder, readable(prefix)) if entry.endswith(".json")]

    def _file(self, name: str, platform: str) -> str:
        return f"{self._folder}/{readable(name)}.{hashed(name, platform)}.json"
