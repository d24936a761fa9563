"""Removing names from a store, and the images that have no other name."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.images.job_holds import release_ended_jobs
from sifman.images.link_holds import release_unlinked
from sifman.images.resolve import resolve
from sifman.images.resolved import ByAlias, ByDigest, ById, ByPattern, ResolvedImage, not_stored
from sifman.images.session import Session
from sifman.images.user_packages import say_where_packages_stay
from sifman.store import cleanup
from sifman.store.cleanup import GcCandidate
from sifman.store.holds import is_alias_hold
from sifman.store.orphans import remove_orphans
from sifman.store.store import NameLookup, Store


@dataclass(frozen=True)
class Removal:
    """What `rm` has removed."""

    names: tuple[str, ...]
    digests: tuple[str, ...]
    """The images that went with the names: those that no other name points at."""
    freed: int
    """The size of those images in bytes."""


def remove_each(
    images: Sequence[str], session: Session, *, all_platforms: bool, force: bool
) -> Iterator[tuple[str, Removal]]:
    """Remove the images in turn, and yield each with its result. A store's names are read only once."""
    release_ended_jobs(session)
    release_unlinked(session)
    inventories = [_Inventory(store) for store in session.stores.all]
    try:
        for image in images:
            resolved = resolve(image, session, match_stored=False)
            selection = _select(resolved, session, inventories, all_platforms=all_platforms)
            removal = _remove(image, selection, force=force)
            selection.inventory.forget(selection.names, removal.digests)
            say_where_packages_stay(removal.digests, session)
            yield image, removal
    finally:
        for inventory in inventories:
            if inventory.has_changed:
                remove_orphans(inventory.store)


class _Inventory:
    """The names and images of a store: read when first needed, and then kept in step with our own removals."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.has_changed = False

    @cached_property
    def names(self) -> list[NameLookup]:
        return self.store.names_and_aliases()

    @cached_property
    def digests(self) -> set[str]:
        return set(self.store.digests())

    def names_except(self, removed: Sequence[NameLookup]) -> list[NameLookup]:
        identities = set(map(id, removed))
        return [name for name in self.names if id(name) not in identities]

    def forget(self, names: Sequence[NameLookup], digests: Sequence[str]) -> None:
        self.names = self.names_except(names)
        self.digests -= set(digests)
        self.has_changed = True


@dataclass(frozen=True)
class _Selection:
    """What one IMAGE selects in one store: the names that go, and the images that are then without a name."""

    inventory: _Inventory
    names: Sequence[NameLookup]
    digests: set[str]


def _select(
    image: ResolvedImage, session: Session, inventories: Sequence[_Inventory], *, all_platforms: bool
) -> _Selection:
    """Return the selection in the first store that has the image."""
    if isinstance(image, ByPattern):
        raise SifmanError(f"{image.name} is a pattern, and rm takes exact names", "sifman ls", code="pattern-refused")
    for inventory in inventories:
        store = inventory.store
        names = [name for name in inventory.names if _is_meant(name, image)]
        if isinstance(image, ById):
            if not names and image.digest not in inventory.digests:
                continue
        else:
            names = [name for name in names if all_platforms or name.record.platform == str(session.platform)]
            if not names or not session.stores.privacy.is_name_visible(store, names[0].record):
                continue
        if store in session.stores.sites:
            raise SifmanError(
                f"{image.name or image.digest} is in the site's store {store.root}, which is read-only",
                code="read-only-store",
            )
        # When a tag goes, an alias keeps the image by its hold, whose message then says so.
        others = [name for name in inventory.names_except(names) if isinstance(image, ByAlias) or not name.is_alias]
        digests = {name.digest for name in names} - {name.digest for name in others}
        if isinstance(image, ById):
            digests.add(image.digest)
        return _Selection(inventory, names, digests & inventory.digests)
    raise not_stored(image, session)


def _is_meant(name: NameLookup, image: ResolvedImage) -> bool:
    """Return whether a recorded name goes when `image` is removed."""
    record = name.record
    if isinstance(image, ById):  # an alias that can fetch its image again outlasts it
        return name.digest == image.digest and not (name.is_alias and record.current.source)
    if name.is_alias != isinstance(image, ByAlias):
        return False
    if record.name == image.name:
        return True
    if not isinstance(image, ByDigest):
        return False
    repository = image.reference.repository
    is_same_repository = record.name.startswith((f"{repository}:", f"{repository}@"))
    return is_same_repository and image.reference.digest in (record.current.digest, record.current.resolved)


def _remove(image: str, selection: _Selection, *, force: bool) -> Removal:
    store, names, digests = selection.inventory.store, selection.names, selection.digests
    with ExitStack() as leases:
        for digest in sorted(digests):
            leases.enter_context(store.removing(digest))
        if store.config.site and names and digests and not force:
            logger.info("the image stays until sifman gc takes it: this store's readers cannot record their use")
            digests = set()
        if not force:
            _require_unused(image, store, names, digests)
        freed = sum(stored.record.size for digest in digests if (stored := store.recorded_image(digest)))
        for name in names:
            store.remove_name(name.record, alias=name.is_alias)
        for digest in digests:
            store.remove_image(digest)
    return Removal(
        names=tuple(sorted({name.record.name for name in names})),
        digests=tuple(sorted(digests)),
        freed=freed,
    )


def _require_unused(image: str, store: Store, names: Sequence[NameLookup], digests: set[str]) -> None:
    """Refuse to remove an image that a job may be reading, or that anything but the aliases in `names` holds."""
    aliases = [name.record for name in names if name.is_alias]
    hint = f"sifman rm --force {image}"
    for digest in digests:
        holds = [hold for file, hold in store.holds.on(digest).items() if not is_alias_hold(file, aliases)]
        if reason := cleanup.why_held(holds):
            raise SifmanError(f"{image} {reason}", hint, code="image-held")
        uses = store.uses(digest, fresh=True)
        candidate = GcCandidate(digest=digest, size=0, stored=0, names=(), holds=holds, uses=uses)
        if reason := cleanup.why_may_be_running(candidate, store.config, time.time()):
            raise SifmanError(f"{image} {reason}", hint, code="image-in-use")
