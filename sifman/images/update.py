"""Following a tag that has moved, and going back."""

from __future__ import annotations

from typing import Literal

from sifman.base import log
from sifman.base.errors import SifmanError
from sifman.base.frozen import frozen, replace
from sifman.base.oci import Progress, short_digest
from sifman.base.platform import Platform
from sifman.base.reference import Reference
from sifman.images.download import PullOptions, fetch
from sifman.images.pull import ensure_pulled, is_shared
from sifman.images.resolve import Meaning, Session, known_digest, meaning_of, not_stored, parse_source
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.manifests import resolve_platform
from sifman.store.records import HistoryEntry
from sifman.store.store import Store
from sifman.store.stores import NameLookup


@frozen
class Change:
    name: str
    platform: str
    status: Literal["current", "moved", "updated", "rolled back", "failed"]
    old: str
    new: str | None
    error: str | None = None


def update(image: str, *, platform: str | None, check: bool, share: bool, progress: Progress) -> Change:
    session = Session.load(platform)
    meaning = meaning_of(image, session)
    if not meaning.named:
        if meaning.digest:
            raise SifmanError(f"{image} is pinned by digest, so it never moves", "in a project, sifman lock --update")
        raise not_stored(meaning, session)
    if not _is_tag(meaning.named):
        raise SifmanError(
            f"{meaning.name} is not a tag in a registry, so it does not move by itself", "sifman alias set"
        )
    return _update(meaning.named, session, check, share, progress)


def update_all(*, platform: str | None, check: bool, share: bool, progress: Progress) -> list[Change]:
    """The tags in the user's own stores. One that fails does not stop the others."""
    session = Session.load(platform)
    changes = []
    for named in session.stores.names():
        record = named.record
        if (
            named.store in session.stores.sites
            or not _is_tag(named)
            or (platform and record.platform != str(session.platform))
        ):
            continue
        try:
            changes.append(
                _update(named, replace(session, platform=Platform.read(record.platform)), check, share, progress)
            )
        except SifmanError as error:
            log.warning("%s: %s", record.name, error)
            changes.append(Change(record.name, record.platform, "failed", record.current.digest, None, str(error)))
    return changes


def rollback(image: str, *, platform: str | None, progress: Progress) -> Change:
    session = Session.load(platform)
    meaning = meaning_of(image, session)
    named = meaning.named
    if not named:
        raise not_stored(meaning, session)
    record, earlier = named.record, named.record.previous
    if not earlier:
        raise SifmanError(f"{record.name} has no earlier version to go back to")
    source = parse_source(earlier.source) if named.is_alias else meaning.source
    past = replace(named, record=replace(record, history=[earlier]))
    again = Meaning(record.name, source if isinstance(source, Reference) else None, earlier.digest, past)
    ensure_pulled(again, session, progress)
    home = session.stores.writable if named.store in session.stores.sites else named.store
    note_for_everyone(home, record.name)
    pointer = HistoryEntry(earlier.digest, earlier.resolved, "rollback", earlier.source, earlier.private)
    home.point(record.name, record.platform, pointer, record.history, alias=named.is_alias)
    return Change(record.name, record.platform, "rolled back", record.current.digest, earlier.digest)


def note_for_everyone(store: Store, name: str) -> None:
    if store.disk.is_shared or store.config.site:
        log.warning("this changes %s for everyone who uses the store %s", name, store.root)


def _is_tag(named: NameLookup) -> bool:
    source = None if named.is_alias else parse_source(named.record.name)
    return isinstance(source, Reference) and not source.digest


def _update(named: NameLookup, session: Session, check: bool, share: bool, progress: Progress) -> Change:
    record, reference = named.record, parse_source(named.record.name)
    assert isinstance(reference, Reference)
    old = record.current.digest

    def look(repository: Repository) -> str:
        top = repository.digest(reference.version)
        if top == record.current.resolved:
            return old
        return known_digest(top, session) or resolve_platform(repository, record.name, top, session.platform).digest

    if check:
        new = with_repository(reference, session.settings, look)
        return Change(record.name, record.platform, "current" if new == old else "moved", old, new)
    share = share or is_shared(Meaning(record.name, named=named), session)
    fetched = fetch(reference, PullOptions(record.name, session, progress, share))
    new = fetched.image.record.digest
    if new == old:
        return Change(record.name, record.platform, "current", old, new)
    if named.store is session.stores.writable and fetched.home is not named.store:
        raise SifmanError(
            f"the new {record.name} needs a login, and its name is in a shared store", "sifman update --share"
        )
    note_for_everyone(fetched.home, record.name)
    fetched.image.store.mark_use(new, "found")
    pointer = HistoryEntry(new, fetched.resolved, "update", private=fetched.needs_login)
    fetched.home.point(record.name, record.platform, pointer, record.history)
    log.info("the old image %s stays for the jobs that use it; sifman rollback returns to it", short_digest(old))
    return Change(record.name, record.platform, "updated", old, new)
