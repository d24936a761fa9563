"""Aliases, which are a team's own names for images, such as ml/production; and the history of any name."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.log import logger
from sifman.base.reference import Reference, parse_origin
from sifman.base.text import excerpt
from sifman.images.environments import refuse_package_layer
from sifman.images.listing import utc_time
from sifman.images.pull import PullOptions, ensure_pulled, settle_with_server
from sifman.images.resolve import alias_name, resolve
from sifman.images.resolved import require_lookup, source_of
from sifman.images.session import Session
from sifman.images.user_packages import warn_of_packages_left_behind
from sifman.store.records import HistoryEntry
from sifman.store.store import Store, StoredImage


@dataclass(frozen=True)
class HistoryStep:
    """What a name meant from some moment on. `history --json` and `alias --json` print these fields."""

    name: str
    platform: str
    digest: str
    action: str
    source: str | None
    user: str
    time: datetime
    origin: str | None = None
    """For a built image: its recipe and its base."""


def require_alias_name(text: str) -> str:
    """Return the text as an alias is spelt, or raise an error that says which names can be aliases."""
    if name := alias_name(text):
        return name
    raise SifmanError(
        f"'{excerpt(text)}' cannot be an alias: it would be taken for a file, an ID or a name with a host",
        "letters, digits, '_', '.' and '-' in parts joined by '/', such as ml/production",
        code="invalid-name",
    )


def set_alias(alias: str, image: str, session: Session, options: PullOptions) -> HistoryStep:
    """Point an alias at the image that IMAGE is now, which is pulled if need be."""
    name = require_alias_name(alias)
    resolved = settle_with_server(resolve(image, session), session)
    stored = ensure_pulled(resolved, session, options)
    refuse_package_layer(stored, image)
    stored = session.stores.privacy.for_alias(stored, resolved.name or image)
    origin = source_of(resolved) or parse_origin(stored.record.origin)
    source = str(origin.at(stored.record.digest)) if isinstance(origin, Reference) else ""
    return point_alias(name, stored, source, session)


def point_alias(name: str, image: StoredImage, source: str, session: Session, action: str = "set") -> HistoryStep:
    """Point an alias at a stored image, and hold that. `source` is where it can be pulled again, if anywhere."""
    store, digest, platform = session.stores.writable, image.record.digest, str(session.platform)
    old = session.stores.alias(name, platform)
    if old and old.digest != digest:
        warn_if_others_are_affected(store, name)
        warn_of_packages_left_behind(name, old.digest, session)
    origin = str(image.record.how_built or "")
    entry = HistoryEntry(digest=digest, resolved=digest, action=action, source=source, origin=origin)
    store.point(name, platform, entry, old.record.history if old else (), alias=True)
    if not session.stores.image(digest, "found") and not source:
        raise SifmanError(
            f"a clean-up removed the image of {name} just before the alias held it",
            "the command again",
            code="removed-meanwhile",
        )
    return _step(name, platform, entry, session)


def remove_alias(alias: str, session: Session, *, all_platforms: bool) -> None:
    """Remove an alias and its hold from the writable store. The image stays."""
    name, store = require_alias_name(alias), session.stores.writable
    records = [
        record
        for record in store.aliases.all(name)
        if record.name == name and (all_platforms or record.platform == str(session.platform))
    ]
    if not records:
        raise NotFoundError(f"the store {store.root} has no alias {name}", "sifman alias ls", code="no-such-alias")
    warn_if_others_are_affected(store, name)
    for record in records:
        store.remove_name(record, alias=True)


def list_aliases(session: Session) -> list[HistoryStep]:
    """Return the latest step of each alias."""
    records = (lookup.record for lookup in session.stores.aliases())
    return [_step(record.name, record.platform, record.current, session) for record in records]


def history_of(image: str, session: Session) -> list[HistoryStep]:
    """Return the history of an alias or a tag, newest first."""
    record = require_lookup(resolve(image, session), session).record
    return [_step(record.name, record.platform, entry, session) for entry in reversed(record.history)]


def warn_if_others_are_affected(store: Store, name: str) -> None:
    """Warn that a name is about to change, if other people use the store."""
    if store.disk.is_shared or store.config.site:
        logger.warning("this changes %s for everyone who uses the store %s", name, store.root)


def _step(name: str, platform: str, entry: HistoryEntry, session: Session) -> HistoryStep:
    origin = entry.origin
    if not origin and not entry.source and (image := session.stores.recorded_image(entry.digest)):
        origin = str(image.record.how_built or "")  # release 0.1.0 wrote none, and neither does a pull
    return HistoryStep(
        name=name,
        platform=platform,
        digest=entry.digest,
        action=entry.action,
        source=entry.source or None,
        user=entry.user,
        time=utc_time(entry.time),
        origin=origin or None,
    )
