"""Holds: records by which an alias, a project or a person keeps an image from being removed."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import asdict

from sifman.base.log import logger
from sifman.store.disk import Disk
from sifman.store.layout import HOLDS, digest_in, folder_of, name_hash
from sifman.store.records import Hold, NameRecord


class Holds:
    """The holds in one store.

    A holder is any text that tells one holder from all others, such as "project /home/me/a". It is hashed into the
    name of the hold's file, so a holder's spelling must never change.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def add(self, digest: str, holder: str, reason: str, job: str = "", *, links_in: str = "") -> None:
        """Hold an image, or renew this holder's hold on it. `Hold` says how `job` and `links_in` limit its life."""
        logger.debug("holding %s for %s", digest, holder)
        self._disk.write(_hold_file(digest, holder), asdict(Hold(reason=reason, job=job, links_in=links_in)))

    def release(self, digest: str, holder: str) -> None:
        """Remove this holder's hold on an image, if it has one."""
        logger.debug("releasing the hold of %s on %s", holder, digest)
        self._disk.remove(_hold_file(digest, holder))

    def release_all(self, holder: str, *, keep: Collection[str] = ()) -> int:
        """Remove this holder's holds, except those on the digests in `keep`, and return how many there were."""
        digests = self._held_by(holder).difference(keep)
        for digest in digests:
            self.release(digest, holder)
        return len(digests)

    def on(self, digest: str) -> dict[str, Hold]:
        """Return the holds on an image, keyed by the path of each one's record in the store."""
        return self.all(folder_of(digest)).get(digest, {})

    def all(self, prefix: str = "") -> dict[str, dict[str, Hold]]:
        """Return the holds whose file names start with `prefix`, keyed by digest and then by the record's path.

        A hold that cannot be read counts all the same.
        """
        holds: dict[str, dict[str, Hold]] = {}
        for entry in self._disk.entries(HOLDS, prefix):
            file = f"{HOLDS}/{entry}"
            hold = self._disk.record(file, Hold.read)
            if not hold and file in self._disk.damaged:
                hold = Hold(reason=f"an unreadable hold, {self._disk.root / file}", owner="", time=0)
            digest = digest_in(entry)
            if digest and hold:
                holds.setdefault(digest, {})[file] = hold
        return holds

    def _held_by(self, holder: str) -> set[str]:
        """Return the digests of the images that this holder holds."""
        digests = set()
        for entry in self._disk.entries(HOLDS):
            digest = digest_in(entry)
            if digest and entry == _hold_entry(digest, holder):
                digests.add(digest)
        return digests


def alias_holder(name: str, platform: str) -> str:
    """Return the holder by which an alias holds its image."""
    return f"alias {name} {platform}"


def is_alias_hold(file: str, aliases: Iterable[NameRecord]) -> bool:
    """Return whether `file` is the hold that one of these aliases has on its current image."""
    return any(file == _hold_file(alias.current.digest, alias_holder(alias.name, alias.platform)) for alias in aliases)


def _hold_file(digest: str, holder: str) -> str:
    return f"{HOLDS}/{_hold_entry(digest, holder)}"


def _hold_entry(digest: str, holder: str) -> str:
    return f"{folder_of(digest)}.{name_hash(holder)}.json"
