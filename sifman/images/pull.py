"""Getting an image: from a store if it is there, else from its registry."""

from __future__ import annotations

from contextlib import suppress

from sifman.base import log
from sifman.base.errors import StoreError
from sifman.base.frozen import replace
from sifman.base.oci import Progress, no_progress
from sifman.base.reference import Archive, Reference
from sifman.container.compatibility import Vet, warn_if_incompatible
from sifman.images.resolve import Meaning, Session, not_stored, of_reference
from sifman.store.records import HistoryEntry
from sifman.store.store import Store, StoredImage, Use


def expand_tag_pattern(meaning: Meaning, session: Session) -> Meaning:
    """With a pattern resolved."""
    if isinstance(meaning.source, Reference) and meaning.source.is_pattern:
        from sifman.images.search import newest_match

        return of_reference(newest_match(meaning.source, session), session)
    return meaning


def ensure_pulled(
    meaning: Meaning,
    session: Session,
    progress: Progress | None = None,
    *,
    use: Use = "found",
    share: bool = False,
    vet: Vet = warn_if_incompatible,
) -> StoredImage:
    """The image, with its use recorded. One that a clean-up takes at just that moment is fetched again, and spared."""
    if found := _stored(meaning, session, use, share):
        return found
    progress = progress or no_progress
    store, digest = _fetch(meaning, session, progress, use, share, vet)
    meaning = replace(meaning, digest=digest)
    if found := _stored(meaning, session, use, share):
        return found
    with store.sparing(digest):
        _, digest = _fetch(meaning, session, progress, use, share, vet)
        if found := _stored(replace(meaning, digest=digest), session, use, share):
            return found
    raise StoreError(f"{meaning.name} was removed as soon as it was stored, twice")


def is_shared(meaning: Meaning, session: Session) -> bool:
    """Whether somebody has chosen to share this name, although it needs a login."""
    named, stores = meaning.named, session.stores
    if not named or not (named.is_alias or named.record.current.private):
        return False
    if stores.private is stores.writable:
        image = stores.recorded_image(named.record.current.digest)
        return bool(image and not image.record.private)
    return named.store is stores.writable


def _stored(meaning: Meaning, session: Session, use: Use, share: bool) -> StoredImage | None:
    found = session.stores.image(meaning.digest, use) if meaning.digest else None
    if found and use == "found" and not meaning.named:
        _name_by_digest(found, meaning, session)
    return _shared(found, meaning, session) if found and share else found


def _fetch(
    meaning: Meaning, session: Session, progress: Progress, use: Use, share: bool, vet: Vet
) -> tuple[Store, str]:
    """Where the image went, and its digest."""
    from sifman.images.download import PullOptions, fetch

    source, name, platform = meaning.source, meaning.name, str(session.platform)
    if not source or not name:
        raise not_stored(meaning, session)
    # A repair follows no moved tag.
    source = source.at(meaning.digest) if meaning.digest and isinstance(source, Reference) else source
    fetched = fetch(source, PullOptions(name, session, progress, share or is_shared(meaning, session), vet=vet))
    digest, names = fetched.image.record.digest, fetched.home.names
    fetched.image.store.mark_use(digest, use)
    if meaning.named and meaning.named.is_alias:
        return fetched.home, meaning.named.record.current.digest
    # A clean-up may have taken the name along with the image.
    if meaning.named and isinstance(source, Reference) and meaning.named.store.names.get(name, platform):
        return fetched.home, digest
    try:
        with names.changing(name, platform):
            if isinstance(source, Archive) or not names.get(name, platform):
                names.point(name, platform, HistoryEntry(digest, fetched.resolved, private=fetched.needs_login))
    except StoreError as error:
        if fetched.image.store is fetched.home:
            raise
        log.warning("%s; the name %s is not recorded", error, name)
    return fetched.home, digest


def _name_by_digest(image: StoredImage, meaning: Meaning, session: Session) -> None:
    """A digest finds its image without a name. But ls and rm need one, which a killed pull may not have written."""
    store, source, digest = image.store, meaning.source, image.record.digest
    if isinstance(source, Reference) and source.digest and store not in session.stores.sites:
        with suppress(StoreError):
            if not any(record.current.digest == digest for record in store.names.all(source.repository)):
                pointer = HistoryEntry(digest, source.digest, private=image.record.private)
                store.point(str(source), str(session.platform), pointer)


def _shared(image: StoredImage, meaning: Meaning, session: Session) -> StoredImage:
    from sifman.images.ingest import share

    stores, named = session.stores, meaning.named
    if image.store not in stores.sites:
        image = share(image, stores.writable)
    if named and named.store not in stores.common:
        stores.writable.point(named.record.name, named.record.platform, named.record.current)
    return image
