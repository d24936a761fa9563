"""Aliases: names of a team's own, such as ml/production, each pinned to one image."""

from __future__ import annotations

from datetime import datetime

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.frozen import frozen
from sifman.base.oci import Progress
from sifman.base.reference import Reference
from sifman.base.text import excerpt
from sifman.images.ingest import share as share_image
from sifman.images.listing import moment
from sifman.images.pull import ensure_pulled, expand_tag_pattern
from sifman.images.resolve import Session, alias_name, meaning_of, not_stored, parse_source
from sifman.images.update import note_for_everyone
from sifman.store.records import HistoryEntry, NameRecord
from sifman.store.store import StoredImage


@frozen
class Step:
    """What a name meant from some moment on."""

    name: str
    platform: str
    digest: str
    action: str
    source: str | None
    user: str
    time: datetime


def require_alias_name(text: str) -> str:
    if name := alias_name(text):
        return name
    raise SifmanError(
        f"'{excerpt(text)}' cannot be an alias: it would be taken for a file, an ID or a name with a host",
        "letters, digits, '_', '.' and '-' in parts joined by '/', such as ml/production",
    )


def set_alias(alias: str, image: str, *, platform: str | None, share: bool, progress: Progress) -> Step:
    name, session = require_alias_name(alias), Session.load(platform)
    stores = session.stores
    meaning = expand_tag_pattern(meaning_of(image, session), session)
    found = ensure_pulled(meaning, session, progress, share=share)
    if found.store not in stores.common:
        if found.record.private:
            raise SifmanError(f"{meaning.name or image} is private, so others could not use the alias", "add --share")
        found = share_image(found, stores.writable)
    source = meaning.source if meaning.source else parse_source(found.record.origin)
    return point_alias(
        name, found, str(source.at(found.record.digest)) if isinstance(source, Reference) else "", session
    )


def point_alias(name: str, image: StoredImage, source: str, session: Session, action: str = "set") -> Step:
    store, digest, platform = session.stores.writable, image.record.digest, str(session.platform)
    old = session.stores.alias(name, platform)
    if old and old.record.current.digest != digest:
        note_for_everyone(store, name)
    pointer = HistoryEntry(digest, digest, action, source)
    store.point(name, platform, pointer, old.record.history if old else (), alias=True)
    if not session.stores.image(digest, "found") and not source:
        raise SifmanError(f"a clean-up removed the image of {name} just before the alias held it", "the command again")
    return _step(NameRecord(name, platform, [pointer]), pointer)


def remove_alias(alias: str, *, platform: str | None) -> None:
    name, session = require_alias_name(alias), Session.load(platform)
    store = session.stores.writable
    records = [item for item in store.aliases.all(name) if item.name == name]
    records = [item for item in records if platform is None or item.platform == str(session.platform)]
    if not records:
        raise NotFoundError(f"the store {store.root} has no alias {name}", "sifman alias ls")
    note_for_everyone(store, name)
    for record in records:
        store.remove_name(record, alias=True)


def aliases() -> list[Step]:
    return [_step(named.record, named.record.current) for named in Session.load().stores.aliases()]


def history(image: str, *, platform: str | None) -> list[Step]:
    """Of an alias or a tag, newest first."""
    session = Session.load(platform)
    meaning = meaning_of(image, session)
    if not meaning.named:
        raise not_stored(meaning, session)
    return [_step(meaning.named.record, pointer) for pointer in reversed(meaning.named.record.history)]


def _step(record: NameRecord, pointer: HistoryEntry) -> Step:
    source = pointer.source or None
    return Step(
        record.name, record.platform, pointer.digest, pointer.action, source, pointer.user, moment(pointer.time)
    )
