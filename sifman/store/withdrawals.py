"""Withdrawals: records by which a store forbids its readers to start an image. They outlast the image itself."""

from __future__ import annotations

from dataclasses import asdict

from sifman.store.disk import Disk
from sifman.store.layout import WITHDRAWN, digest_in, folder_of
from sifman.store.records import Withdrawal


class Withdrawals:
    """The withdrawals in one store.

    A file's name has the image's digest and the UUID of its SIF, which copies of that file have too. So one listing of
    the folder answers a start, and the record of that start watches the folder.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def add(self, withdrawal: Withdrawal, uuid: str | None) -> None:
        """Withdraw an image, or replace the reason. `uuid` is that of its SIF, if the store has the file."""
        entry = ".".join(filter(None, (folder_of(withdrawal.digest), uuid, "json")))
        for name in {entry, *self._entries(withdrawal.digest)}:
            self._disk.write(f"{WITHDRAWN}/{name}", asdict(withdrawal))

    def remove(self, digest: str) -> None:
        """Let an image be started again."""
        for entry in self._entries(digest):
            self._disk.remove(f"{WITHDRAWN}/{entry}")

    def files(self) -> dict[str, str]:
        """Return the name of each withdrawal's file, keyed by the image's digest and also by the UUID of its SIF."""
        files: dict[str, str] = {}
        for entry in self._disk.entries(WITHDRAWN):
            if (digest := digest_in(entry)) and entry.endswith(".json"):
                files |= dict.fromkeys([digest, *entry.split(".")[1:-1]], entry)
        return files

    def read(self, entry: str) -> Withdrawal | None:
        """Return the withdrawal in one of those files, or None if it has just been undone.

        One that cannot be read counts all the same.
        """
        file, digest = f"{WITHDRAWN}/{entry}", digest_in(entry)
        withdrawal = self._disk.record(file, Withdrawal.read)
        if not withdrawal and digest and file in self._disk.damaged:
            return Withdrawal(digest=digest, reason=f"the reason in {file} cannot be read", user="", time=0)
        return withdrawal

    def all(self) -> list[Withdrawal]:
        """Return one withdrawal for each withdrawn image, oldest first."""
        withdrawals = filter(None, map(self.read, dict.fromkeys(self.files().values())))
        return sorted({it.digest: it for it in withdrawals}.values(), key=lambda withdrawal: withdrawal.time)

    def _entries(self, digest: str) -> list[str]:
        return self._disk.entries(WITHDRAWN, f"{folder_of(digest)}.")
