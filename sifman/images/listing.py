"""Looking at the stores, for `ls`, `info` and `path`. Nothing here asks a registry."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from sifman.base.oci import ImageConfig, short_digest
from sifman.gpu.software import AMD, NVIDIA
from sifman.images.admission import admit_stored
from sifman.images.contents import ImageFile, files_of, read_software
from sifman.images.environments import refuse_package_layer
from sifman.images.job_holds import release_ended_jobs
from sifman.images.kept_signatures import signer_of
from sifman.images.paths import key_of, local_path
from sifman.images.resolve import resolve
from sifman.images.resolved import ResolvedImage, not_stored
from sifman.images.session import Session
from sifman.images.user_packages import installed_by_pip
from sifman.images.withdrawals import marks_of_file, marks_of_stored, reason_of_withdrawal
from sifman.launch.container_image import ContainerImage
from sifman.launch.package_layer import PACKAGES_LABEL
from sifman.sif.reader import open_image
from sifman.store.records import BuildRecord, Hold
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
class FrameworkInfo:
    """A machine-learning framework in an image. `info --json` prints these fields."""

    name: str
    version: str | None
    cuda: str | None
    """The CUDA version that it was built for. It is empty if that is not known, and None if it does not use CUDA."""
    rocm: str | None
    targets: tuple[str, ...]
    """The GPUs that most of its code is for: sm_90 for a cubin, compute_90 for PTX, or an AMD target such as gfx90a."""
    location: str


@dataclass(frozen=True)
class ImageInfo(Image):
    """A stored image, with all its names and with what its configuration says."""

    names: tuple[str, ...]
    created: datetime | None
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    working_dir: str
    env: Mapping[str, str]
    labels: Mapping[str, str]
    added_packages: tuple[str, ...] = ()
    """The packages on top of the image, as NAME==VERSION: an environment's, or those that this user has installed."""
    base: str | None = None
    """For an environment: the image that its packages are mounted over. Its path and size are those of the packages."""
    frameworks: tuple[FrameworkInfo, ...] = ()
    build: BuildRecord | None = None
    """For a built image: its base, its recipe and its arguments."""
    signer: str | None = None
    """The keys with which a cosign signature of the image has been checked, each as its file and its fingerprint."""
    withdrawn: str | None = None
    """The reason, if the image has been withdrawn."""


@dataclass(frozen=True)
class FileInfo:
    """An image file or an unpacked folder outside the stores, with those fields of `ImageInfo` that it can have."""

    name: str
    platform: str | None
    path: Path
    size: int | None
    cuda: str | None
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    working_dir: str
    env: Mapping[str, str]
    labels: Mapping[str, str]
    added_packages: tuple[str, ...]
    frameworks: tuple[FrameworkInfo, ...]
    withdrawn: str | None


def list_images(session: Session) -> list[Image]:
    """Return the stored images: one entry for each name and platform, and then those that have no name."""
    stores = session.stores
    release_ended_jobs(session)
    images: dict[str, StoredImage] = {}
    holds: dict[str, list[Hold]] = {}
    for store in stores.all:
        for digest in store.digests():
            if digest not in images and (image := store.recorded_image(digest)):
                images[digest] = image
        for digest, holds_by_file in store.holds.all().items():
            holds.setdefault(digest, []).extend(holds_by_file.values())

    lookups = [lookup for lookup in stores.names_and_aliases() if lookup.digest in images]
    rows = [describe(images[lookup.digest], lookup.record.name, holds.get(lookup.digest, ())) for lookup in lookups]
    named_digests = {lookup.digest for lookup in lookups}
    for digest, image in images.items():
        if digest not in named_digests and stores.privacy.is_image_visible(image):
            rows.append(describe(image, None, holds.get(digest, ())))
    return rows


def withdrawn_digests(images: Iterable[Image], session: Session) -> set[str]:
    """Return the digests of those images that are withdrawn, or that are made from a withdrawn one."""
    if not any(store.withdrawals.files() for store in session.stores.all):
        return set()
    stored = filter(None, (session.stores.recorded_image(image.digest) for image in images))
    return {image.record.digest for image in stored if reason_of_withdrawal(marks_of_stored(image), session)}


def image_path(image: str, session: Session) -> Path:
    """Return the path of a stored image's SIF. That counts as a use, because the caller may now start it."""
    resolved = resolve(image, session)
    stored = _require_copy(resolved, session, "found")
    refuse_package_layer(stored, image)
    admit_stored(stored, resolved, session)
    return stored.path


