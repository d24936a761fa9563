"""Which versions an entry of a site file stands for today. A registry is asked only for tag lists and digests."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sifman.base.errors import NotFoundError, PlatformError, SifmanError
from sifman.base.log import logger
from sifman.base.platform import Platform
from sifman.base.reference import Reference, parse_reference
from sifman.base.remembered import remembered
from sifman.base.text import excerpt, format_list
from sifman.cluster.site.file import INVALID, Entry
from sifman.container.compatibility import requirements_of
from sifman.container.partitions import Partition
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.verdict import check_compatibility
from sifman.images.facts import ImageFacts
from sifman.images.resolve import reference_for, resolve_alias, stored_digest
from sifman.images.resolved import ByAlias
from sifman.images.session import Session
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.manifests import platforms as offered_platforms
from sifman.registry.manifests import resolve_platform
from sifman.registry.tags import matching
from sifman.registry.transport import Transport


@dataclass(frozen=True)
class Version:
    """One version of a module, and the image that it should have."""

    tag: str
    image: str
    """The name under which the store has the image: a reference with that tag, or an alias."""
    root_digest: str
    """The digest of the index or the manifest in the registry, or else of the stored image."""
    source: Reference | None
    """Where to pull it from, by that digest. It is None for an image that only the store has."""


@dataclass(frozen=True)
class Wanted:
    """The versions of one entry."""

    versions: Sequence[Version]
    errors: Sequence[SifmanError] = ()
    """Why some of them, or all, could not be found out."""


class VersionFinder:
    """Finds the versions of entries. Several threads may use one, and they share its connections."""

    def __init__(self, session: Session, transport: Transport, partitions: Sequence[Partition]) -> None:
        self._session = session
        self._transport = transport
        self._partitions = partitions
        self._withdrawn = set(session.stores.writable.withdrawals.files())

    def wanted(self, entry: Entry) -> Wanted:
        """Return the versions that an entry stands for, and the errors on the way."""
        try:
            aliases = self._aliases(entry)
            references = [] if aliases else _references(entry, self._session)
            stored = aliases or [version for tag in references if (version := self._imported(entry, tag))]
            references = [it for it in references if it.tag not in [version.tag for version in stored]]
            found = self._in_registry(entry, references) if references else Wanted(())
        except SifmanError as error:
            return Wanted((), [error])
        versions = [*(version for version in stored if version.root_digest not in self._withdrawn), *found.versions]
        return Wanted(versions, found.errors) if versions else Wanted((), [_withdrawn(stored[0].image)])

    def digests_by_platform(self, version: Version, platforms: Sequence[Platform]) -> dict[str, str]:
        """Return the version's image for each platform that it has, from its manifests. It must have at least one."""
        if not version.source:
            return {str(platforms[0]): version.root_digest}

        def ask(repository: Repository) -> dict[str, str]:
            digests, errors = {}, []
            for platform in platforms:
                try:
                    digests[str(platform)] = resolve_platform(
                        repository, version.image, version.root_digest, platform
                    ).digest
                except PlatformError as error:
                    errors.append(error)
            if not digests:
                raise errors[0]
            return digests

        settings, environ = self._session.settings, self._session.environ
        return with_repository(version.source, settings, environ, ask, transport=self._transport)

    # Images that only the store has.

    def _aliases(self, entry: Entry) -> list[Version]:
        """Return the versions of an entry whose image is an alias, such as one that the site has built."""
        stem = entry.image.partition(":")[0]
        names = [f"{stem}:{tag}" for tag in entry.tags] or [entry.image]
        session = self._session.for_platform(entry.options.platforms[0])
        found = [resolve_alias(name, session) for name in names if not re.search("[*?@]", name)]
        aliases = [alias for alias in found if isinstance(alias, ByAlias)]
        if aliases and (len(aliases) < len(names) or len(entry.options.platforms) > 1):
            raise SifmanError(
                f"{stem} is an alias, so each of its tags must be in the store, and it can have only one platform",
                code=INVALID,
            )
        return [
            Version(
                tag=alias.name.partition(":")[2] or "latest", image=alias.name, root_digest=alias.digest, source=None
            )
            for alias in aliases
        ]

    def _imported(self, entry: Entry, reference: Reference) -> Version | None:
        """Return the version of a tag that names an imported file, whose digest in the registry nobody knows."""
        record = self._session.stores.writable.names.get(str(reference), str(entry.options.platforms[0]))
        if not record or len(entry.options.platforms) > 1 or not record.current.is_unverified_import:
            return None
        return Version(tag=reference.version, image=record.name, root_digest=record.current.digest, source=None)

    # Images in a registry.

    def _in_registry(self, entry: Entry, references: Sequence[Reference]) -> Wanted:
        nodes = self._nodes_for(entry)

        def ask(repository: Repository) -> Wanted:
            all_tags = functools.cache(repository.tags)
            versions: dict[str, Version] = {}
            errors = []
            for reference in references:
                tags = matching(reference.version, all_tags()) if reference.is_pattern else [reference.tag or ""]
                try:
                    counting = self._counting(entry, reference, tags, repository, nodes)
                    found = list(itertools.islice(counting, entry.keep))
                    if not found:
                        raise _nothing_counts(reference, tags, is_checked=bool(nodes))
                    versions |= {version.tag: version for version in found if version.tag not in versions}
                except NotFoundError as error:
                    errors.append(error)
            if not versions:  # a mirror that lacks the repository must make way for the registry
                raise errors[0]
            return Wanted(list(versions.values()), [error for error in errors if error.code != "image-withdrawn"])

        settings, environ = self._session.settings, self._session.environ
        is_listing = any(reference.is_pattern for reference in references)
        return with_repository(references[0], settings, environ, ask, listing=is_listing, transport=self._transport)

    def _counting(
        self, entry: Entry, reference: Reference, tags: Sequence[str], repository: Repository, nodes: Sequence[NodeInfo]
    ) -> Iterator[Version]:
        """Yield the versions of those tags that count. The registry is asked only as far as they are taken."""
        for tag in tags:
            root_digest = reference.digest or repository.digest(tag)
            version = Version(
                tag=tag, image=str(reference.tagged(tag)), root_digest=root_digest, source=reference.at(root_digest)
            )
            if self._is_withdrawn(version, entry.options.platforms, repository):
                logger.debug("%s is withdrawn, so it does not count", version.image)
                continue
            runs = functools.partial(self._runs_on, nodes, version, repository)
            if not nodes or remembered("fits", repr((version, nodes)), runs, self._session.environ):
                yield version

    def _is_withdrawn(self, version: Version, platforms: Sequence[Platform], repository: Repository) -> bool:
        """Return whether the site has withdrawn the version's image for any of the platforms."""
        if not self._withdrawn:
            return False
        stored = [stored_digest(version.root_digest, self._session.for_platform(platform)) for platform in platforms]
        if all(stored):
            return not self._withdrawn.isdisjoint(stored)
        ask = functools.partial(offered_platforms, repository, version.image, version.root_digest)
        offered = remembered("platforms", version.root_digest, ask, self._session.environ)
        return not self._withdrawn.isdisjoint(offered.values())

    def _runs_on(self, nodes: Sequence[NodeInfo], version: Version, repository: Repository) -> bool:
        """Return whether the version runs on all the nodes, judged by its description as `sifman tags --fits` does."""
        for architecture in sorted({node.architecture for node in nodes}):
            try:
                manifest = resolve_platform(repository, version.image, version.root_digest, Platform(architecture))
            except PlatformError:
                return False
            requirements = requirements_of(ImageFacts.of_manifest(manifest, version.image), self._session.settings)
            if not all(check_compatibility(requirements, it).runs for it in nodes if it.architecture == architecture):
                return False
        return True

    def _nodes_for(self, entry: Entry) -> list[NodeInfo]:
        """Return the kinds of node on which the entry's tags must run."""
        if entry.fits is None:
            return []
        if unknown := [name for name in entry.fits if all(partition.name != name for partition in self._partitions)]:
            raise _not_surveyed(f"the partition {excerpt(unknown[0])}")
        architectures = [platform.architecture for platform in entry.options.platforms]
        nodes = [
            partition.machine
            for partition in self._partitions
            if partition.machine.architecture in architectures
            and (partition.name in entry.fits if entry.fits else partition.machine.has_gpu_driver)
        ]
        if not nodes:
            raise _not_surveyed(f"a partition with GPUs and {format_list(architectures)} processors")
        return nodes


