"""Finding the store that an administrator's command is about, and the images that IMAGE means in it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.platform import Platform
from sifman.images.resolve import resolve
from sifman.images.resolved import ByPattern, lookup_of
from sifman.images.session import Session
from sifman.store.store import Store


def administered_sessions(session: Session) -> list[Session]:
    """Return a session for each store that the user offers to others, in which that store is the only one.

    That is the writable store if it is a site's, and otherwise each site store that the user can write to. A group's
    store comes after those. A personal store counts only where there is no site store.
    """
    own, sites = session.stores.writable, session.stores.sites
    if own.config.site or not sites:
        stores = [own]
    else:
        stores = [store for store in sites if os.access(store.root, os.W_OK)]
        stores += [own] if own.disk.is_shared else []
    if not stores:
        raise SifmanError(
            f"only its administrator can change the site's store {sites[0].root}",
            "the command as the owner of that folder",
            code="read-only-store",
        )
    return [_with_only(store, session) for store in stores]


def digests_in_store(image: str, session: Session, *, all_platforms: bool) -> list[str]:
    """Return the images that IMAGE means in the session's writable store, whether or not their files are there."""
    store, digests = session.stores.writable, []
    for platform in _platforms_in(store, session) if all_platforms else [session.platform]:
        with suppress(NotFoundError):  # as for an alias that is set for other platforms
            resolved = resolve(image, session.for_platform(platform), match_stored=False)
            if isinstance(resolved, ByPattern):
                raise SifmanError(
                    f"{resolved.name} is a pattern, and not one image", "sifman ls", code="pattern-refused"
                )
            lookup = lookup_of(resolved)
            if resolved.digest and (store.has_folder(resolved.digest) or (lookup and lookup.store is store)):
                digests.append(resolved.digest)
    return list(dict.fromkeys(digests))


def find_in_stores(image: str, sessions: Sequence[Session], *, all_platforms: bool) -> tuple[Session, list[str]]:
    """Return the first of the sessions whose store has IMAGE, and its digests there; or else the first, and none."""
    for session in sessions:
        if digests := digests_in_store(image, session, all_platforms=all_platforms):
            return session, digests
    return sessions[0], []


def _with_only(store: Store, session: Session) -> Session:
    settings = replace(session.settings, store=store.root, site_stores=(store.root,) if store.config.site else ())
    return Session.with_settings(settings, session.environ).for_platform(session.platform)


def _platforms_in(store: Store, session: Session) -> list[Platform]:
    """Return the session's platform, and then each other one for which the store has a name."""
    platforms = (Platform.read(lookup.record.platform) for lookup in store.names_and_aliases())
    return list(dict.fromkeys([session.platform, *platforms]))
