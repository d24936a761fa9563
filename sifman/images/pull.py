"""A pull, from top to bottom: resolve, look in the stores, take the lease, download, convert, commit, name.

Most calls find the image in a store. So `download`, which brings the slow-loading HTTP libraries, and `ingest`, which
brings the converter, are imported only where they are needed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sifman.base.errors import CorruptBlobError, NotFoundError, SifmanError, StoreError
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import ignoring, logger
from sifman.base.oci import Progress, SifArtifact, no_progress
from sifman.base.pasted import strip_pasted
from sifman.base.reference import Reference, Source
from sifman.images.admission import admit_stored
from sifman.images.facts import ImageFacts
from sifman.images.paths import local_path
from sifman.images.resolve import resolve, resolve_reference, stored_digest
from sifman.images.resolved import (
    ByAlias,
    ByDigest,
    ByPattern,
    ByTag,
    FromArchive,
    FromWeb,
    ResolvedImage,
    lookup_of,
    not_stored,
    source_of,
)
from sifman.images.session import Session
from sifman.images.suggestions import suggesting_own_names
from sifman.images.withdrawals import marks_of_stored, refuse_withdrawn
from sifman.store.layout import name_hash
from sifman.store.records import HistoryEntry
from sifman.store.store import Store, StoredImage, Use

if TYPE_CHECKING:
    from sifman.images.download import Download, Remote
    from sifman.images.web_sif import OnWebServer

OnManifest = Callable[[ImageFacts, Session], object]
"""Is shown an image before its layers are downloaded, and may refuse it by raising an error."""


def accept_any_image(facts: ImageFacts, session: Session) -> None:
    """Refuse nothing. This is the `on_manifest` for an image that is not going to run here."""


@dataclass(frozen=True)
class PullOptions:
    """How to pull an image that turns out not to be stored."""

    on_manifest: OnManifest
    progress: Progress = no_progress
    share: bool = False
    """Whether an image that needs a login may go into a store that others can read."""
    on_contents: Callable[[ImageFacts, ImageFacts, Session], object] | None = None
    """Is shown the image as its manifest describes it, and as it is now that it is stored and its contents are read."""


@dataclass(frozen=True)
class Fetched:
    """The image that a registry or an archive has under a name at this moment."""

    image: StoredImage
    root_digest: str
    """What the name led to first: an index, a manifest, or an archive's stamp."""
    needs_login: bool
    destination_store: Store
    """Where the name belongs. The image itself may have been in a site's store already."""


# 1. Resolve.


def pull_image(image: str, session: Session, options: PullOptions) -> tuple[StoredImage, str | None]:
    """Make sure that IMAGE is in a store, and return it with its full name. A pattern asks the registry each time."""
    resolved = settle_with_server(resolve(image, session, match_stored=False), session)
    if isinstance(source_of(resolved), Reference) and "/" not in image and resolved.name != strip_pasted(image):
        logger.info("%s is %s", strip_pasted(image), resolved.name)
    stored = ensure_pulled(resolved, session, options)
    if stored.record.base and not local_path(stored.record.base):  # the rules about images judge a layer by its base
        ensure_pulled(resolve(stored.record.base, session), session, options)
    return stored, resolved.name


def settle_with_server(image: ResolvedImage, session: Session) -> ResolvedImage:
    """Return the image after asking its server what is open: a pattern's newest tag, or what an address stands for."""
    if isinstance(image, ByTag) and image.address:
        from sifman.images.web_sif import is_web_file  # noqa: PLC0415

        is_file = is_web_file(image.address, image.reference, session)
        return FromWeb(image.address, lookup=None) if is_file else replace(image, address=None)
    if not isinstance(image, ByPattern):
        return image
    from sifman.images import download  # noqa: PLC0415

    newest = download.matching_references(image.reference, session)[0]
    logger.info("%s is the newest match for %s", newest, image.reference.version)
    return resolve_reference(newest, session)


# 2. Look in the stores.


def ensure_pulled(
    image: ResolvedImage, session: Session, options: PullOptions, *, use: Use = "found", digest: str | None = None
) -> StoredImage:
    """Return the image from a store, after pulling it if need be, and record its use.

    `digest` is the image that the name must mean, if the caller has found that out since it was resolved. An image
    that is withdrawn, or that the site's policy forbids, is refused whether it is stored or not.
    """
    image = settle_with_server(image, session)
    if not digest and not _has_left_site(image, session):
        digest = image.digest
    # This comes before the use is recorded, so that refused starts do not keep the image from the clean-up.
    refuse_withdrawn([digest], image.name or f"the image {digest}", session)
    if digest and (stored := _take_from_stores(image, digest, session, options, use)):
        return stored

    store, digest = _fetch_and_name(image, digest, session, options, use)
    if stored := _take_from_stores(image, digest, session, options, use):
        return stored

    logger.debug("a clean-up has removed %s as soon as it was stored; pulling it again", digest)
    with store.sparing(digest):
        _, digest = _fetch_and_name(image, digest, session, options, use)
        if stored := _take_from_stores(image, digest, session, options, use):
            return stored
    raise StoreError(f"{image.name} was removed as soon as it was stored, twice", code="removed-meanwhile")


