"""What the text that a user gives as IMAGE stands for. Nothing here uses the network."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Union

from sifman.base import project
from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.files import sha256_hex
from sifman.base.log import ignoring, logger
from sifman.base.oci import digest_of
from sifman.base.pasted import strip_pasted
from sifman.base.platform import Platform
from sifman.base.reference import (
    Archive,
    Reference,
    Source,
    WebAddress,
    parse_archive,
    parse_reference,
    parse_web_address,
)
from sifman.base.settings import Settings
from sifman.base.text import excerpt, format_list, nearest
from sifman.images.environments import SyncRecord, find_environment, require_synced
from sifman.images.session import Session
from sifman.images.suggestions import suggest_own_name
from sifman.registry import catalogue, tags
from sifman.store.store import NameLookup
from sifman.store.stores import Stores

_ALIAS = re.compile(r"(?!localhost/)(?![^/]*\.[^/]*/)([a-z0-9][\w.-]*(?:/[a-z0-9][\w.-]*)*)(:\w[\w.-]*)?", re.A | re.I)
_LONGEST_ALIAS = 120
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")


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


def resolve(image: str, session: Session, *, match_stored: bool = True) -> ResolvedImage:
    """Return what IMAGE stands for.

    That is an archive, a web address, an ID, a project's environment or image, an alias or a reference, in this order.
    With `match_stored`, a pattern stands for the newest stored tag that fits it, if there is one.
    """
    text = strip_pasted(image)
    resolved: ResolvedImage
    if archive := parse_archive(text):
        resolved = _resolve_archive(archive, session)
    elif address := parse_web_address(text):
        resolved = _resolve_address(address, session, match_stored=match_stored)
    elif local_path(text):
        raise SifmanError(
            f"{text} is a file, not an image in a registry or the store",
            f"sifman import {text}",
            code="image-is-a-file",
        )
    elif digest := _digest_of_id(text, session.stores):
        resolved = ById(digest)
    elif spec := find_environment(text, session):
        record = require_synced(spec, session)
        resolved = ByEnvironment(digest=record.digest, spec=spec, record=record)
    elif locked := _locked_reference(text, session):
        resolved = resolve_reference(locked, session)
    else:
        resolved = resolve_base(text, session, match_stored=match_stored)
    logger.debug(
        "resolved %s for %s: %s, stored as %s",
        resolved.name or text,
        session.platform,
        type(resolved).__name__,
        resolved.digest or "nothing",
    )
    return resolved


def resolve_base(text: str, session: Session, *, match_stored: bool = True) -> ResolvedImage:
    """Return what a name in a project file stands for: an alias or a reference, and never one of the project's own."""
    alias = resolve_alias(text, session)
    return alias or resolve_reference(reference_for(text, session.settings), session, match_stored=match_stored)


def resolve_reference(
    reference: Reference, session: Session, *, match_stored: bool = True
) -> ByTag | ByPattern | ByDigest:
    """Return what the stores know of a reference. `match_stored` is as for `resolve`."""
    if reference.is_pattern:
        matches = tags.matching(reference.version, stored_tags(reference, session)) if match_stored else []
        if not matches:
            return ByPattern(reference)
        logger.info("%s is the newest stored match for %s", reference.tagged(matches[0]), reference.version)
        reference = reference.tagged(matches[0])
    lookup = session.stores.name(str(reference), str(session.platform))
    if not reference.digest:
        return ByTag(reference, lookup)
    return ByDigest(reference, lookup.digest if lookup else stored_digest(reference.digest, session), lookup)


def resolve_alias(text: str, session: Session) -> ByAlias | None:
    """Return the alias of this name, or None if the text may be something else.

    A name that can only be meant as an alias is an error, so that a slip does not pull a stranger's image.
    """
    name, stores = alias_name(text), session.stores
    if not name:
        return None
    if lookup := stores.alias(name, str(session.platform)):
        return ByAlias(lookup, reference_in(lookup.record.current.source))
    if any(store.aliases.has(name) for store in stores.common):
        platforms = [other.record.platform for other in stores.aliases(name) if other.record.name == name]
        hint = f"sifman alias set {name} IMAGE"
        if not platforms:
            raise NotFoundError(f"the alias {name} cannot be read", hint, code="damaged-record")
        raise NotFoundError(
            f"the alias {name} is set for {format_list(platforms)}, not for {session.platform}",
            hint,
            code="wrong-platform",
        )
    namespace = name.partition("/")[0] + "/"
    if "/" in name and any(store.aliases.has_any(namespace) for store in stores.common):
        similar = nearest(name, {other.record.name for other in stores.aliases(namespace)}, 3, cutoff=0)
        raise NotFoundError(
            f"there is no alias {name}" + (f"; {namespace} has {format_list(similar)}" if similar else ""),
            f"sifman alias ls; or docker.io/{name}, if you mean the image on Docker Hub",
            code="no-such-alias",
        )
    return None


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


def local_path(image: str | os.PathLike[str]) -> Path | None:
    """Return the file or folder that IMAGE names, if it has the form of a path."""
    if not isinstance(image, str):
        return Path(image).absolute()
    text = image if os.path.lexists(image) else strip_pasted(image)
    has_scheme = "://" in text or parse_archive(text)
    is_path = text.startswith(("/", "./", "../")) or (text.endswith((".sif", ".simg")) and not has_scheme)
    return Path(text).absolute() if is_path and not project.split_qualified_name(text) else None


