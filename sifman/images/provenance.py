"""Where a stored image or an image file has come from, as far as its record or the file itself tells."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base.policy import Provenance
from sifman.base.reference import Reference, parse_origin, reference_in
from sifman.images.session import Session
from sifman.sif.identity import SifIdentity
from sifman.store.layout import digest_of_sif
from sifman.store.records import BUILT_PREFIX, ImageRecord
from sifman.store.store import StoredImage


def provenance_of(record: ImageRecord) -> Provenance | None:
    """Return where an image has come from. For a built one that is its base's place, and None if it has no base."""
    origin = record.origin.removeprefix(BUILT_PREFIX)
    if record.how_built and origin == "scratch":  # the origin says so too if the base was a file
        origin = record.how_built.base or ""
        return Path(origin) if os.path.isabs(origin) else None
    return provenance_in(origin)


def provenance_in(name: str) -> Provenance:
    """Return the place that a recorded name or origin stands for."""
    return parse_origin(name) or Path(name)


def pinned_origin(record: ImageRecord) -> Reference | None:
    """Return the registry's image that this one is, or was built on, with its digest."""
    provenance = provenance_of(record)
    return provenance if isinstance(provenance, Reference) and provenance.digest else None


def vouched_digest(record: ImageRecord) -> str:
    """Return the digest whose signature vouches for an image: its own, or for a built one that of its base."""
    base = pinned_origin(record) if record.origin.startswith(BUILT_PREFIX) else None
    return base.version if base else record.digest


def declared_origin(identity: SifIdentity) -> Reference | None:
    """Return the registry's image from which a SIF says that it was made."""
    name = (identity.made_from or "").partition("@")[0]
    is_reference = "/" in name or ":" in name  # sifman writes the bare words "archive" and "scratch" there
    return reference_in(identity.made_from) if identity.made_from and is_reference else None


def digest_by_place(path: Path) -> str | None:
    """Return the digest of the image whose SIF a path is, or links to, if it lies in any store."""
    return digest_of_sif(Path(os.path.realpath(path)))


def stored_as(path: Path, session: Session) -> StoredImage | None:
    """Return the image of one of the session's stores whose SIF a path is, or links to."""
    digest = digest_by_place(path)
    images = (store.recorded_image(digest) for store in session.stores.all) if digest else ()
    return next((it for it in images if it and os.path.realpath(it.path) == os.path.realpath(path)), None)
