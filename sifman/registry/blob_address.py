"""Where to ask for the pieces of a blob.

Most registries redirect a download to a signed address at an object store. Each request to the registry counts against
a rate limit that a whole site may share, so the pieces go straight to that address for as long as it serves.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from http import HTTPStatus

import requests

from sifman.base.log import logger
from sifman.base.oci import short_digest
from sifman.registry.auth_session import AuthSession
from sifman.registry.transport import Redirect, Transport

_MOST_REFUSALS_IN_A_ROW = 2
"""Some addresses serve only one request, or need a login. Trying each of those again would double the requests."""


class BlobAddress:
    """The address to which a registry has last redirected one blob. Several threads may share it."""

    def __init__(self, digest: str, auth_session: AuthSession, transport: Transport) -> None:
        self.digest = digest
        self._auth_session = auth_session
        self._transport = transport
        self._redirect: Redirect | None = None
        self._refusals_in_a_row = 0
        self._renewal_lock = threading.Lock()

    def ask_registry(self, headers: Mapping[str, str]) -> requests.Response:
        """Return the response to a request that starts at the registry, and remember where that has led."""
        response = self._auth_session.request("GET", f"blobs/{self.digest}", headers)
        is_worth_keeping = not _is_refusal(response) and self._refusals_in_a_row < _MOST_REFUSALS_IN_A_ROW
        self._redirect = Redirect.behind(response) if is_worth_keeping else None
        return response

    def ask(self, headers: Mapping[str, str]) -> requests.Response:
        """Return the response of the remembered address. If there is none, or it has expired, ask the registry."""
        while redirect := self._redirect:
            response = self._transport.follow_again(redirect, headers)
            if not _is_refusal(response):
                self._refusals_in_a_row = 0
                return response
            self._transport.discard(response)
            with self._renewal_lock:
                if self._redirect is redirect:  # else another thread has renewed it
                    logger.debug("the address of blob %s no longer serves; renewing it", short_digest(self.digest))
                    self._refusals_in_a_row += 1
                    return self.ask_registry(headers)
        return self.ask_registry(headers)


def _is_refusal(response: requests.Response) -> bool:
    """Return whether a new address might fare better. Object stores do not agree on a status for an expired one."""
    return response.status_code >= HTTPStatus.BAD_REQUEST and response.status_code != HTTPStatus.TOO_MANY_REQUESTS