def _has_left_site(image: ResolvedImage, session: Session) -> bool:
    """Return whether a tag was pinned to a site's image, which the site has removed since. It must not come back."""
    lookup = image.lookup if isinstance(image, ByTag) else None
    if not lookup or not lookup.record.current.from_site or lookup.store in session.stores.sites:
        return False
    return not any(store.has_folder(lookup.digest) for store in session.stores.all)


def _take_from_stores(
    image: ResolvedImage, digest: str, session: Session, options: PullOptions, use: Use
) -> StoredImage | None:
    """Return the image if a store has a sound copy, after recording its use. One that may not be used is an error."""
    stored = session.stores.image(digest, use)
    if not stored:
        logger.debug("no store has a sound copy of %s", digest)
        return None
    logger.debug("using %s", stored.path)
    admit_stored(stored, image, session)
    if use == "found" and isinstance(image, ByDigest) and not image.lookup:
        _name_by_digest(stored, image.reference, session)
    if options.share:
        stored = session.stores.privacy.share(stored, lookup_of(image))
        admit_stored(stored, image, session)  # which brings its signatures into the shared store
    return stored


def _fetch_and_name(
    image: ResolvedImage, digest: str | None, session: Session, options: PullOptions, use: Use
) -> tuple[Store, str]:
    """Fetch the image and record its name. Return the store that has the name, and the digest that the name means."""
    source, lookup = source_of(image), lookup_of(image)
    if not source or not image.name:
        raise not_stored(image, session)
    if lookup and lookup.record.current.action == "import":  # no registry has the hash of that file
        raise NotFoundError(
            f"{image.name} is an imported file, which is damaged or gone",
            f"sifman verify --repair; or sifman update {image.name}, to pull it",
            code="not-stored",
        )
    if digest and isinstance(source, Reference):
        source = source.at(digest)  # an image that was lost comes back as it was, although its tag may have moved
    if session.stores.privacy.was_shared(lookup):
        options = replace(options, share=True)

    with suggesting_own_names(image.name, session):
        fetched = fetch(source, image.name, session, options)
    fetched.image.store.mark_use(fetched.image.record.digest, use)
    if isinstance(image, ByAlias):
        return fetched.destination_store, image.digest
    has_left_site = not digest and lookup is not None
    _record_name(image, image.name, fetched, session, moves=isinstance(image, FromArchive) or has_left_site)
    return fetched.destination_store, fetched.image.record.digest


# 3. Take the lease.


def fetch(
    source: Source, name: str, session: Session, options: PullOptions, *, repair_in: Store | None = None
) -> Fetched:
    """Return the image that `source` has now, and store it unless a store has it already. No name changes.

    `name` is what messages call it. `repair_in` is a store whose copy is damaged, although it may pass the cheap check.
    """
    from sifman.images import download  # noqa: PLC0415

    return download.with_remote(
        source, name, session, lambda remote: _Fetch(remote, name, session, options, repair_in).run()
    )


