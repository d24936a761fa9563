"""Removing from the store: one image by name, or all that nobody needs any more."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property

from sifman.base import log
from sifman.base.errors import SifmanError
from sifman.base.frozen import frozen
from sifman.base.reference import Reference
from sifman.base.text import format_list
from sifman.images.job_holds import release_ended_jobs
from sifman.images.resolve import Meaning, Session, meaning_of, not_stored
from sifman.images.scratch import abandoned_scratch
from sifman.store import cleanup, workspaces
from sifman.store.cleanup import GcCandidate
from sifman.store.holds import is_alias_hold
from sifman.store.layout import INDEXES, LEASES, USED, digest_in
from sifman.store.records import read_index
from sifman.store.store import Store
from sifman.store.stores import NameLookup

_ORPHAN_SECONDS = 3600


@dataclass(frozen=True)
class Removal:
    names: tuple[str, ...]
    digests: tuple[str, ...]
    """The images that went with them: those that no other name points at."""
    freed: int


@frozen
class GcDecision:
    digest: str
    names: Sequence[str]
    size: int
    reason: str | None
    """Why it stays."""


@frozen
class GcResult:
    removed: Sequence[GcDecision]
    kept: Sequence[GcDecision]
    leftovers: int
    """Bytes that dead writers had left."""
    freed: int


def rm(image: str, *, platform: str | None = None, force: bool = False) -> Removal:
    """Remove a name (for all platforms, unless one is given), and its image if it has no other name.

    An ID removes the image with all its names. An image that is held, or that a job may be reading, needs `force`.
    """
    ((_, removal),) = remove_each([image], platform=platform, force=force)
    return removal


def remove_each(images: Sequence[str], *, platform: str | None, force: bool) -> Iterator[tuple[str, Removal]]:
    """Remove the images in turn, as `rm` does, and yield each with its result. A store's names are read once."""
    session = Session.load(platform)
    release_ended_jobs(session.stores)
    inventories = [_Inventory(store) for store in session.stores.all]
    try:
        for image in images:
            meaning = meaning_of(image, session, stored_match=False)
            inventory, doomed, digests = _doomed(meaning, session, inventories, all_platforms=platform is None)
            removal = _remove(image, inventory.store, doomed, digests, force=force)
            inventory.forget(doomed, removal.digests)
            yield image, removal
    finally:
        for inventory in inventories:
            if inventory.has_changed:
                _forget(inventory.store)