def key_of(path: Path) -> str:
    """Return the key of an image outside the stores. A file that is rebuilt under its old name gets another.

    Users' pip packages lie in a folder of this name, so it must stay the same in later releases.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise NotFoundError(f"cannot open the image {path}: {error.strerror}", code="no-such-file") from error
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise SifmanError(f"the image {path} is neither a file nor a folder", code="not-an-image")
    version = "" if path.is_dir() else f" {status.st_size} {status.st_mtime_ns}"
    return sha256_hex(os.path.realpath(path) + version)[:12]


def alias_name(text: str) -> str | None:
    """Return the text as an alias is spelt, or None if it would be taken for a file, an ID or a name with a host."""
    match = _ALIAS.fullmatch(strip_pasted(text))
    if not match or len(match[0]) > _LONGEST_ALIAS or _ID.fullmatch(match[0]) or local_path(match[0]):
        return None
    return match[1].lower() + (match[2] or "")


def reference_for(text: str, settings: Settings) -> Reference:
    """Return the reference for a catalogue name or a registry name. Its tag may be a pattern."""
    match = re.fullmatch(r"([\w.-]+)([:@][^/]*)?", strip_pasted(text))
    if match and (entry := catalogue.load(settings.catalogues).get(match[1].lower())):
        return parse_reference(entry.repository + match[2], patterns=True) if match[2] else entry.reference
    return parse_reference(text, patterns=True)


def parse_origin(text: str) -> Source | None:
    """Return the reference, archive or address that a record names, or None if it names a file or a build."""
    with suppress(SifmanError):
        return (
            parse_archive(text) or parse_web_address(text) or (None if text.startswith("/") else parse_reference(text))
        )
    return None


def reference_in(text: str) -> Reference | None:
    """Return the reference that a record names, or None if it names anything else."""
    origin = parse_origin(text)
    return origin if isinstance(origin, Reference) else None


def stored_digest(root_digest: str, session: Session) -> str | None:
    """Return the stored image for this platform that a manifest's digest, an index's or an archive's stamp leads to."""
    stores = session.stores
    image = stores.recorded_image(stores.indexed_digest(root_digest, str(session.platform)) or root_digest)
    return image.record.digest if image and Platform.read(image.record.platform).rank_for(session.platform) else None


def stored_tags(reference: Reference, session: Session) -> list[str]:
    """Return the tags of a repository that the stores have for this platform."""
    records = (lookup.record for lookup in session.stores.names(f"{reference.repository}:"))
    return [record.name.rpartition(":")[2] for record in records if record.platform == str(session.platform)]


def archive_stamp(archive: Archive) -> str | None:
    """Return a digest of an archive's name, size and time, which stands for its content. None if the file is gone."""
    with ignoring(OSError):
        status = archive.path.stat()
        return digest_of(os.fsencode(f"{archive} {status.st_size} {status.st_mtime_ns}"))
    return None


def _resolve_archive(archive: Archive, session: Session) -> FromArchive:
    lookup = session.stores.name(str(archive), str(session.platform))
    digest = lookup.digest if lookup else None
    stamp = archive_stamp(archive)
    has_changed = stamp is not None and stored_digest(stamp, session) != digest
    return FromArchive(archive, None if has_changed else digest, lookup)


def _resolve_address(address: WebAddress, session: Session, *, match_stored: bool) -> ResolvedImage:
    """Return the address as a pasted reference or as a file's. What is stored under either name settles which."""
    as_file = FromWeb(address, session.stores.name(str(address), str(session.platform)))
    try:
        reference = parse_reference(address.url, patterns=True)
    except SifmanError:
        return as_file
    as_reference = resolve_reference(reference, session, match_stored=match_stored)
    if not isinstance(as_reference, ByTag) or as_reference.lookup:
        return as_reference
    return as_file if as_file.lookup else replace(as_reference, address=address)


def _digest_of_id(text: str, stores: Stores) -> str | None:
    """Return the digest that an ID stands for. An ID is 12 or more of its digits, as `ls` shows them."""
    match = _ID.fullmatch(text)
    if not match:
        return None
    digests = {digest for store in stores.all for digest in store.digests(match[1])}
    if len(digests) > 1:
        raise SifmanError(f"the ID {text} fits {len(digests)} images", "give more of its digits", code="ambiguous-id")
    if not digests:
        raise NotFoundError(f"no stored image has the ID {text}", "sifman ls", code="not-stored")
    return digests.pop()


def _locked_reference(name: str, session: Session) -> Reference | None:
    """Return what the lock file pins for a name, if the project around the working directory has that name."""
    current = project.find_project() if project.IMAGE_NAME.fullmatch(name) else None
    if not current or name not in current.images:
        return None
    locked = current.locked().get(name)
    if not locked or locked.image != current.images[name]:
        problem = f"pins {excerpt(locked.image)} for it" if locked else "does not pin it"
        raise SifmanError(
            f"{name} is {excerpt(current.images[name])}, but {current.lock_file} {problem}",
            "sifman lock",
            code="lock-out-of-date",
        )
    return locked.pinned(name, session.platform)
