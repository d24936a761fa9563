"""The stores that a user sees, in the order in which they are searched."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from sifman.base.errors import SifmanError, StoreError
from sifman.base.log import logger
from sifman.base.settings import Settings
from sifman.store.layout import MARKER
from sifman.store.privacy import Privacy, can_hold_private_images
from sifman.store.store import NameLookup, Store, StoredImage, Use


class Stores:
    """The writable store, the personal one and the site's. Each is opened when it is first needed."""

    def __init__(self, settings: Settings, personal_root: Path) -> None:
        self._writable_root = settings.store
        self._site_roots = settings.site_stores
        self._personal_root = personal_root

    @cached_property
    def writable(self) -> Store:
        """The store that the setting `store` names, into which images are pulled."""
        is_site = os.path.realpath(self._writable_root) in map(os.path.realpath, self._site_roots)
        return Store(self._writable_root, site=is_site, is_reachable=self._is_writable_reachable)

    @cached_property
    def sites(self) -> list[Store]:
        """The read-only stores that the setting `site_stores` names."""
        roots = {os.path.realpath(root): root for root in self._site_roots}
        roots.pop(os.path.realpath(self._writable_root), None)
        stores = []
        for root in roots.values():
            try:
                stores.append(Store(root, site=True))
            except SifmanError as error:
                logger.warning("skipped a site store: %s", error)
        return stores

    @cached_property
    def common(self) -> list[Store]:
        """The stores that every user of the writable store can read."""
        return [self.writable, *self.sites] if self._is_writable_reachable else self.sites

    @cached_property
    def privacy(self) -> Privacy:
        """The rules for private images among these stores."""
        if self._is_writable_personal or can_hold_private_images(os.path.realpath(self._writable_root)):
            personal = self.writable
        else:
            personal = Store(self._personal_root, is_reachable=not self._home_fault)
        return Privacy(writable=self.writable, personal=personal, common=self.common)

    @cached_property
    def all(self) -> list[Store]:
        """The stores that can be read, in the order in which they are searched."""
        if not self._home_fault:
            return list(dict.fromkeys([self.writable, self.privacy.personal, *self.sites]))
        if not self.common:
            raise StoreError(
                self._home_fault,
                "kinit, if your ticket has expired; or set SIFMAN_STORE to another folder",
                code="home-unreachable",
            )
        return self.common

    @property
    def own(self) -> list[Store]:
        """The stores that this user may change: all but the site's."""
        return [store for store in self.all if store not in self.sites]

    def name(self, name: str, platform: str) -> NameLookup | None:
        """Return the record that prevails for a reference, an archive or a web address."""
        records = ((store, store.names.get(name, platform)) for store in self.all)
        return _prevailing(
            NameLookup(store, record)
            for store, record in records
            if record and self.privacy.is_name_visible(store, record)
        )

    def alias(self, name: str, platform: str) -> NameLookup | None:
        """Return the first store's record of an alias."""
        for store in self.common:
            if record := store.aliases.get(name, platform):
                return NameLookup(store, record, is_alias=True)
        return None

    def names(self, prefix: str = "") -> list[NameLookup]:
        """Return the names that start with `prefix`, sorted, without those that another store overrides."""
        return _one_for_each_name(
            NameLookup(store, record)
            for store in self.all
            for record in store.names.all(prefix)
            if self.privacy.is_name_visible(store, record)
        )

    def aliases(self, prefix: str = "") -> list[NameLookup]:
        """Return the aliases that start with `prefix`, sorted, without those that an earlier store overrides."""
        return _one_for_each_name(
            NameLookup(store, record, is_alias=True) for store in self.common for record in store.aliases.all(prefix)
        )

    def names_and_aliases(self) -> list[NameLookup]:
        """Return all names that count, and then all aliases."""
        return [*self.names(), *self.aliases()]

    def indexed_digest(self, index: str, platform: str) -> str | None:
        """Return the digest of the image that an index has for a platform, if a store has recorded it."""
        return next(filter(None, (store.indexed_digest(index, platform) for store in self.all)), None)

    def built_image(self, store: Store, key: str, platform: str) -> StoredImage | None:
        """Return the image that `store` has recorded under a build key, if a store still has it, and record its use."""
        digest = store.indexed_digest(key, platform)
        return self.image(digest, "found") if digest else None

    def recorded_image(self, digest: str) -> StoredImage | None:
        """Return the first store's image of this digest, whatever the state of its file."""
        return next(filter(None, (store.recorded_image(digest) for store in self.all)), None)

    def image(self, digest: str, use: Use | None = None) -> StoredImage | None:
        """Return the first copy of an image that passes the cheap check. With `use`, record that use of it."""
        copies = (store.use(digest, use) if use else store.image(digest) for store in self.all)
        return next(filter(None, copies), None)

    @cached_property
    def _home_fault(self) -> str | None:
        """Why the personal store cannot be read, as after a Kerberos ticket has expired. Other stores still serve."""
        marker = self._personal_root / MARKER
        try:
            os.stat(marker)
        except FileNotFoundError:
            return None
        except OSError as error:
            logger.debug("the personal store is out of reach: %s", error)
            return f"cannot read {marker}: {error.strerror}"
        return None

    @cached_property
    def _is_writable_personal(self) -> bool:
        return os.path.realpath(self._writable_root) == os.path.realpath(self._personal_root)

    @property
    def _is_writable_reachable(self) -> bool:
        return not (self._is_writable_personal and self._home_fault)


def _prevailing(lookups: Iterable[NameLookup]) -> NameLookup | None:
    """Return the first store's record of a name. If that was only pulled, a site's record outranks it."""
    remaining = iter(lookups)
    first = next(remaining, None)
    if not first or first.store.config.site or not first.record.yields_to_site:
        return first
    return next((lookup for lookup in remaining if lookup.store.config.site), first)


def _one_for_each_name(lookups: Iterable[NameLookup]) -> list[NameLookup]:
    """Return the record that prevails for each name and platform, sorted by those."""
    by_name: dict[tuple[str, str], list[NameLookup]] = {}
    for lookup in lookups:
        by_name.setdefault((lookup.record.name, lookup.record.platform), []).append(lookup)
    return list(filter(None, (_prevailing(by_name[key]) for key in sorted(by_name))))
