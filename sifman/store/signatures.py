"""The signatures that have been checked for a store's images, so that no start needs the registry for them."""

from __future__ import annotations

import time
from collections.abc import Container

from sifman.base.log import ignoring
from sifman.base.public_key import PublicKey
from sifman.base.signature import Signature
from sifman.store.disk import Disk
from sifman.store.layout import SIGNATURES, digest_in, folder_of


class Signatures:
    """The signatures in one store, one for each image and key. The image itself may be in another store."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def add(self, digest: str, signature: Signature) -> None:
        """Keep a signature that has been checked for an image."""
        self._disk.write(_file_of(digest, signature.key), signature.fields())

    def get(self, digest: str, key: PublicKey) -> Signature | None:
        """Return the image's signature by this key, if it is kept here."""
        return self._disk.record(_file_of(digest, key), Signature.read)

    def of(self, digest: str) -> list[Signature]:
        """Return all signatures of an image that are kept here."""
        entries = self._disk.entries(SIGNATURES, f"{folder_of(digest)}.")
        return list(filter(None, (self._disk.record(f"{SIGNATURES}/{entry}", Signature.read) for entry in entries)))

    def remove(self, digest: str, key: PublicKey) -> None:
        """Forget the image's signature by this key."""
        self._disk.remove(_file_of(digest, key))

    def remove_stale(self, needed: Container[str], grace: int) -> None:
        """Remove the signatures of all but the `needed` images. A recent one stays, since it comes before its image."""
        for entry in self._disk.entries(SIGNATURES):
            file = self._disk.root / SIGNATURES / entry
            with ignoring(OSError):
                if digest_in(entry) not in needed and time.time() - file.stat().st_mtime > grace:
                    file.unlink()


def _file_of(digest: str, key: PublicKey) -> str:
    return f"{SIGNATURES}/{folder_of(digest)}.{key.fingerprint}.json"
