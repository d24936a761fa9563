"""Setting up a store for a group or a site, and showing the stores in use."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from sifman.images.session import Session
from sifman.store.layout import MARKER
from sifman.store.permissions import create_with_permissions, warn_of_closed_parent
from sifman.store.records import StoreConfig
from sifman.store.store import Store


@dataclass(frozen=True)
class StoreSummary:
    """One store as `sifman store` shows it. The field names are those of its JSON."""

    path: Path
    kind: str
    """One of "personal", "group" and "site"."""
    writable: bool
    images: int
    size: int
    quota: int | None
    grace: int


def list_stores(session: Session) -> list[StoreSummary]:
    """Return a summary of each store in use, in the order in which they are searched."""
    stores = session.stores
    return [_summarise(store, writable=store not in stores.sites) for store in stores.all]


def init_store(
    folder: str,
    *,
    group: str | None,
    site: bool,
    quota: int | None,
    grace: int | None,
    reuse: bool | None,
) -> StoreSummary:
    """Make a store or change one, and return its summary. What is not given stays as it is.

    `create_with_permissions` explains `group` and `site`.
    """
    root = Path(os.path.abspath(folder))
    store = Store(root)
    create_with_permissions(store, group=group, site=site)
    with store.disk.changing(MARKER, "rules", "changing the store's rules"):
        old = store.disk.read_config()  # read again, now that nobody else can change it
        config = StoreConfig(
            quota=old.quota if quota is None else quota,
            grace=old.grace if grace is None else grace,
            site=old.site or site,
            reuse=old.reuse if reuse is None else reuse,
        )
        store.disk.write_config(config)
    warn_of_closed_parent(root)
    return _summarise(Store(root), writable=True)


def _summarise(store: Store, *, writable: bool) -> StoreSummary:
    return StoreSummary(
        path=store.root,
        kind=_kind_of(store),
        writable=writable,
        images=len(store.digests()),
        size=store.size(),
        quota=store.config.quota or None,
        grace=store.config.grace,
    )


def _kind_of(store: Store) -> str:
    if store.config.site:
        return "site"
    return "group" if store.disk.is_shared else "personal"
