"""Doing something with a repository: at each mirror in turn, and then at the registry itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import TypeVar

from sifman.base.errors import IncompatibleError, OfflineError, SifmanError, StoreError
from sifman.base.log import logger
from sifman.base.reference import Reference
from sifman.base.settings import Settings
from sifman.registry.client import Repository
from sifman.registry.faults import UnreachableError
from sifman.registry.mirrors import endpoints
from sifman.registry.transport import Transport

T = TypeVar("T")


def require_online(settings: Settings, what: str) -> None:
    if settings.offline:
        raise OfflineError(f"{what}, and the setting offline is on", "do that on a login node, or set SIFMAN_OFFLINE=0")


def with_repository(
    reference: Reference,
    settings: Settings,
    environ: Mapping[str, str],
    action: Callable[[Repository], T],
    *,
    listing: bool = False,
) -> T:
    """`listing` asks the registry first, because a mirror knows only the tags that somebody has pulled."""
    require_online(settings, f"{reference.repository} must be asked for")
    places = endpoints(reference, settings, environ)
    if listing:
        places.insert(0, places.pop())
    failures = []
    with closing(Transport(settings, environ)) as transport:
        transport.insecure |= {place.host for place in places if place.insecure}
        for place, following in zip(places, [*places[1:], None]):
            try:
                return action(Repository(reference.repository, place, transport))
            except SifmanError as error:
                unreachable = isinstance(error, UnreachableError)
                if isinstance(error, (StoreError, IncompatibleError)) or (
                    listing and not place.is_mirror and not unreachable
                ):
                    raise
                failures.append(error)
                if following:
                    logger.warning("%s failed (%s); asking %s", place.host, error, following.host)
    raise failures[0 if listing else -1]
