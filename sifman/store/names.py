"""Names and aliases: small records that point at an image, for each platform, with their history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict

from sifman.base.log import logger
from sifman.store.disk import Disk
from sifman.store.layout import name_hash, readable_name
from sifman.store.records import HistoryEntry, NameRecord

_SUFFIX_LENGTH = len(f".{name_hash()}.json")


class Names:
    """The records in one folder of a store: either its names or its aliases.

    `on_unname` is called with an image's digest just before a name stops pointing at it.
    """

    def __init__(self, disk: Disk, folder: str, on_unname: Callable[[str], None]) -> None:
        self._disk = disk
        self._folder = folder
        self._on_unname = on_unname

    def get(self, name: str, platform: str) -> NameRecord | None:
        """Return the record of a name for a platform, or None if it is missing or damaged."""
        return self._disk.record(self._file(name, platform), NameRecord.read)

    def all(self, prefix: str = "") -> list[NameRecord]:
        """Return the records, for every platform, of the names that start with `prefix`."""
        records = (self._disk.record(f"{self._folder}/{entry}", NameRecord.read) for entry in self._entries(prefix))
        return [record for record in records if record and record.name.startswith(prefix)]

    def damaged(self) -> dict[str, str]:
        """Return why each damaged record is so, keyed by its path. Only records that have been read are known."""
        return {file: cause for file, cause in self._disk.damaged.items() if file.startswith(f"{self._folder}/")}

    def has(self, name: str) -> bool:
        """Return whether the name has a record for any platform, even a damaged one."""
        return any(entry[:-_SUFFIX_LENGTH] == readable_name(name) for entry in self._entries(name))

    def has_any(self, prefix: str) -> bool:
        """Return whether any name that starts with `prefix` has a record, even a damaged one."""
        return bool(self._entries(prefix))

    def changing(self, name: str, platform: str) -> AbstractContextManager[None]:
        """Return the lease under which to read a name and then change it, so that no step of its history is lost."""
        key = f"name-{name_hash(self._folder, name, platform)}"
        return self._disk.changing(self._file(name, platform), key, f"changing {name}")

    def point(self, name: str, platform: str, entry: HistoryEntry, earlier: Sequence[HistoryEntry] = ()) -> None:
        """Point a name at the image of `entry`, unless it points there already. The caller holds `changing`.

        `earlier` is the history that the name has in another store. A record that is new here starts with it, and
        one that has yielded to that store's goes on with it.
        """
        old = self.get(name, platform)
        if old and old.yields_to_site and earlier and earlier[-1] not in old.history:
            self._on_unname(old.current.digest)
            earlier = [*old.history, *earlier]
            old = None
        if old and old.current.digest == entry.digest:
            logger.debug("%s for %s points at %s already", name, platform, entry.digest)
            return
        logger.debug("pointing %s for %s at %s (%s)", name, platform, entry.digest, entry.action)
        if old:
            self._on_unname(old.current.digest)
        history = old.history if old else earlier
        record = NameRecord(name=name, platform=platform, history=[*history, entry])
        self._disk.write(self._file(name, platform), asdict(record))

    def remove(self, record: NameRecord) -> None:
        """Remove a name with its history. The caller holds `changing`."""
        logger.debug("removing the name %s for %s from %s", record.name, record.platform, record.current.digest)
        self._on_unname(record.current.digest)
        self._disk.remove(self._file(record.name, record.platform))

    def _entries(self, prefix: str) -> list[str]:
        return [entry for entry in self._disk.entries(self._folder, readable_name(prefix)) if entry.endswith(".json")]

    def _file(self, name: str, platform: str) -> str:
        return f"{self._folder}/{readable_name(name)}.{name_hash(name, platform)}.json"
