"""Following a tag that has moved, and going back to the image that a name had before."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import short_digest
from sifman.base.platform import Platform
from sifman.base.reference import Reference, reference_in
from sifman.images.aliases import warn_if_others_are_affected
from sifman.images.pull import PullOptions, ensure_pulled, fetch
from sifman.images.resolve import resolve, stored_digest
from sifman.images.resolved import ByAlias, ById, ByTag, ResolvedImage, lookup_of, not_stored, require_lookup
from sifman.images.session import Session
from sifman.images.user_packages import warn_of_packages_left_behind
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.manifests import resolve_platform
from sifman.store.records import HistoryEntry
from sifman.store.store import NameLookup

Status = Literal["current", "moved", "updated", "rolled back", "failed"]


@dataclass(frozen=True)
class NameChange:
    """What has become of one name. `update --json` and `rollback --json` print these fields."""

    name: str
    platform: str
    status: Status
    old: str
    new: str | None
    error: str | None = None


def update_tag(image: str, session: Session, options: PullOptions, *, check: bool) -> NameChange:
    """Point a stored tag at the image that its registry has now. With `check`, only tell whether it has moved."""
    resolved = resolve(image, session)
    lookup = lookup_of(resolved)
    if isinstance(resolved, ByTag) and lookup:
        return _update(resolved.reference, lookup, session, options, check=check)
    if lookup:
        raise SifmanError(
            f"{resolved.name} is not a tag in a registry, so it does not move by itself",
            "sifman alias set",
            code="not-a-tag",
        )
    if resolved.digest:
        raise SifmanError(
            f"{image} is pinned by digest, so it never moves", "in a project, sifman lock --update", code="not-a-tag"
        )
    raise not_stored(resolved, session)


def update_all(session: Session, options: PullOptions, *, all_platforms: bool, check: bool) -> list[NameChange]:
    """Update every tag in the user's own stores. One that fails does not stop the others."""
    changes = []
    for lookup in session.stores.names():
        record, reference = lookup.record, reference_in(lookup.record.name)
        if lookup.store in session.stores.sites or not reference or reference.digest:
            continue
        if not all_platforms and record.platform != str(session.platform):
            continue
        try:
            tag_session = session.for_platform(Platform.read(record.platform))
            changes.append(_update(reference, lookup, tag_session, options, check=check))
        except SifmanError as error:
            logger.warning("%s: %s", record.name, error)
            changes.append(_change(lookup, "failed", None, error=str(error)))
    return changes


def roll_back(image: str, session: Session, options: PullOptions) -> NameChange:
    """Return a tag or an alias to the image that it had before, which is pulled again if need be."""
    resolved = resolve(image, session)
    lookup = require_lookup(resolved, session)
    record, earlier = lookup.record, lookup.record.previous
    if not earlier:
        raise SifmanError(f"{record.name} has no earlier version to go back to", code="no-earlier-version")
    ensure_pulled(_as_it_was(resolved, lookup, earlier), session, options, digest=earlier.digest)

    store = session.stores.writable if lookup.store in session.stores.sites else lookup.store
    warn_if_others_are_affected(store, record.name)
    entry = HistoryEntry(
        digest=earlier.digest,
        resolved=earlier.resolved,
        action="rollback",
        source=earlier.source,
        origin=earlier.origin,
        private=earlier.private,
    )
    store.point(record.name, record.platform, entry, record.history, alias=lookup.is_alias)
    warn_of_packages_left_behind(record.name, lookup.digest, session)
    return _change(lookup, "rolled back", earlier.digest)


def _as_it_was(image: ResolvedImage, lookup: NameLookup, earlier: HistoryEntry) -> ResolvedImage:
    """Return what the name would have resolved to at an earlier step of its history."""
    past = replace(lookup, record=replace(lookup.record, history=[earlier]))
    if isinstance(image, ByAlias):
        return ByAlias(past, reference_in(earlier.source))
    if isinstance(image, ByTag):
        return ByTag(image.reference, past)
    return ById(earlier.digest)  # an archive has been overwritten since, so only the store can have it


def _update(
    reference: Reference, lookup: NameLookup, session: Session, options: PullOptions, *, check: bool
) -> NameChange:
    record, privacy = lookup.record, session.stores.privacy
    if check:
        new = _digest_in_registry(reference, lookup, session)
        return _change(lookup, "current" if new == lookup.digest else "moved", new)

    options = replace(options, share=options.share or privacy.was_shared(lookup))
    fetched = fetch(reference, record.name, session, options)
    new = fetched.image.record.digest
    if new == lookup.digest:
        return _change(lookup, "current", new)
    privacy.require_same_readers(lookup, fetched.destination_store)
    warn_if_others_are_affected(fetched.destination_store, record.name)
    fetched.image.store.mark_use(new, "found")
    entry = HistoryEntry(digest=new, resolved=fetched.root_digest, action="update", private=fetched.needs_login)
    fetched.destination_store.point(record.name, record.platform, entry, record.history)
    logger.info(
        "the old image %s stays for the jobs that use it; sifman rollback returns to it", short_digest(lookup.digest)
    )
    warn_of_packages_left_behind(record.name, lookup.digest, session)
    return _change(lookup, "updated", new)


def _digest_in_registry(reference: Reference, lookup: NameLookup, session: Session) -> str:
    """Return the digest of the image that a tag has now, with as few requests as can be."""

    def ask(repository: Repository) -> str:
        root_digest = repository.digest(reference.version)
        if root_digest == lookup.record.current.resolved:
            return lookup.digest
        return (
            stored_digest(root_digest, session)
            or resolve_platform(repository, lookup.record.name, root_digest, session.platform).digest
        )

    return with_repository(reference, session.settings, session.environ, ask)


def _change(lookup: NameLookup, status: Status, new: str | None, *, error: str | None = None) -> NameChange:
    record = lookup.record
    return NameChange(
        name=record.name, platform=record.platform, status=status, old=lookup.digest, new=new, error=error
    )