class _Fetch:
    """One try to get an image from one registry, mirror, archive or web server."""

    def __init__(
        self, remote: Remote | OnWebServer, name: str, session: Session, options: PullOptions, repair_in: Store | None
    ) -> None:
        privacy = session.stores.privacy
        self._remote = remote
        self._name = name
        self._session = session
        self._options = options
        self._is_repair = repair_in is not None
        self._private = privacy.is_private_pull(needs_login=remote.needs_login, share=options.share)
        self._store = repair_in or privacy.destination_for(private=self._private)
        self._signed_digest = remote.signed_digest(self._store)

    def run(self) -> Fetched:
        """Return the image. Of many who want it at the same time, one downloads it under a lease, and the rest wait."""
        root_digest, platform = self._remote.root_digest, str(self._session.platform)
        logger.debug(
            "%s is %s; it belongs in %s, private: %s", self._name, root_digest, self._store.root, self._private
        )
        with self._store.disk.lease(
            f"pulling-{name_hash(root_digest, platform)}",
            f"pulling {self._name}",
            seconds=LONG_WORK_SECONDS,
            until=self._stored_under_root_digest,
        ):
            image = self._stored_under_root_digest()
            is_indexed = image and not self._signed_digest
            image = image or self._download_until_sound()
            if not is_indexed and image.store not in self._session.stores.sites:
                image.store.record_index(root_digest, platform, image.record.digest)
        refuse_withdrawn(marks_of_stored(image), self._name, self._session)
        return Fetched(
            image=image,
            root_digest=root_digest,
            needs_login=self._remote.needs_login,
            destination_store=self._store,
        )

    def _stored_under_root_digest(self) -> StoredImage | None:
        # An imported file may stand in for a registry's image, but not for one that must be signed.
        digest = self._signed_digest or stored_digest(self._remote.root_digest, self._session)
        return self._stored(digest) if digest else None

    def _stored(self, digest: str) -> StoredImage | None:
        """Return a store's copy of an image, which is shared first unless this pull is private. A repair takes none."""
        stores = self._session.stores
        image = None if self._is_repair else stores.image(digest)
        return stores.privacy.share(image) if image and not self._private else image

    # 4. Download, convert and commit.

    def _download_until_sound(self) -> StoredImage:
        """Fetch each corrupt blob once more. The layers that were finished are kept from one try to the next."""
        corrupt_blobs = set()
        while True:
            try:
                return self._download()
            except CorruptBlobError as error:
                if error.digest in corrupt_blobs:
                    raise
                corrupt_blobs.add(error.digest)
                logger.warning("%s; fetching it once more", error)

    def _download(self) -> StoredImage:
        """Return the stored image. Its blobs are read only if its manifest leads to nothing that a store has."""
        from sifman.images import ingest, web_sif  # noqa: PLC0415

        session, store, private, progress = self._session, self._store, self._private, self._options.progress
        if isinstance(self._remote, web_sif.OnWebServer):
            from_web = self._remote.download(store, session, progress, private=private)
            self._show_contents(ImageFacts(self._name), from_web)
            return from_web
        with self._remote.open(store) as download:
            manifest = download.manifest
            blob = manifest.blob if isinstance(manifest, SifArtifact) else None
            refuse_withdrawn([manifest.digest, blob], self._name, session)
            if image := self._stored(manifest.digest):
                return image
            if not self._is_repair and (
                image := ingest.link_pushed(manifest, session, download.origin, private=private)
            ):
                return image
            if private and store is not session.stores.writable:
                logger.info("%s needs a login, so it goes to your own store; --share would share it", self._name)
            described = ImageFacts.of_manifest(manifest, self._name)
            image = self._ingest(download, described)
        self._show_contents(described, image)
        return image

    def _ingest(self, download: Download, described: ImageFacts) -> StoredImage:
        """Read the blobs of an image that no store has, and return it once it is committed."""
        from sifman.images import ingest  # noqa: PLC0415

        session, store, private, progress = self._session, self._store, self._private, self._options.progress
        manifest, origin = download.manifest, download.origin
        if isinstance(manifest, SifArtifact):
            chunks = download.read_blob(manifest.blob, manifest.size)
            return ingest.add_artifact(
                store, manifest, chunks, session, progress, name=self._name, origin=origin, private=private
            )
        self._options.on_manifest(described, session)
        # Each layer streams from the network into the SIF, and one rename then commits that to the store.
        return ingest.add_converted(
            store,
            manifest,
            lambda layer: download.read_blob(layer.digest, layer.size),
            session,
            progress,
            name=self._name,
            origin=origin,
            private=private,
        )

    def _show_contents(self, described: ImageFacts, image: StoredImage) -> None:
        """Show a new image to the caller's `on_contents`."""
        if self._options.on_contents:
            with ignoring(SifmanError):  # a clean-up may have taken the image already
                stored = ImageFacts.of_stored(image, self._name).with_recorded_software(self._session)
                self._options.on_contents(described, stored, self._session)


# 5. Record the name.


def _record_name(image: ResolvedImage, name: str, fetched: Fetched, session: Session, *, moves: bool) -> None:
    """Point a new name at the image. One that is recorded stays as it is, unless it `moves`.

    An archive's name moves with its file, and a tag when the site has removed its image.
    """
    platform, lookup = str(session.platform), lookup_of(image)
    # The record is read again, because a clean-up may have taken the name along with the image.
    if lookup and not moves and lookup.store.names.get(name, platform):
        return
    names = fetched.destination_store.names
    entry = HistoryEntry(
        digest=fetched.image.record.digest,
        resolved=fetched.root_digest,
        private=fetched.needs_login,
        from_site=fetched.image.store in session.stores.sites,
    )
    try:
        with names.changing(name, platform):
            if moves or not names.get(name, platform):
                names.point(name, platform, entry)
    except StoreError as error:
        if fetched.image.store is fetched.destination_store:
            raise
        logger.warning("%s; the name %s is not recorded", error, name)  # the image runs from a site's store


def _name_by_digest(image: StoredImage, reference: Reference, session: Session) -> None:
    """Give a name to an image that was found by its digest alone. `ls` and `rm` need one; a killed pull leaves none."""
    store, record = image.store, image.record
    if store in session.stores.sites:
        return
    with ignoring(StoreError):
        if not any(name.current.digest == record.digest for name in store.names.all(reference.repository)):
            entry = HistoryEntry(digest=record.digest, resolved=reference.version, private=record.private)
            store.point(str(reference), str(session.platform), entry)
