"""Looking at the stores. Nothing here asks a registry."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from sifman.base.oci import Config
from sifman.images.job_holds import release_ended_jobs
from sifman.images.resolve import Meaning, Session, meaning_of, not_stored
from sifman.sif.reader import open_image
from sifman.store.records import Hold
from sifman.store.store import StoredImage, Use


@dataclass(frozen=True)
class Image:
    """A stored image, under one of its names."""

    name: str | None
    """The full reference, or an alias. None for an image that has no name, or that was asked for by its ID."""
    digest: str
    """What identifies the image: the digest of the platform's manifest, or of an imported file."""
    platform: str
    path: Path
    size: int
    pulled: datetime
    store: Path
    owner: str
    cuda: str | None
    private: bool
    last_used: datetime = field(compare=False)
    holds: tuple[str, ...] = field(compare=False)


@dataclass(frozen=True)
class ImageInfo(Image):
    """An image with what its configuration says."""

    names: tuple[str, ...]
    created: datetime | None
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    working_dir: str
    env: Mapping[str, str]
    labels: Mapping[str, str]


def ls() -> list[Image]:
    """The stored images: one entry for each name and platform, then those without a name."""
    stores = Session.load().stores
    release_ended_jobs(stores)
    images: dict[str, StoredImage] = {}
    holds: dict[str, list[Hold]] = {}
    for store in stores.all:
        for digest in store.digests():
            if digest not in images and (image := store.recorded_image(digest)):
                images[digest] = image
        for digest, files in store.holds.all().items():
            holds.setdefault(digest, []).extend(files.values())
    records = [named.record for named in (*stores.names(), *stores.aliases())]
    rows: list[tuple[str, str | None]] = [(record.current.digest, record.name) for record in records]
    named = {digest for digest, _ in rows}
    rows += [
        (digest, None)
        for digest, image in images.items()
        if digest not in named and (image.store in stores.common or image.record.private)
    ]
    return [describe(images[digest], name, holds.get(digest, ())) for digest, name in rows if digest in images]


def path(image: str, *, platform: str | None = None) -> Path:
    """Where the SIF of a stored image is."""
    return require_stored(image, Session.load(platform), "found")[0].path


def info(image: str, *, platform: str | None = None) -> ImageInfo:
    """All that the store knows of an image."""
    session = Session.load(platform)
    found, meaning = require_stored(image, session)
    config = open_image(found.path).config or Config()
    records = (named.record for named in (*session.stores.names(), *session.stores.aliases()))
    return ImageInfo(
        **vars(describe(found, meaning.name)),
        names=tuple(sorted({item.name for item in records if item.current.digest == found.record.digest})),
        created=moment(found.record.created) if found.record.created else None,
        entrypoint=config.entrypoint,
        cmd=config.cmd,
        working_dir=config.working_dir,
        env=config.env,
        labels=config.labels,
    )


def describe(image: StoredImage, name: str | None, holds: Iterable[Hold] | None = None) -> Image:
    record, uses = image.record, image.store.uses(image.record.digest)
    return Image(
        name=name,
        digest=record.digest,
        platform=record.platform,
        path=image.path,
        size=record.size,
        pulled=moment(record.stored),
        store=image.store.root,
        owner=record.user,
        cuda=record.cuda or None,
        private=record.private,
        last_used=moment(max(record.stored, uses.found, uses.started)),
        holds=tuple(map(str, image.store.holds.on(record.digest).values() if holds is None else holds)),
    )


def require_stored(image: str, session: Session, use: Use | None = None) -> tuple[StoredImage, Meaning]:
    meaning = meaning_of(image, session)
    if meaning.digest and (found := session.stores.image(meaning.digest, use)):
        return found, meaning
    raise not_stored(meaning, session)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), timezone.utc)
