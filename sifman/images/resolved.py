"""The kinds of thing that an IMAGE can stand for, and what can be asked of any of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import NotFoundError
from sifman.base.reference import (
    Archive,
    Reference,
    Source,
    WebAddress,
)
from sifman.base.text import format_list
from sifman.images.environments import SyncRecord
from sifman.images.session import Session
from sifman.images.suggestions import suggest_own_name
from sifman.store.store import NameLookup


@dataclass(frozen=True)
class ByTag:
    """A reference with a tag. `lookup` is a store's record of the tag, if it has been pulled."""

    reference: Reference
    lookup: NameLookup | None
    address: WebAddress | None = None
    """The address that the user has typed, while only its server can tell whether that is a file's instead."""

    @property
    def name(self) -> str:
        """The reference as text, with its registry and repository."""
        return str(self.reference)

    @property
    def digest(self) -> str | None:
        """The image that the tag points at in the stores."""
        return self.lookup.digest if self.lookup else None


@dataclass(frozen=True)
class ByPattern:
    """A reference whose tag has * or ?, and for which no tag has been chosen yet."""

    reference: Reference

    @property
    def name(self) -> str:
        """The full reference, with its pattern."""
        return str(self.reference)

    @property
    def digest(self) -> None:
        """None, because a pattern points at no image."""
        return None


@dataclass(frozen=True)
class ByDigest:
    """A reference with the digest of a manifest or an index. `digest` is the stored image that it leads to."""

    reference: Reference
    digest: str | None
    lookup: NameLookup | None

    @property
    def name(self) -> str:
        """The reference as text, with its registry and repository."""
        return str(self.reference)


@dataclass(frozen=True)
class ByAlias:
    """An alias. `reference` is where its image can be pulled again; a built or imported image has none."""

    lookup: NameLookup
    reference: Reference | None

    @property
    def name(self) -> str:
        """The name of the alias, as the store spells it."""
        return self.lookup.record.name

    @property
    def digest(self) -> str:
        """The image that the alias points at."""
        return self.lookup.digest


@dataclass(frozen=True)
class ById:
    """A stored image, asked for by the start of its digest."""

    digest: str

    @property
    def name(self) -> str | None:
        """None, because an ID says nothing about the image's names."""
        return None


@dataclass(frozen=True)
class ByEnvironment(ById):
    """A project's environment as it was last synced. `digest` is its package layer."""

    spec: EnvironmentSpec
    record: SyncRecord

    @property
    def name(self) -> str:
        """The project file and the environment's name."""
        return self.spec.qualified_name


@dataclass(frozen=True)
class FromArchive:
    """An image in a Docker or OCI archive. `digest` is the stored image, unless the file has changed since."""

    archive: Archive
    digest: str | None
    lookup: NameLookup | None

    @property
    def name(self) -> str:
        """The archive as KIND:FILE[:NAME]."""
        return str(self.archive)


@dataclass(frozen=True)
class FromWeb:
    """A SIF on a web server. `lookup` is a store's record of its address, if it has been pulled."""

    address: WebAddress
    lookup: NameLookup | None

    @property
    def name(self) -> str:
        """The address, with its scheme."""
        return str(self.address)

    @property
    def digest(self) -> str | None:
        """The image that the address points at in the stores."""
        return self.lookup.digest if self.lookup else None


ResolvedImage = Union[ByTag, ByPattern, ByDigest, ByAlias, ById, FromArchive, FromWeb]
"""What an IMAGE stands for. Its `digest` is what the stores' records say, whether or not the file is still there."""


def source_of(image: ResolvedImage) -> Source | None:
    """Return where the image can be had, if anywhere."""
    if isinstance(image, ById):
        return None
    if isinstance(image, FromWeb):
        return image.address
    return image.archive if isinstance(image, FromArchive) else image.reference


def lookup_of(image: ResolvedImage) -> NameLookup | None:
    """Return the record of the image's name, if a store has one."""
    return None if isinstance(image, (ById, ByPattern)) else image.lookup


def require_digest(image: ResolvedImage, session: Session) -> str:
    """Return the digest that the stores have for the image, or raise an error if they know of none."""
    if not image.digest:
        raise not_stored(image, session)
    return image.digest


def require_lookup(image: ResolvedImage, session: Session) -> NameLookup:
    """Return the record of the image's name, or raise an error if no store has one."""
    lookup = lookup_of(image)
    if not lookup:
        raise not_stored(image, session)
    return lookup


def not_stored(image: ResolvedImage, session: Session) -> NotFoundError:
    """Return the error for an image that no store has. It says so if another platform's image is there."""
    name = image.name or f"the image {image.digest}"
    if isinstance(image, ByTag) and image.address:
        name = str(image.address)
    records = (lookup.record for lookup in session.stores.names(name))
    platforms = [record.platform for record in records if record.name == name]
    if others := [platform for platform in platforms if platform != str(session.platform)]:
        return NotFoundError(
            f"{name} is stored for {format_list(others)}, not for {session.platform}",
            f"--platform {others[0]}",
            code="wrong-platform",
        )
    if source_of(image):
        hint = f"sifman ls, or sifman pull {name}"
    else:
        hint = "sifman verify --repair, or import the file again"
    error = NotFoundError(f"{name} is not in the store", hint, code="not-stored")
    suggest_own_name(error, name, session)
    return error
