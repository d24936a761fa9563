"""Holds: records by which an alias, a project or a person keeps an image from being removed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict

from sifman.store.disk import Disk
from sifman.store.layout import HOLDS, digest_in, folder_of, hashed
from sifman.store.records import Hold, NameRecord


class Holds:
    """A holder is any text that tells one holder from all others, such as "project /home/me/a"."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def add(self, digest: str, holder: str, reason: str, job: str = "") -> None:
        self._disk.write(hold_file(digest, holder), asdict(Hold(reason, job=job)))

    def release(self, digest: str, holder: str) -> None:
        self._disk.remove(hold_file(digest, holder))

    def held_by(self, holder: str) -> set[str]:
        entries = self._disk.entries(HOLDS)
        return {digest for entry in entries if (digest := digest_in(entry)) and entry == _entry(digest, holder)}

    def on(self, digest: str) -> dict[str, Hold]:
        """By file."""
        return self.all(folder_of(digest)).get(digest, {})

    def all(self, prefix: str = "") -> dict[str, dict[str, Hold]]:
        """By image and file. One that cannot be read holds all the same."""
        found: dict[str, dict[str, Hold]] = {}
        for entry in self._disk.entries(HOLDS, prefix):
            file = f"{HOLDS}/{entry}"
            hold = self._disk.record(file, Hold.read)
            if (digest := digest_in(entry)) and (hold or file in self._disk.damaged):
                found.setdefault(digest, {})[file] = hold or Hold(
                    f"an unreadable hold, {self._disk.root / file}", "", 0
                )
        return found


def alias_holder(name: str, platform: str) -> str:
    return f"alias {name} {platform}"


def is_alias_hold(file: str, aliases: Iterable[NameRecord]) -> bool:
    return any(file == hold_file(item.current.digest, alias_holder(item.name, item.platform)) for item in aliases)


def hold_file(digest: str, holder: str) -> str:
    return f"{HOLDS}/{_entry(digest, holder)}"


def _entry(digest: str, holder: str) -> str:
    return f"{folder_of(digest)}.{hashed(holder)}.json"