class _Inventory:
    """The names and images of a store: read when first needed, and then kept in step with our own removals."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.has_changed = False

    @cached_property
    def names(self) -> list[NameLookup]:
        tags = [NameLookup(self.store, record) for record in self.store.names.all()]
        return tags + [NameLookup(self.store, record, is_alias=True) for record in self.store.aliases.all()]

    @cached_property
    def digests(self) -> set[str]:
        return set(self.store.digests())

    def without(self, doomed: Sequence[NameLookup]) -> list[NameLookup]:
        gone = set(map(id, doomed))
        return [named for named in self.names if id(named) not in gone]

    def forget(self, doomed: Sequence[NameLookup], digests: Sequence[str]) -> None:
        self.names = self.without(doomed)
        self.digests -= set(digests)
        self.has_changed = True


def _remove(image: str, store: Store, doomed: Sequence[NameLookup], digests: set[str], *, force: bool) -> Removal:
    with ExitStack() as claims:
        for digest in sorted(digests):
            claims.enter_context(store.removing(digest))
        if store.config.site and doomed and digests and not force:
            log.info("the image stays until sifman gc takes it: this store's readers cannot record their use")
            digests = set()
        if not force:
            _require_idle(image, store, doomed, digests)
        freed = sum(found.record.size for digest in digests if (found := store.recorded_image(digest)))
        for named in doomed:
            store.remove_name(named.record, alias=named.is_alias)
        for digest in digests:
            store.remove_image(digest)
    return Removal(tuple(sorted({named.record.name for named in doomed})), tuple(sorted(digests)), freed)


def gc(
    *, unused_for: int | None = None, max_size: int | None = None, dry_run: bool = False, force: bool = False
) -> GcResult:
    session = Session.load()
    store = session.stores.writable
    release_ended_jobs(session.stores)
    dead = [*workspaces.leftovers(store.disk, kept=True), *abandoned_scratch(session)]
    leftovers = {path: workspaces.size_of(path) for path in dead}
    for path in () if dry_run else leftovers:  # first, because on a full disk it makes room for the rest
        workspaces.discard(path)

    names: dict[str, list[str]] = {}
    for record in store.names.all():
        names.setdefault(record.current.digest, []).append(record.name)
    if store.config.site and (damaged := store.names.damaged()):
        raise SifmanError(
            f"cannot tell which images have a name: {format_list(list(damaged.values()), 2)}", "sifman verify"
        )
    holds = store.holds.all()
    images = [
        GcCandidate(
            digest,
            item.record.size,
            item.record.stored,
            names.get(digest, ()),
            [*holds.get(digest, {}).values()],
            store.uses(digest),
        )
        for digest in store.digests()
        if (item := store.recorded_image(digest))
    ]
    verdicts = []
    for image, reason in cleanup.plan(
        images, store.config, time.time(), unused_for=unused_for, max_size=max_size, force=force
    ):
        if not reason and not dry_run:
            reason = _collect(store, image)
        verdicts.append(GcDecision(image.digest, sorted(set(image.names)), image.size, reason))
    removed, kept = [item for item in verdicts if not item.reason], [item for item in verdicts if item.reason]
    if not dry_run:
        _forget(store)
    return GcResult(
        removed, kept, sum(leftovers.values()), sum(leftovers.values()) + sum(item.size for item in removed)
    )


def _collect(store: Store, image: GcCandidate) -> str | None:
    with store.removing(image.digest):
        was_used = store.uses(image.digest, fresh=True) != image.uses
        if was_used or store.holds.on(image.digest) or store.is_spared(image.digest):
            return "was taken into use during the clean-up"
        for name in set(image.names):
            for record in store.names.all(name):
                if record.current.digest == image.digest:
                    store.remove_name(record)
        store.remove_image(image.digest)
    return None


def _doomed(
    meaning: Meaning, session: Session, inventories: Sequence[_Inventory], *, all_platforms: bool
) -> tuple[_Inventory, list[NameLookup], set[str]]:
    """The store to remove from, the names that go, and the images that are then without one."""
    stores, source = session.stores, meaning.source
    if isinstance(source, Reference) and source.is_pattern:
        raise SifmanError(f"{source} is a pattern, and rm takes exact names", "sifman ls")
    for inventory in inventories:
        store = inventory.store
        doomed = [named for named in inventory.names if _answers_to(named, meaning)]
        if meaning.name and not all_platforms:
            doomed = [named for named in doomed if named.record.platform == str(session.platform)]
        by_id = {meaning.digest} & inventory.digests if meaning.digest and not meaning.name else set()
        if (not doomed and not by_id) or (
            meaning.name and store not in stores.common and not doomed[0].record.current.private
        ):
            continue
        if store in stores.sites:
            raise SifmanError(
                f"{meaning.name or meaning.digest} is in the site's store {store.root}, which is read-only"
            )
        # An alias keeps the image by its hold, which says so.
        aliases_count = meaning.named and meaning.named.is_alias
        kept = {item.record.current.digest for item in inventory.without(doomed) if aliases_count or not item.is_alias}
        return inventory, doomed, ({named.record.current.digest for named in doomed} - kept | by_id) & inventory.digests
    raise not_stored(meaning, session)


def _answers_to(named: NameLookup, meaning: Meaning) -> bool:
    record, source = named.record, meaning.source
    if not meaning.name:  # an alias that can fetch its image again outlasts it
        return record.current.digest == meaning.digest and not (named.is_alias and record.current.source)
    if named.is_alias != bool(meaning.named and meaning.named.is_alias):
        return False
    if record.name == meaning.name or named.is_alias or not isinstance(source, Reference):
        return record.name == meaning.name
    same_repository = record.name.startswith((f"{source.repository}:", f"{source.repository}@"))
    return same_repository and source.digest in (record.current.digest, record.current.resolved)


def _require_idle(image: str, store: Store, doomed: Sequence[NameLookup], digests: set[str]) -> None:
    going = [named.record for named in doomed if named.is_alias]
    for digest in digests:
        holds = [hold for file, hold in store.holds.on(digest).items() if not is_alias_hold(file, going)]
        standing = GcCandidate(digest, 0, 0, (), holds, store.uses(digest, fresh=True))
        if reason := cleanup.held(holds) or cleanup.may_be_running(standing, store.config, time.time()):
            raise SifmanError(f"{image} {reason}", f"sifman rm --force {image}")


def _forget(store: Store) -> None:
    """Remove the small files about images that are gone."""
    present = set(store.digests())
    for key in store.disk.entries(LEASES):
        with suppress(OSError):
            store.disk.lease_folder(key).rmdir()  # an empty one, which release 0.1.0 would wait for on BeeGFS
    for entry in store.disk.entries(USED):
        with suppress(OSError):
            marker, digest = store.root / USED / entry, digest_in(entry)
            if digest not in present and time.time() - marker.stat().st_mtime > _ORPHAN_SECONDS:
                marker.unlink()
    for file in (f"{INDEXES}/{entry}" for entry in store.disk.entries(INDEXES)):
        digest = store.disk.record(file, read_index)
        if not digest or (digest not in present and not store.has_folder(digest)):
            store.disk.remove(file)
