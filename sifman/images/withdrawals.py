"""Finding out whether an image has been withdrawn in any of the user's stores. Every start asks, so it is cheap."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Optional

from sifman.base.errors import RefusedError, StoreError
from sifman.base.log import logger
from sifman.base.oci import short_digest
from sifman.base.reference import DIGEST
from sifman.base.text import format_list
from sifman.images.provenance import digest_by_place, pinned_origin
from sifman.images.session import Session
from sifman.sif.identity import read_identity
from sifman.store.records import Withdrawal
from sifman.store.store import Store, StoredImage

Marks = Iterable[Optional[str]]
"""What an image can be recognised by: digests, and the UUIDs of SIFs. None stands for a mark that it lacks."""


def reason_of_withdrawal(marks: Marks, session: Session) -> str | None:
    """Return why the image with these marks is withdrawn, or None if it is not."""
    found = _find(marks, session)
    return found[0].reason if found else None


def refuse_withdrawn(marks: Marks, name: str, session: Session) -> None:
    """Raise an error with the reason if the image with these marks is withdrawn. The error calls it `name`."""
    if not (found := _find(marks, session)):
        return
    withdrawal, store = found
    by_whom = f" by {withdrawal.user} on {time.strftime('%Y-%m-%d', time.gmtime(withdrawal.time))}"
    if name not in withdrawal.names and withdrawal.digest not in name:
        name = f"{name} comes from {format_list(withdrawal.names) or short_digest(withdrawal.digest)}, which"
    raise RefusedError(
        f"{name} was withdrawn from {store.root}{by_whom if withdrawal.user else ''}: {withdrawal.reason}",
        "another version; or, if its tag has been fixed, sifman update, which in a project is sifman lock --update",
        code="image-withdrawn",
    )


def marks_of_stored(image: StoredImage) -> Iterator[str | None]:
    """Yield the marks of a stored image, and of the images that it was built on or copied from."""
    record, origin = image.record, pinned_origin(image.record)
    yield record.digest
    yield origin.digest if origin else None
    yield record.build.base_digest if record.build else None
    yield from marks_of_file(image.path)


def marks_of_file(path: Path) -> Iterator[str | None]:
    """Yield the marks by which a file can be told to be a stored image, a copy of one, or built on one."""
    yield digest_by_place(path)
    identity = read_identity(path)
    yield identity.uuid
    yield from DIGEST.findall(identity.made_from or "")


def _find(marks: Marks, session: Session) -> tuple[Withdrawal, Store] | None:
    """Return an image's withdrawal with its store. Unless a store has any withdrawal, no mark is looked at."""
    try:
        stores = session.stores.all
    except StoreError as error:  # an image file runs without any store of the user's
        logger.debug("only the site's withdrawals count: %s", error)
        stores = session.stores.sites
    listings = [(store, files) for store in stores if (files := store.withdrawals.files())]
    if not listings:
        return None
    for mark in filter(None, marks):
        for store, files in listings:
            if mark in files and (withdrawal := store.withdrawals.read(files[mark])):
                return withdrawal, store
    return None
