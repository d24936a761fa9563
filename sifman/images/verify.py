"""Checking every byte and record of a store, and fetching again what is damaged."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sifman.base.errors import RefusedError, SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.oci import short_digest
from sifman.base.platform import Platform
from sifman.base.reference import Reference, parse_origin
from sifman.base.signature import Signature
from sifman.images.ingest import add_file
from sifman.images.pull import PullOptions, fetch
from sifman.images.resolve import resolve
from sifman.images.resolved import require_digest
from sifman.images.session import Session
from sifman.registry.signatures import is_valid
from sifman.store.layout import ALIASES, HOLDS, NAMES, RECORD
from sifman.store.store import NameLookup, Store


@dataclass(frozen=True)
class VerifyResult:
    """The state of one image, or of one damaged record. `verify --json` prints these fields."""

    name: str
    digest: str | None
    status: Literal["ok", "damaged", "repaired"]
    problem: str | None = None


def verify_images(
    images: Sequence[str], session: Session, options: PullOptions, *, repair: bool
) -> Iterator[VerifyResult]:
    """Yield the state of each image named, or else of every image and damaged record in the user's own stores."""
    stores = session.stores
    all_names = stores.names_and_aliases()
    if images:
        digests = [require_digest(resolve(image, session), session) for image in images]
    else:
        digests = stores.writable.digests() + [name.digest for name in all_names if name.store not in stores.sites]

    for digest in dict.fromkeys(digests):
        names = [name for name in all_names if name.digest == digest]
        places = [store for store in stores.all if store.has_folder(digest)] + [name.store for name in names]
        store = places[0] if places else stores.writable
        result = _check_image(store, digest, names)
        if result.problem:  # it may be only the work of an rm or a gc
            store.await_removal(digest)
            names = [name for name in names if _is_unchanged(name)]
            if not names and not store.has_folder(digest):
                logger.info("%s was removed meanwhile", short_digest(digest))
                continue
            result = _check_image(store, digest, names)
        if repair and result.problem:
            try:
                _repair(store, digest, names, session, options)
                result = replace(result, status="repaired")
            except SifmanError as error:
                result = replace(result, problem=f"{result.problem}; no repair: {error}")
        yield result

    if not images:
        for store in stores.own:
            yield from _check_records(store, repair=repair)


def _is_unchanged(name: NameLookup) -> bool:
    """Return whether a name still points at the image that it had when it was read."""
    names = name.store.aliases if name.is_alias else name.store.names
    record = names.get(name.record.name, name.record.platform)
    return record is not None and record.current.digest == name.digest


def _check_records(store: Store, *, repair: bool) -> Iterator[VerifyResult]:
    """Yield the damaged names, aliases and holds.

    A repair removes a tag's name, which a pull writes again. What an alias or a hold meant, only a person can know.
    """
    store.holds.all()  # reading them finds the damaged ones; the names have been read already
    for file, cause in sorted(store.disk.damaged.items()):
        folder = file.partition("/")[0]
        if folder == NAMES and repair:
            store.disk.remove(file)
            yield VerifyResult(name=file, digest=None, status="repaired", problem=f"{cause}; removed")
        elif folder in (NAMES, ALIASES, HOLDS):
            yield VerifyResult(name=file, digest=None, status="damaged", problem=cause)


def _check_image(store: Store, digest: str, names: Sequence[NameLookup]) -> VerifyResult:
    if image := store.recorded_image(digest):
        damage = image.damage(thorough=True)
        problem = f"{image.path} {damage}" if damage else _check_signatures(store, digest)
    else:
        record = store.path(digest).with_name(RECORD)
        problem = f"{record} is damaged" if record.parent.exists() else "its image is not in the store"
    return VerifyResult(
        name=names[0].record.name if names else "(no name)",
        digest=digest,
        status="damaged" if problem else "ok",
        problem=problem,
    )


def _invalid_signatures(store: Store, digest: str) -> list[Signature]:
    """Return the kept signatures of an image that do not hold. Without the cryptography, none is checked."""
    with ignoring(RefusedError):
        return [signature for signature in store.signatures.of(digest) if not is_valid(signature)]
    return []


def _check_signatures(store: Store, digest: str) -> str | None:
    invalid = _invalid_signatures(store, digest)
    return f"the signature by {invalid[0].signer} that is kept with it is not valid" if invalid else None


def _repair(store: Store, digest: str, names: Sequence[NameLookup], session: Session, options: PullOptions) -> None:
    """Get the image again from the first place that still has it: its own origin, or that of one of its names."""
    if store in session.stores.sites:
        raise SifmanError("it is in a site's store; tell its administrator", code="read-only-store")
    image = store.recorded_image(digest)
    if invalid := _invalid_signatures(store, digest):
        for signature in invalid:  # whoever needs it next asks the registry
            store.signatures.remove(digest, signature.key)
        if image and not image.damage(thorough=True):
            return
    if not image and not names:
        store.remove_image(digest)  # nothing says what it was
        return
    origins = [image.record.origin] if image else []
    origins += [name.record.current.source if name.is_alias else name.record.name for name in names]
    session = session.for_platform(Platform.read(image.record.platform if image else names[0].record.platform))
    private = session.stores.privacy.is_private_repair(store, image, names[0].record if names else None)

    failure = SifmanError(
        "it was built, or the file that it was imported from is gone; sifman rm removes it", code="origin-gone"
    )
    for origin in dict.fromkeys(origins):
        try:
            if source := parse_origin(origin):
                source = source.at(digest) if isinstance(source, Reference) else source
                repaired = fetch(source, origin, session, replace(options, share=not private), repair_in=store).image
            elif os.path.isabs(origin) and os.path.isfile(origin):
                repaired = add_file(store, Path(origin), session, options.progress)
            else:
                continue
            if repaired.record.digest == digest:
                return
            failure = SifmanError(f"{origin} has changed since", code="origin-gone")
        except SifmanError as error:
            logger.debug("no repair from %s: %s", origin, error)
            failure = error
    raise failure