def _references(entry: Entry, session: Session) -> list[Reference]:
    """Return the tags and patterns that an entry names. One that is pinned has both its tag and its digest."""
    name, _, digest = entry.image.partition("@")
    reference = reference_for(name, session.settings)
    if digest:
        if entry.tags or reference.is_pattern or not name.endswith(f":{reference.tag}"):
            raise SifmanError(
                f"{entry.image} needs one tag, which is the module's version", "NAME:TAG@DIGEST", code=INVALID
            )
        pinned = reference_for(entry.image, session.settings)
        return [Reference(host=pinned.host, path=pinned.path, tag=reference.tag, digest=pinned.digest)]
    tags = [*(entry.tags or [reference.version]), *filter(None, [entry.default])]
    return [parse_reference(f"{reference.repository}:{tag}", patterns=True) for tag in dict.fromkeys(tags)]


def _nothing_counts(reference: Reference, tags: Sequence[str], *, is_checked: bool) -> NotFoundError:
    if not tags:
        return NotFoundError(
            f"no tag of {reference.repository} fits {reference.tag}",
            f"sifman tags {reference.repository}",
            code="no-matching-tag",
        )
    if not is_checked:
        return _withdrawn(str(reference))
    return NotFoundError(
        f"every tag of {reference} fails on the surveyed partitions, or is withdrawn",
        f"sifman check {reference.tagged(tags[0])}",
        code="no-compatible-tag",
    )


def _withdrawn(image: str) -> NotFoundError:
    return NotFoundError(f"the image of {image} is withdrawn", "another tag in the site file", code="image-withdrawn")


def _not_surveyed(what: str) -> NotFoundError:
    return NotFoundError(f"'fits' needs a survey of {what}", "sifman survey, with this store", code="not-surveyed")
