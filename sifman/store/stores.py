"""The stores that a user sees, in the order in which they are searched."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sifman.base import log
from sifman.base.errors import SifmanError, StoreError
from sifman.base.folders import personal_folder
from sifman.base.frozen import frozen
from sifman.base.settings import Settings
from sifman.store.layout import MARKER
from sifman.store.records import NameRecord
from sifman.store.store import Store, StoredImage, Use


@frozen
class NameLookup:
    """A name or an alias, and where it is recorded."""

    store: Store
    record: NameRecord
    is_alias: bool = False


class Stores:
    def __init__(self, settings: Settings) -> None:
        own, sites = os.path.realpath(settings.store), {os.path.realpath(root): root for root in settings.site_stores}
        personal = os.path.realpath(personal_folder())
        # A home is closed once a Kerberos ticket has expired. The images of other stores, and files, must still run.
        self._home_fault = _why_unreachable(personal_folder())
        is_reachable = own != personal or not self._home_fault
        self.writable = Store(settings.store, site=own in sites, is_reachable=is_reachable)
        self.private = self.writable
        """Where images that need a login go."""
        if own != personal and not _is_closed(own):
            self.private = Store(personal_folder(), is_reachable=not self._home_fault)
        self.sites: list[Store] = []
        for root in (root for real, root in sites.items() if real != own):
            try:
                self.sites.append(Store(root, site=True))
            except SifmanError as error:
                log.warning("skipped a site store: %s", error)
        self.common = [self.writable, *self.sites] if is_reachable else self.sites
        """Those whose images all who use the writable store can read."""

    @cached_property
    def all(self) -> list[Store]:
        """The stores that can be read, in the order in which they are searched."""
        if not self._home_fault:
            return list(dict.fromkeys([self.writable, self.private, *self.sites]))
        if not self.common:
            raise StoreError(
                self._home_fault, "kinit, if your ticket has expired; or set SIFMAN_STORE to another folder"
            )
        return self.common

    def name(self, name: str, platform: str) -> NameLookup | None:
        records = ((store, store.names.get(name, platform)) for store in self.all)
        return next((NameLookup(store, item) for store, item in records if item and self._shows(store, item)), None)

    def alias(self, name: str, platform: str) -> NameLookup | None:
        records = ((store, store.aliases.get(name, platform)) for store in self.common)
        return next((NameLookup(store, item, is_alias=True) for store, item in records if item), None)

    def names(self, prefix: str = "") -> list[NameLookup]:
        """Without those that an earlier store overrides."""
        found = (NameLookup(store, item) for store in self.all for item in store.names.all(prefix))
        return _first_of_each([named for named in found if self._shows(named.store, named.record)])

    def aliases(self, prefix: str = "") -> list[NameLookup]:
        return _first_of_each(
            [NameLookup(store, item, True) for store in self.common for item in store.aliases.all(prefix)]
        )

    def indexed_digest(self, index: str, platform: str) -> str | None:
        return next(filter(None, (store.indexed_digest(index, platform) for store in self.all)), None)

    def recorded_image(self, digest: str) -> StoredImage | None:
        return next(filter(None, (store.recorded_image(digest) for store in self.all)), None)

    def image(self, digest: str, use: Use | None = None) -> StoredImage | None:
        found = (store.use(digest, use) if use else store.image(digest) for store in self.all)
        return next(filter(None, found), None)

    def _shows(self, store: Store, record: NameRecord) -> bool:
        """Beside another store, the personal one counts only for what could not go there."""
        return store in self.common or record.current.private


def _first_of_each(found: list[NameLookup]) -> list[NameLookup]:
    unique = {(named.record.name, named.record.platform): named for named in reversed(found)}
    return [unique[key] for key in sorted(unique)]


def _why_unreachable(root: Path) -> str | None:
    try:
        os.stat(root / MARKER)
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot read {root / MARKER}: {error.strerror}"
    return None


def _is_closed(root: str) -> bool:
    """A store that only its owner can enter is as good as the personal one."""
    with suppress(OSError):
        status = os.stat(root)
        return status.st_uid == os.getuid() and not status.st_mode & 0o077
    return False
