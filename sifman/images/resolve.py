"""What the text that a user gives as IMAGE stands for. Nothing here uses the network."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from sifman.base import project
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.oci import digest_of
from sifman.base.pasted import strip_pasted
from sifman.base.platform import Platform
from sifman.base.reference import (
    Archive,
    Reference,
    WebAddress,
    parse_archive,
    parse_reference,
    parse_web_address,
    reference_in,
)
from sifman.base.settings import Settings
from sifman.base.text import excerpt, format_list, nearest
from sifman.images.environments import find_environment, require_synced
from sifman.images.paths import local_path
from sifman.images.resolved import (
    ByAlias,
    ByDigest,
    ByEnvironment,
    ById,
    ByPattern,
    ByTag,
    FromArchive,
    FromWeb,
    ResolvedImage,
)
from sifman.images.session import Session
from sifman.registry import catalogue, tags
from sifman.store.stores import Stores

_ALIAS = re.compile(r"(?!localhost/)(?![^/]*\.[^/]*/)([a-z0-9][\w.-]*(?:/[a-z0-9][\w.-]*)*)(:\w[\w.-]*)?", re.A | re.I)
_LONGEST_ALIAS = 120
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")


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
