"""Checking every byte and record of a store, and fetching again what is damaged."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from sifman.base import log
from sifman.base.errors import SifmanError
from sifman.base.frozen import frozen, replace
from sifman.base.oci import Progress, short_digest
from sifman.base.platform import Platform
from sifman.base.reference import Reference
from sifman.images.download import PullOptions, fetch
from sifman.images.ingest import add_file, file_chunks
from sifman.images.resolve import Session, meaning_of, not_stored, parse_source
from sifman.store.layout import ALIASES, HOLDS, NAMES, RECORD
from sifman.store.store import Store
from sifman.store.stores import NameLookup


@frozen
class VerifyResult:
    name: str
    digest: str | None
    status: Literal["ok", "damaged", "repaired"]
    problem: str | None = None


def verify(images: Sequence[str], *, platform: str | None, repair: bool, progress: Progress) -> Iterator[VerifyResult]:
    """The images named, or else all of the user's own stores."""
    session = Session.load(platform)
    stores = session.stores
    names = [*stores.names(), *stores.aliases()]
    wanted = []
    for image in images:
        meaning = meaning_of(image, session)
        if not meaning.digest:
            raise not_stored(meaning, session)
        wanted.append(meaning.digest)
    own = [store for store in stores.all if store not in stores.sites]
    if not images:
        wanted = stores.writable.digests() + [item.record.current.digest for item in names if item.store in own]

    for digest in dict.fromkeys(wanted):
        mine = [named for named in names if named.record.current.digest == digest]
        holders = [store for store in stores.all if store.has_folder(digest)]
        store = next(iter([*holders, *(named.store for named in mine)]), stores.writable)
        report = _check(store, digest, mine)
        if report.problem:  # it may be only the work of an rm or a gc
            store.await_removal(digest)
            mine = [named for named in mine if _still_points_at_it(named)]
            if not mine and not store.has_folder(digest):
                log.info("%s was removed meanwhile", short_digest(digest))
                continue
            report = _check(store, digest, mine)
        if repair and report.problem:
            try:
                _repair(store, digest, mine, session, progress)
                report = replace(report, status="repaired")
            except SifmanError as error:
                report = replace(report, problem=f"{report.problem}; no repair: {error}")
        yield report

    for store in () if images else own:
        yield from _records(store, repair)


def _still_points_at_it(named: NameLookup) -> bool:
    names = named.store.aliases if named.is_alias else named.store.names
    current = names.get(named.record.name, named.record.platform)
    return bool(current and current.current.digest == named.record.current.digest)


def _records(store: Store, repair: bool) -> Iterator[VerifyResult]:
    """A pull writes a tag's name again. What an alias or a hold meant, only a person can know."""
    store.holds.all()
    for file, cause in sorted(store.disk.damaged.items()):
        folder = file.partition("/")[0]
        if folder == NAMES and repair:
            store.disk.remove(file)
            yield VerifyResult(file, None, "repaired", f"{cause}; removed")
        elif folder in (NAMES, ALIASES, HOLDS):
            yield VerifyResult(file, None, "damaged", cause)


def _check(store: Store, digest: str, names: Sequence[NameLookup]) -> VerifyResult:
    image = store.recorded_image(digest)
    if image:
        damage = store.damage(image, thorough=True)
        problem = damage and f"{image.path} {damage}"
    else:
        record = store.path(digest).with_name(RECORD)
        problem = f"{record} is damaged" if record.parent.exists() else "its image is not in the store"
    return VerifyResult(names[0].record.name if names else "(no name)", digest, "damaged" if problem else "ok", problem)


def _repair(store: Store, digest: str, names: Sequence[NameLookup], session: Session, progress: Progress) -> None:
    if store in session.stores.sites:
        raise SifmanError("it is in a site's store; tell its administrator")
    image = store.recorded_image(digest)
    if not image and not names:
        store.remove_image(digest)  # nothing says what it was
        return
    origins = [image.record.origin] if image else []
    origins += [named.record.current.source if named.is_alias else named.record.name for named in names]
    session = replace(session, platform=Platform.read(image.record.platform if image else names[0].record.platform))
    private = image.record.private if image else store is session.stores.private and names[0].record.current.private

    failure = SifmanError("it was built, or the file that it was imported from is gone; sifman rm removes it")
    for origin in dict.fromkeys(origins):
        try:
            if source := parse_source(origin):
                source = source.at(digest) if isinstance(source, Reference) else source
                found = fetch(source, PullOptions(origin, session, progress, not private, repair=store)).image
            elif os.path.isabs(origin) and os.path.isfile(origin):
                chunks = file_chunks(Path(origin))
                found = add_file(store, chunks, os.path.getsize(origin), origin, session.platform, progress)
            else:
                continue
            if found.record.digest == digest:
                return
            failure = SifmanError(f"{origin} has changed since")
        except SifmanError as error:
            failure = error
    raise failure
