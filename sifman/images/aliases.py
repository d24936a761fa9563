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
from sifman.images.pull import obtain, settled
from sifman.images.resolve import Scene, alias_name, meaning_of, not_stored, parse_source
from sifman.images.update import note_for_everyone
from sifman.store.records import NameRecord, Pointer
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
    name, scene = require_alias_name(alias), Scene.load(platform)
    stores = scene.stores
    meaning = settled(meaning_of(image, scene), scene)
    found = obtain(meaning, scene, progress, share=share)
    if found.store not in stores.common:
        if found.record.private:
            raise SifmanError(f"{meaning.name or image} is private, so others could not use the alias", "add --share")
        found = share_image(found, stores.writable)
    source = meaning.source if meaning.source else parse_source(found.record.origin)
    return point_alias(name, found, str(source.at(found.record.digest)) if isinstance(source, Reference) else "", scene)


def point_alias(name: str, image: StoredImage, source: str, scene: Scene, action: str = "set") -> Step:
    store, digest, platform = scene.stores.writable, image.record.digest, str(scene.platform)
    old = scene.stores.alias(name, platform)
    if old and old.record.current.digest != digest:
        note_for_everyone(store, name)
    pointer = Pointer(digest, digest, action, source)
    store.point(name, platform, pointer, old.record.history if old else (), alias=True)
    if not scene.stores.image(digest, "found") and not source:
        raise SifmanError(f"a clean-up removed the image of {name} just before the alias held it", "the command again")
    return _step(NameRecord(name, platform, [pointer]), pointer)


def remove_alias(alias: str, *, platform: str | None) -> None:
    name, scene = require_alias_name(alias), Scene.load(platform)
    store = scene.stores.writable
    records = [item for item in store.aliases.all(name) if item.name == name]
    records = [item for item in records if platform is None or item.platform == str(scene.platform)]
    if not records:
        raise NotFoundError(f"the store {store.root} has no alias {name}", "sifman alias ls")
    note_for_everyone(store, name)
    for record in records:
        store.unname(record, alias=True)


def aliases() -> list[Step]:
    return [_step(named.record, named.record.current) for named in Scene.load().stores.aliases()]


def history(image: str, *, platform: str | None) -> list[Step]:
    """Of an alias or a tag, newest first."""
    scene = Scene.load(platform)
    meaning = meaning_of(image, scene)
    if not meaning.named:
        raise not_stored(meaning, scene)
    return [_step(meaning.named.record, pointer) for pointer in reversed(meaning.named.record.history)]


def _step(record: NameRecord, pointer: Pointer) -> Step:
    source = pointer.source or None
    return Step(
        record.name, record.platform, pointer.digest, pointer.action, source, pointer.user, moment(pointer.time)
    )
