"""What a pull asks of a registry or an archive: the tags, the manifest and the blobs.

This module brings the HTTP libraries, which are slow to load. A start of a stored image must not import it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

from sifman.base.errors import CorruptBlobError, NotFoundError, OfflineError, SifmanError
from sifman.base.log import logger
from sifman.base.oci import OciImage, SifArtifact
from sifman.base.platform import Platform
from sifman.base.reference import Archive, Reference, Source, WebAddress
from sifman.base.text import format_list
from sifman.images.admission import admit_unchecked
from sifman.images.kept_signatures import has_signature, keep_signature
from sifman.images.resolve import archive_stamp, stored_digest, stored_tags
from sifman.images.session import Session
from sifman.images.signatures import find_signature
from sifman.images.web_sif import OnWebServer
from sifman.registry.access import require_online, with_repository
from sifman.registry.archive import open_archive
from sifman.registry.client import Repository
from sifman.registry.faults import RetryableError
from sifman.registry.manifests import resolve_platform
from sifman.registry.tags import matching, suggestions
from sifman.registry.transport import Transport
from sifman.store.store import Store
from sifman.store.workspaces import workspace

T = TypeVar("T")


@dataclass(frozen=True)
class Download:
    """One platform's image, whose manifest has been read and whose blobs can be."""

    manifest: OciImage | SifArtifact
    origin: str
    """Where a store's record will say that the image came from."""
    read_blob: Callable[[str, int], Generator[bytes, None, None]]
    """Takes a blob's digest and size, and yields its bytes."""


class Remote(Protocol):
    """What a registry or an archive has under a name. So far only its digest is known."""

    root_digest: str
    """The digest of the index or the manifest, or an archive's stamp."""
    needs_login: bool

    def open(self, store: Store) -> AbstractContextManager[Download]:
        """Read the manifest for the session's platform. Any temporary file goes into `store`."""

    def signed_digest(self, store: Store) -> str | None:
        """Return the image's digest once it has the signatures that the rules demand, or None if they demand none.

        The signatures are kept in `store`. A missing one is an error.
        """


def with_remote(source: Source, name: str, session: Session, action: Callable[[Remote | OnWebServer], T]) -> T:
    """Return `action` of what `source` has. For a reference, it is tried at each mirror and then at the registry."""
    if isinstance(source, Reference):
        session.policy.require_allowed(source, name)
    else:
        admit_unchecked(source, name, session)
    if isinstance(source, Archive):
        return action(_InArchive(source, name, session.platform))
    require_online(session.settings, f"{name} is not in the store")
    if isinstance(source, WebAddress):
        with closing(Transport(session.settings, session.environ)) as transport:
            return action(OnWebServer(source, transport))
    return with_repository(
        source,
        session.settings,
        session.environ,
        lambda repository: action(_InRegistry(repository, source, name, session)),
    )


def list_tags(reference: Reference, session: Session) -> list[str]:
    """Return all tags of a repository, newest first."""
    return with_repository(reference, session.settings, session.environ, Repository.tags, listing=True)


def matching_references(pattern: Reference, session: Session) -> list[Reference]:
    """Return the references that fit a tag pattern, best first. None at all is an error.

    If the registry cannot be asked, the stored tags serve.
    """
    try:
        known = list_tags(pattern, session)
    except (RetryableError, OfflineError) as error:
        known = matching(pattern.version, stored_tags(pattern, session))
        if not known:
            raise
        logger.warning("%s; choosing among the stored tags", error)
    if matches := matching(pattern.version, known):
        return [pattern.tagged(tag) for tag in matches]
    similar = f"; the nearest are {format_list(suggestions(pattern.version, known))}" if known else ""
    raise NotFoundError(
        f"no tag of {pattern.repository} fits {pattern.tag}{similar}",
        f"sifman tags {pattern.repository}",
        code="no-matching-tag",
    )


class _InRegistry:
    def __init__(self, repository: Repository, reference: Reference, name: str, session: Session) -> None:
        self.root_digest = repository.digest(reference.version)
        self.needs_login = not repository.is_public(self.root_digest)
        self._repository = repository
        self._reference = reference
        self._name = name
        self._session = session

    @cached_property
    def _manifest(self) -> OciImage | SifArtifact:
        return resolve_platform(self._repository, self._name, self.root_digest, self._session.platform)

    @contextmanager
    def open(self, store: Store) -> Iterator[Download]:
        yield Download(self._manifest, origin=self._manifest.origin, read_blob=self._repository.blob)

    def signed_digest(self, store: Store) -> str | None:
        session = self._session
        rules = session.policy.signature_rules(self._reference)
        if not rules:
            return None
        stored = stored_digest(self.root_digest, session)
        if stored and all(has_signature(stored, rule, store, session) for rule in rules):
            return stored
        digest = self._manifest.digest
        roots = [] if self._reference.digest == digest else [self.root_digest]
        for rule in rules:
            if not has_signature(digest, rule, store, session):
                signature = find_signature(self._repository, digest, roots, rule, self._name)
                keep_signature(digest, signature, store, session)
        return digest


class _InArchive:
    def __init__(self, archive: Archive, name: str, platform: Platform) -> None:
        stamp = archive_stamp(archive)
        if not stamp:
            raise NotFoundError(f"{archive.path} does not exist, or is closed to you", code="no-such-file")
        self.root_digest = stamp
        self.needs_login = False
        self._archive = archive
        self._name = name
        self._platform = platform

    @contextmanager
    def open(self, store: Store) -> Iterator[Download]:
        with workspace(store.disk) as folder, open_archive(self._archive, folder) as repository:
            manifest = resolve_platform(repository, self._name, repository.root_digest, self._platform)
            try:
                yield Download(manifest, origin=str(self._archive), read_blob=repository.blob)
            except CorruptBlobError as error:  # reading the file a second time would not help
                raise SifmanError(
                    f"{self._archive.path}: {error}", "copy or write the archive again", code="damaged-archive"
                ) from error

    def signed_digest(self, store: Store) -> None:
        """Return None, because `with_remote` has refused an archive if a rule asks for a signature."""