def image_info(image: str, session: Session) -> ImageInfo:
    """Return all that the stores know of an image."""
    stored, name = require_stored(image, session)
    config = open_image(stored.path).config or ImageConfig()
    described = describe(stored, name)
    if stored.record.base:
        added = config.labels.get(PACKAGES_LABEL, "").split()
        config = _config_with_base(config, stored.record.base, session)
        described = replace(described, cuda=config.cuda or None)
    else:
        added = installed_by_pip(short_digest(stored.record.digest), session.environ)
    lookups = session.stores.names_and_aliases()
    return ImageInfo(
        **vars(described),
        names=tuple(sorted({lookup.record.name for lookup in lookups if lookup.digest == stored.record.digest})),
        created=utc_time(stored.record.created) if stored.record.created else None,
        entrypoint=config.entrypoint,
        cmd=config.cmd,
        working_dir=config.working_dir,
        env=config.env,
        labels=config.labels,
        added_packages=tuple(added),
        base=stored.record.base or None,
        frameworks=_frameworks_in(files_of(stored, session), session),
        build=None if stored.record.base else stored.record.how_built,
        signer=signer_of(stored.record.digest, session),
        withdrawn=reason_of_withdrawal(marks_of_stored(stored), session),
    )


def file_info(path: Path, name: str, session: Session) -> FileInfo:
    """Return what an image file or an unpacked folder tells of itself."""
    key, opened = key_of(path), open_image(path)
    config = opened.config or ImageConfig()
    return FileInfo(
        name=name,
        platform=f"linux/{opened.architecture}" if opened.architecture else None,
        path=path,
        size=None if path.is_dir() else path.stat().st_size,
        cuda=config.cuda or None,
        entrypoint=config.entrypoint,
        cmd=config.cmd,
        working_dir=config.working_dir,
        env=config.env,
        labels=config.labels,
        added_packages=tuple(installed_by_pip(key, session.environ)),
        frameworks=_frameworks_in([ImageFile(path)], session),
        withdrawn=reason_of_withdrawal(marks_of_file(path), session),
    )


def _frameworks_in(files: Sequence[ImageFile], session: Session) -> tuple[FrameworkInfo, ...]:
    software = read_software(files, session)
    return tuple(
        FrameworkInfo(
            name=framework.name,
            version=framework.version or None,
            cuda=framework.toolkit if framework.vendor == NVIDIA else None,
            rocm=framework.toolkit if framework.vendor == AMD else None,
            targets=tuple(dict.fromkeys(target.partition("/")[0] for target in framework.main_targets)),
            location=framework.location,
        )
        for framework in (software.frameworks if software else ())
    )


def _config_with_base(layer: ImageConfig, base: str, session: Session) -> ImageConfig:
    """Return the configuration that a package layer and its base have together."""
    config = open_image(local_path(base) or require_stored(base, session)[0].path).config or ImageConfig()
    base_path = ContainerImage(path=Path(base), key="", config=config).search_path
    return config.changed(env={**layer.env, "PATH": ":".join(filter(None, (layer.env.get("PATH"), *base_path)))})


def describe(image: StoredImage, name: str | None, holds: Iterable[Hold] | None = None) -> Image:
    """Return a stored image as the public API shows it. Its holds are read unless the caller has them."""
    record, uses = image.record, image.store.uses(image.record.digest)
    if holds is None:
        holds = image.store.holds.on(record.digest).values()
    return Image(
        name=name,
        digest=record.digest,
        platform=record.platform,
        path=image.path,
        size=record.size,
        pulled=utc_time(record.stored),
        store=image.store.root,
        owner=record.user,
        cuda=record.cuda or None,
        private=record.private,
        last_used=utc_time(max(record.stored, uses.found, uses.started)),
        holds=tuple(map(str, holds)),
    )


def require_stored(image: str, session: Session) -> tuple[StoredImage, str | None]:
    """Return a stored image with its full name. It is never pulled."""
    resolved = resolve(image, session)
    return _require_copy(resolved, session), resolved.name


def _require_copy(image: ResolvedImage, session: Session, use: Use | None = None) -> StoredImage:
    if image.digest and (stored := session.stores.image(image.digest, use)):
        return stored
    raise not_stored(image, session)


def utc_time(seconds: float) -> datetime:
    """Return a time from a store's record as a datetime, in whole seconds."""
    return datetime.fromtimestamp(int(seconds), timezone.utc)
