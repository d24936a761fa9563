"""What the text that a user gives as IMAGE stands for. Nothing here uses the network."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from sifman.base import log, project
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.frozen import frozen
from sifman.base.oci import digest_of
from sifman.base.pasted import tidy
from sifman.base.platform import Platform, parse_platform
from sifman.base.reference import Archive, Reference, parse_archive, parse_reference
from sifman.base.settings import Settings, load_settings
from sifman.base.text import excerpt, format_list, nearest
from sifman.registry import catalogue, tags
from sifman.store.stores import NameLookup, Stores

_ALIAS = re.compile(r"(?!localhost/)(?![^/]*\.[^/]*/)([a-z0-9][\w.-]*(?:/[a-z0-9][\w.-]*)*)(:\w[\w.-]*)?", re.A | re.I)
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")


@frozen
class Session:
    """What a name is looked up in."""

    settings: Settings
    stores: Stores
    platform: Platform

    @classmethod
    def load(cls, platform: str | None = None) -> Session:
        settings = load_settings()
        return cls(settings, Stores(settings), parse_platform(platform))


@frozen
class Meaning:
    name: str | None
    """None for an ID."""
    source: Reference | Archive | None = None
    """Where it can be had. The tag is still a pattern if no stored image fits."""
    digest: str | None = None
    """What the stores say that it is, whether or not they still have that."""
    named: NameLookup | None = None


def local_path(image: str | os.PathLike[str]) -> Path | None:
    """The file or folder that IMAGE names, if it has the form of a path."""
    if not isinstance(image, str):
        return Path(image).absolute()
    text = image if os.path.lexists(image) else tidy(image)
    has_scheme = "://" in text or parse_archive(text)
    has_form = text.startswith(("/", "./", "../")) or (text.endswith((".sif", ".simg")) and not has_scheme)
    return Path(text).absolute() if has_form else None


def alias_name(text: str) -> str | None:
    """The text as an alias is spelt, if it can be one."""
    found = _ALIAS.fullmatch(tidy(text))
    usable = found and len(found[0]) <= 120 and not _ID.fullmatch(found[0]) and not local_path(found[0])
    return found[1].lower() + (found[2] or "") if found and usable else None


def meaning_of(image: str, session: Session, *, stored_match: bool = True) -> Meaning:
    """With `stored_match`, a pattern means the newest stored image that fits it."""
    text = tidy(image)
    if archive := parse_archive(text):
        return _of_archive(archive, session)
    if local_path(text):
        raise SifmanError(f"{text} is a file, not an image in a registry or the store", f"sifman import {text}")
    if digest := _by_id(text, session.stores):
        return Meaning(None, digest=digest)
    if pinned := _in_project(text, session):
        return of_reference(pinned, session)
    return of_alias(text, session) or of_reference(
        reference_for(text, session.settings), session, stored_match=stored_match
    )


def reference_for(text: str, settings: Settings) -> Reference:
    """A catalogue name or a registry reference. Its tag may be a pattern."""
    found = re.fullmatch(r"([\w.-]+)([:@][^/]*)?", tidy(text))
    if found and (entry := catalogue.load(settings.catalogues).get(found[1].lower())):
        return parse_reference(entry.repository + found[2], patterns=True) if found[2] else entry.reference
    return parse_reference(text, patterns=True)


def of_reference(reference: Reference, session: Session, *, stored_match: bool = True) -> Meaning:
    stores, platform = session.stores, str(session.platform)
    if reference.is_pattern:
        matches = tags.matching(reference.version, stored_tags(reference, session)) if stored_match else []
        if not matches:
            return Meaning(str(reference), reference)
        log.info("%s is the newest stored match for %s", reference.tagged(matches[0]), reference.version)
        reference = reference.tagged(matches[0])
    if named := stores.name(str(reference), platform):
        return Meaning(str(reference), reference, named.record.current.digest, named)
    return Meaning(str(reference), reference, reference.digest and known_digest(reference.digest, session))


def known_digest(top: str, session: Session) -> str | None:
    """The stored image that a manifest's or an index's digest leads to."""
    image = session.stores.recorded_image(session.stores.indexed_digest(top, str(session.platform)) or top)
    return image.record.digest if image and Platform.read(image.record.platform).rank_for(session.platform) else None


def stored_tags(reference: Reference, session: Session) -> list[str]:
    records = (named.record for named in session.stores.names(f"{reference.repository}:"))
    return [record.name.rpartition(":")[2] for record in records if record.platform == str(session.platform)]


def of_alias(text: str, session: Session) -> Meaning | None:
    name, stores = alias_name(text), session.stores
    if not name:
        return None
    if named := stores.alias(name, str(session.platform)):
        pointer = named.record.current
        return Meaning(name, parse_source(pointer.source), pointer.digest, named)
    if any(store.aliases.has(name) for store in stores.common):
        others = [item.record.platform for item in stores.aliases(name) if item.record.name == name]
        problem = f"is set for {format_list(others)}, not for {session.platform}" if others else "cannot be read"
        raise NotFoundError(f"the alias {name} {problem}", f"sifman alias set {name} IMAGE")
    namespace = name.partition("/")[0] + "/"
    if "/" in name and any(store.aliases.has_any(namespace) for store in stores.common):
        close = nearest(name, {item.record.name for item in stores.aliases(namespace)}, 3, cutoff=0)
        raise NotFoundError(
            f"there is no alias {name}" + (f"; {namespace} has {format_list(close)}" if close else ""),
            f"sifman alias ls; or docker.io/{name}, if you mean the image on Docker Hub",
        )
    return None


def not_stored(meaning: Meaning, session: Session) -> NotFoundError:
    name = meaning.name or f"the image {meaning.digest}"
    records = (named.record for named in session.stores.names(name))
    if others := [item.platform for item in records if item.name == name and item.platform != str(session.platform)]:
        return NotFoundError(
            f"{name} is stored for {format_list(others)}, not for {session.platform}", f"--platform {others[0]}"
        )
    hint = f"sifman ls, or sifman pull {name}" if meaning.source else "sifman verify --repair, or import the file again"
    return NotFoundError(f"{name} is not in the store", hint)


def parse_source(text: str) -> Reference | Archive | None:
    """Where a record says that its image came from, if sifman can go back there."""
    with suppress(SifmanError):
        return parse_archive(text) or (None if text.startswith("/") else parse_reference(text))
    return None


def stamp_of(archive: Archive) -> str | None:
    """Stands for an archive's content without reading it. None if the file is gone."""
    with suppress(OSError):
        status = archive.path.stat()
        return digest_of(os.fsencode(f"{archive} {status.st_size} {status.st_mtime_ns}"))
    return None


