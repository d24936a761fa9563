"""From a registry or an archive into a store. Imported only on a miss: the network libraries are slow to load."""

from __future__ import annotations

from collections.abc import Callable

from sifman.base import log
from sifman.base.errors import CorruptBlobError, NotFoundError, SifmanError
from sifman.base.frozen import frozen
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.oci import OciImage, Progress, SifArtifact
from sifman.base.reference import Archive, Reference
from sifman.base.text import format_size
from sifman.container.compatibility import ImageFacts, Vet, warn_if_incompatible
from sifman.images.ingest import add_converted, add_file, share
from sifman.images.resolve import Session, known_digest, stamp_of
from sifman.registry.access import require_online, with_repository
from sifman.registry.archive import open_archive
from sifman.registry.client import Repository
from sifman.registry.manifests import ImageSource, resolve_platform
from sifman.store.layout import hashed
from sifman.store.store import Store, StoredImage
from sifman.store.workspaces import workspace


@frozen
class PullOptions:
    name: str
    """The image's name as messages show it."""
    session: Session
    progress: Progress
    share: bool = False
    repair: Store | None = None
    """The store whose copy is damaged, although it may pass the cheap check."""
    vet: Vet = warn_if_incompatible


@frozen
class Fetched:
    image: StoredImage
    resolved: str
    needs_login: bool
    home: Store
    """Where its name belongs. The image may be in a site's store."""


def fetch(source: Reference | Archive, order: PullOptions) -> Fetched:
    """Get the image that `source` has now, unless a store has that already. No name changes."""
    if isinstance(source, Archive):
        return _from_archive(source, order)
    require_online(order.session.settings, f"{order.name} is not in the store")
    return with_repository(source, order.session.settings, lambda repository: _from_registry(repository, source, order))


def _from_registry(repository: Repository, reference: Reference, order: PullOptions) -> Fetched:
    top = repository.digest(reference.version)
    needs_login = not repository.is_public(top)
    stores = order.session.stores
    private = needs_login and not order.share
    home = order.repair or (stores.private if private else stores.writable)

    def download() -> StoredImage:
        source = resolve_platform(repository, order.name, top, order.session.platform)
        if found := _present(source.digest, order, private):
            return found
        if private and home is not stores.writable:
            log.info("%s needs a login, so it goes to your own store; --share would share it", order.name)
        return _add(repository, source, source.origin, home, order, private)

    return Fetched(_once(top, home, order, private, lambda: _mending(download)), top, needs_login, home)


def _mending(download: Callable[[], StoredImage]) -> StoredImage:
    """Fetch each corrupt blob once more. The layers that were finished are kept from one try to the next."""
    corrupt = set()
    while True:
        try:
            return download()
        except CorruptBlobError as error:
            if error.digest in corrupt:
                raise
            corrupt.add(error.digest)
            log.warning("%s; fetching it once more", error)


def _from_archive(archive: Archive, order: PullOptions) -> Fetched:
    stamp, home = stamp_of(archive), order.repair or order.session.stores.writable
    if not stamp:
        raise NotFoundError(f"{archive.path} does not exist, or is closed to you")

    def read() -> StoredImage:
        with workspace(home.disk) as work, open_archive(archive, work) as images:
            source = resolve_platform(images, order.name, images.top, order.session.platform)
            try:
                return _present(source.digest, order, False) or _add(images, source, str(archive), home, order, False)
            except CorruptBlobError as error:
                raise SifmanError(f"{archive.path}: {error}", "copy or write the archive again") from error

    return Fetched(_once(stamp, home, order, False, read), stamp, False, home)


def _once(top: str, home: Store, order: PullOptions, private: bool, get: Callable[[], StoredImage]) -> StoredImage:
    """Of many who want an image at the same time, one gets it and the others wait."""
    platform = str(order.session.platform)

    def present() -> StoredImage | None:
        digest = known_digest(top, order.session)
        return _present(digest, order, private) if digest else None

    key = f"pulling-{hashed(top, platform)}"
    with home.disk.lease(key, f"pulling {order.name}", seconds=LONG_WORK_SECONDS, until=present):
        if found := present():
            return found
        image = get()
        if image.store not in order.session.stores.sites:
            image.store.record_index(top, platform, image.record.digest)
        return image


def _present(digest: str, order: PullOptions, private: bool) -> StoredImage | None:
    stores = order.session.stores
    image = None if order.repair else stores.image(digest)
    if image and not private and (image.record.private or image.store not in stores.common):
        return share(image, stores.writable)
    return image


def _add(
    images: ImageSource, source: OciImage | SifArtifact, origin: str, home: Store, order: PullOptions, private: bool
) -> StoredImage:
    progress, platform = order.progress, order.session.platform
    if isinstance(source, SifArtifact):
        log.info("pulling %s: a SIF of %s", order.name, format_size(source.size))
        chunks = images.blob(source.blob, source.size)
        return add_file(home, chunks, source.size, origin, platform, progress, digest=source.digest, private=private)
    order.vet(ImageFacts.of_source(source, order.name), order.session)
    return add_converted(
        home,
        source,
        order.name,
        origin,
        lambda layer: images.blob(layer.digest, layer.size),
        order.session,
        progress,
        private=private,
    )
