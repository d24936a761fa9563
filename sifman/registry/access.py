"""Doing something with a repository: at each mirror in turn, and then at the registry itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from itertools import zip_longest
from typing import TypeVar

from sifman.base.errors import IncompatibleError, OfflineError, RefusedError, SifmanError, StoreError
from sifman.base.log import logger
from sifman.base.reference import Reference
from sifman.base.settings import Settings
from sifman.registry.client import Repository
from sifman.registry.faults import UnreachableError
from sifman.registry.mirrors import Endpoint, endpoints
from sifman.registry.transport import Transport

T = TypeVar("T")


def require_online(settings: Settings, reason: str) -> None:
    """Raise an OfflineError if the setting `offline` is on. `reason` says why the network is needed."""
    if not settings.offline:
        return
    if file := settings.policy.file_that_fixes("offline"):
        raise OfflineError(
            f"{reason}, and the rule 'offline' in {file.path} forbids asking for it",
            "sifman ls, for the images that are here; or ask the site's administrator",
        )
    raise OfflineError(f"{reason}, and the setting offline is on", "do that on a login node, or set SIFMAN_OFFLINE=0")


def with_repository(
    reference: Reference,
    settings: Settings,
    environ: Mapping[str, str],
    action: Callable[[Repository], T],
    *,
    listing: bool = False,
    transport: Transport | None = None,
) -> T:
    """Return the result of `action` at the first endpoint where it succeeds. If none does, raise the registry's error.

    `listing` asks the registry first, because a mirror knows only the tags that somebody has pulled. A caller
    with many repositories gives one `transport` for all, since setting one up takes longer than a question.
    """
    settings.policy.require_allowed(reference, reference.repository)
    require_online(settings, f"{reference.repository} must be asked for")
    *mirrors, registry = endpoints(reference, settings, environ)
    in_turn = [registry, *mirrors] if listing else [*mirrors, registry]
    logger.debug("%s is asked for at %s", reference.repository, ", then ".join(map(str, in_turn)))

    errors: dict[Endpoint, SifmanError] = {}
    with nullcontext(transport) if transport else closing(Transport(settings, environ)) as transport:
        transport.insecure_hosts |= {endpoint.host for endpoint in in_turn if endpoint.insecure}
        for endpoint, next_endpoint in zip_longest(in_turn, in_turn[1:]):
            try:
                return action(Repository(reference.repository, endpoint, transport))
            except SifmanError as error:
                if _is_final(error, endpoint, listing=listing):
                    raise
                logger.debug("%s has failed (%s): %s", endpoint, error.code, error)
                errors[endpoint] = error
                if next_endpoint:
                    logger.warning("%s failed (%s); asking %s", endpoint.host, error, next_endpoint.host)
    raise errors[registry]


def _is_final(error: SifmanError, endpoint: Endpoint, *, listing: bool) -> bool:
    """Return whether no other endpoint could do better."""
    if isinstance(error, (StoreError, IncompatibleError, RefusedError)):
        return True
    # A mirror's list of tags serves only if the registry cannot be reached.
    return listing and not endpoint.is_mirror and not isinstance(error, UnreachableError)