def _of_archive(archive: Archive, session: Session) -> Meaning:
    named = session.stores.name(str(archive), str(session.platform))
    if stamp := stamp_of(archive):
        digest = known_digest(stamp, session)
        return Meaning(
            str(archive), archive, digest if named and named.record.current.digest == digest else None, named
        )
    return Meaning(str(archive), archive, named.record.current.digest if named else None, named)


def _by_id(text: str, stores: Stores) -> str | None:
    """An ID is 12 or more digits of an image's digest, as `ls` shows them."""
    found = _ID.fullmatch(text)
    if not found:
        return None
    matches = {digest for store in stores.all for digest in store.digests(found[1])}
    if len(matches) > 1:
        raise SifmanError(f"the ID {text} fits {len(matches)} images", "give more of its digits")
    if not matches:
        raise NotFoundError(f"no stored image has the ID {text}", "sifman ls")
    return matches.pop()


def _in_project(name: str, session: Session) -> Reference | None:
    found = project.find_project() if project.NAME.fullmatch(name) else None
    if not found or name not in found.images:
        return None
    locked = found.locked().get(name)
    if not locked or locked.image != found.images[name]:
        problem = f"pins {excerpt(locked.image)} for it" if locked else "does not pin it"
        raise SifmanError(f"{name} is {excerpt(found.images[name])}, but {found.lock_file} {problem}", "sifman lock")
    return locked.pinned(name, session.platform)
