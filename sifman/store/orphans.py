"""Removing the small files that refer to images which are gone."""

from __future__ import annotations

import time
from contextlib import suppress

from sifman.base.log import ignoring, logger
from sifman.store.layout import INDEXES, LEASES, USED, digest_in
from sifman.store.records import read_index
from sifman.store.store import Store

_ORPHAN_SECONDS = 3600
"""A younger use marker may belong to an image that is being stored just now."""


def remove_orphans(store: Store) -> None:
    """Remove empty lease folders, and the use markers and index records of images that the store no longer has."""
    digests = set(store.digests())
    for key in store.disk.entries(LEASES):
        with suppress(OSError):  # a lease that somebody has is not empty
            store.disk.lease_folder(key).rmdir()  # release 0.1.0 would wait for an empty one on BeeGFS
    for entry in store.disk.entries(USED):
        with ignoring(OSError):
            marker = store.root / USED / entry
            if digest_in(entry) not in digests and time.time() - marker.stat().st_mtime > _ORPHAN_SECONDS:
                marker.unlink()
                logger.debug("removed %s, whose image is gone", marker)
    for entry in store.disk.entries(INDEXES):
        file = f"{INDEXES}/{entry}"
        digest = store.disk.record(file, read_index)
        if not digest or (digest not in digests and not store.has_folder(digest)):
            store.disk.remove(file)
