"""Looking at the store and removing from it. Nothing here uses the network."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError, explained
from sifman.base.oci import Config
from sifman.base.platform import Platform, parse_platform
from sifman.base.reference import Reference
from sifman.base.settings import load_settings
from sifman.base.text import ago, listed
from sifman.image import sif
from sifman.naming import reference_for
from sifman.store.records import NameRecord
from sifman.store.store import Store, StoredImage

_GRACE_SECONDS = 14 * 86400


@dataclass(frozen=True)
class Image:
    """A stored image, under one of its names."""

    name: str | None
    """The full reference. None for an image that has no name, or that was asked for by its ID."""
    digest: str
    """The digest of the platform's manifest, which identifies the image."""
    platform: str
    path: Path
    size: int
    pulled: datetime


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


@dataclass(frozen=True)
class Removal:
    names: tuple[str, ...]
    digests: tuple[str, ...]
    """The images that went with them: those that no other name points at."""
    freed: int


def ls() -> list[Image]:
    """The stored images: one entry for each name and platform, then those without a name."""
    store = open_store()
    images = {digest: image for digest in store.digests() if (image := store.image(digest))}
    names = sorted(store.names(), key=lambda record: (record.name, record.platform))
    named = {record.current.digest for record in names}
    return [
        *(describe(images[item.current.digest], item.name) for item in names if item.current.digest in images),
        *(describe(image, None) for digest, image in images.items() if digest not in named),
    ]


def path(image: str, *, platform: str | None = None) -> Path:
    """Where the SIF of a stored image is."""
    store = open_store()
    found, _ = _require(store, image, platform)
    store.mark_use(found.record.digest, "found")
    return found.path


def info(image: str, *, platform: str | None = None) -> ImageInfo:
    """All that the store knows of an image."""
    store = open_store()
    found, name = _require(store, image, platform)
    with explained(f"read {found.path}"), open(found.path, "rb") as file:
        config = sif.read_config(file, sif.read_header(file)) or Config()
    return ImageInfo(
        **vars(describe(found, name)),
        names=tuple(sorted({item.name for item in store.names() if item.current.digest == found.record.digest})),
        created=_moment(found.record.created) if found.record.created else None,
        entrypoint=config.entrypoint,
        cmd=config.cmd,
        working_dir=config.working_dir,
        env=config.env,
        labels=config.labels,
    )


def rm(image: str, *, platform: str | None = None, force: bool = False) -> Removal:
    """Remove a name (for all platforms, unless one is given), and its image if it has no other name.

    An ID removes the image with all its names. An image that was started in the last 14 days needs `force`.
    """
    store = open_store()
    names = store.names()
    if digest := _by_id(store, image):
        doomed, digests = [item for item in names if item.current.digest == digest], {digest}
    else:
        reference = reference_for(image)
        doomed = [item for item in names if _answers_to(item, reference)]
        if platform is not None:
            doomed = [item for item in doomed if item.platform == str(parse_platform(platform))]
        if not doomed:
            raise _not_stored(names, reference, None if platform is None else parse_platform(platform))
        kept = {item.current.digest for item in names if item not in doomed}
        digests = {item.current.digest for item in doomed} - kept

    for digest in digests:
        started = store.last_use(digest, "started")
        if started and time.time() - started < _GRACE_SECONDS and not force:
            raise SifmanError(
                f"{image} was started {ago(time.time() - started)}, and removing it would kill a job that still runs",
                f"sifman rm --force {image}",
            )
    freed = sum(found.record.size for digest in digests if (found := store.image(digest)))
    for record in doomed:
        store.remove_name(record)
    for digest in digests:
        store.remove_image(digest)
    return Removal(tuple(sorted({item.name for item in doomed})), tuple(sorted(digests)), freed)


def open_store() -> Store:
    return Store(load_settings().store)


def digest_for(store: Store, reference: Reference, platform: Platform) -> str | None:
    """The image that the store has for a reference, whether or not its file is whole."""
    record = store.name(str(reference), str(platform))
    if record is None and reference.digest:
        matches = (item for item in store.names() if _answers_to(item, reference))
        record = next((item for item in matches if item.platform == str(platform)), None)
    return record.current.digest if record else None


def describe(image: StoredImage, name: str | None) -> Image:
    record = image.record
    return Image(name, record.digest, record.platform, image.path, record.size, _moment(record.stored))


def by_id(store: Store, text: str) -> StoredImage | None:
    digest = _by_id(store, text)
    return store.image(digest) if digest else None


def _by_id(store: Store, text: str) -> str | None:
    """An ID is 12 or more digits of an image's digest, as `ls` shows them."""
    found = re.fullmatch(r"(sha256:)?([0-9a-f]{12,64})", text.strip())
    if not found:
        return None
    matches = [digest for digest in store.digests() if digest.startswith(f"sha256:{found[2]}")]
    if len(matches) > 1:
        raise SifmanError(f"the ID {text} fits {len(matches)} images", "give more of its digits")
    if not matches:
        raise NotFoundError(f"no stored image has the ID {text}", "sifman ls")
    return matches[0]


def _answers_to(record: NameRecord, reference: Reference) -> bool:
    if record.name == str(reference):
        return True
    same_repository = record.name.startswith((f"{reference.repository}:", f"{reference.repository}@"))
    return same_repository and reference.digest in (record.current.digest, record.current.resolved)


def _require(store: Store, text: str, platform: str | None) -> tuple[StoredImage, str | None]:
    if found := by_id(store, text):
        return found, None
    reference, wanted = reference_for(text), parse_platform(platform)
    digest = digest_for(store, reference, wanted)
    if digest and (found := store.image(digest)):
        return found, str(reference)
    raise _not_stored(store.names(), reference, wanted)


def _not_stored(names: list[NameRecord], reference: Reference, platform: Platform | None) -> NotFoundError:
    others = [item.platform for item in names if item.name == str(reference) and item.platform != str(platform)]
    if others:
        return NotFoundError(
            f"{reference} is stored for {listed(others)}, not for {platform}", f"--platform {others[0]}"
        )
    return NotFoundError(f"{reference} is not in the store", f"sifman ls, or sifman pull {reference}")


def _moment(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)
