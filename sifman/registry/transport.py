"""HTTP for registries: sending a request through any proxy, following its redirects, and reading its response."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO
from urllib.parse import parse_qs, urljoin, urlsplit

import requests
import urllib3

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.settings import Settings
from sifman.base.text import format_size
from sifman.base.version import VERSION
from sifman.registry import connections
from sifman.registry.network_errors import download_error, request_error
from sifman.registry.urls import host_of, host_of_proxy, is_loopback, loggable, same_origin, uses_tls

_SMALL_CHUNK_BYTES = 256 << 10
_LARGE_CHUNK_BYTES = 1 << 20
_FAST_READ_SECONDS = 0.01


@dataclass(frozen=True)
class Redirect:
    """Where a request began, and where its redirects have led. That address may be signed, so it is never shown."""

    first_url: str
    url: str = field(repr=False)

    @classmethod
    def behind(cls, response: requests.Response) -> Redirect | None:
        """Return the way by which a response was reached, or None if its request was not redirected."""
        return cls(first_url=response.history[0].url, url=response.url) if response.history else None


class Transport:
    """The HTTP connections of one operation.

    Requests go through a bare adapter, and not a `requests.Session`, so no cookie and no ~/.netrc login is ever added.
    """

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self.environ = environ
        self.closed = threading.Event()
        """Is set by `close`, which wakes the threads that wait for their next try."""
        self.insecure_hosts = set(settings.insecure_registries)
        """The hosts that may be asked without TLS."""
        self._adapter = connections.Adapter(settings.ca_file, environ)
        self._timeout = settings.timeout
        self._hosts_that_answered: set[str] = set()

    def close(self) -> None:
        """Close the connections, and end all retries."""
        self.closed.set()
        self._adapter.close()

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Mapping[str, str] | BinaryIO | None = None,
    ) -> requests.Response:
        """Return the response after all redirects, with its body unread.

        `body` is a form or a file. A request that has one follows no redirect, because the body may be secret.
        """
        return self._request(method, url, headers, body, earlier_url=None)

    def follow_again(self, redirect: Redirect, headers: Mapping[str, str]) -> requests.Response:
        """Return the response to a GET that goes straight to where an earlier request was redirected."""
        return self._request("GET", redirect.url, headers, None, earlier_url=redirect.first_url)

    def _request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Mapping[str, str] | BinaryIO | None,
        *,
        earlier_url: str | None,
    ) -> requests.Response:
        """Send a request, and follow its redirects. `earlier_url` is the address that has led to `url`, if any."""
        headers = {"User-Agent": f"sifman/{VERSION}", "Accept-Encoding": "identity", **headers}
        first_url = earlier_url or url
        history: list[requests.Response] = []
        try:
            for _ in range(limits.REDIRECTS):
                request = requests.Request(method, url, headers, data=body).prepare()
                response = self._send(request, first_url, is_redirected=bool(earlier_url or history))
                if not response.is_redirect or body:
                    response.history = history
                    return response
                self.discard(response)
                history.append(response)
                next_url = urljoin(url, response.headers["Location"])
                if not same_origin(next_url, url):
                    headers.pop("Authorization", None)
                self.require_tls(next_url, named_by=url)
                url = next_url
        except ValueError as error:
            raise SifmanError(
                f"{host_of(first_url)} named a malformed address or header", code="invalid-reply"
            ) from error
        raise SifmanError(f"{host_of(url)} redirects more than {limits.REDIRECTS} times", code="too-many-redirects")

    def require_tls(self, url: str, *, named_by: str) -> None:
        """Refuse a URL without TLS that the server at `named_by` has pointed to.

        Plain HTTP is allowed to an insecure registry, and from one server on loopback to another.
        """
        if uses_tls(url):
            return
        is_allowed = is_loopback(named_by) if is_loopback(url) else host_of(url).lower() in self.insecure_hosts
        if not is_allowed:
            raise SifmanError(
                f"{host_of(named_by)} points to {host_of(url)} without TLS, which sifman refuses",
                code="insecure-redirect",
            )

    def read_chunks(self, response: requests.Response, *, eager: bool = False) -> Iterator[bytes]:
        """Yield a response's body as it comes.

        `eager` hands on whatever has arrived, without filling a chunk. That is slower, but loses nothing to a reset.
        """
        read = response.raw.read1 if eager else response.raw.read
        try:
            size, asked_at = _SMALL_CHUNK_BYTES, time.monotonic()
            while chunk := read(size, decode_content=False):
                # Large chunks spare the processor; small ones keep a slow download's progress moving.
                is_fast = time.monotonic() - asked_at < _FAST_READ_SECONDS
                size = _LARGE_CHUNK_BYTES if is_fast else _SMALL_CHUNK_BYTES
                yield chunk
                asked_at = time.monotonic()
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise download_error(error, response.url, timeout=self._timeout) from error

    def read_body(self, response: requests.Response, limit: int, description: str) -> bytes:
        """Return a response's whole body, which may have up to `limit` bytes. `description` names it in errors."""
        body = bytearray()
        with response:
            for chunk in self.read_chunks(response):
                body += chunk
                if len(body) > limit:
                    raise SifmanError(f"{description} is over the limit of {format_size(limit)}", code="over-limit")
        return bytes(body)

    def discard(self, response: requests.Response) -> None:
        """Close a response whose body is not wanted. A short body is read first, so the connection can be reused."""
        if response.raw.length_remaining is not None and response.raw.length_remaining < _SMALL_CHUNK_BYTES:
            response.raw.drain_conn()
        response.close()

    def _send(self, request: requests.PreparedRequest, first_url: str, *, is_redirected: bool) -> requests.Response:
        """Send one request, and log it. Every request of sifman's passes through here."""
        url = request.url or ""
        # The proxy variables are the process's own: requests has the rules for no_proxy, and takes no other mapping.
        proxies = {} if is_loopback(url) else requests.utils.get_environ_proxies(url)
        proxy = requests.utils.select_proxy(url, proxies)
        timeouts = (min(connections.CONNECT_SECONDS, self._timeout), self._timeout)
        # An address that a server has handed out may be signed in its path, even on the registry's own host.
        shown = f"{request.method} {loggable(url, with_path=not (is_redirected or _is_upload(url)))}"
        started_at = time.monotonic()
        try:
            response = self._adapter.send(request, stream=True, timeout=timeouts, proxies=proxies)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            if proxy and isinstance(error, ValueError):  # the library's text would show the proxy's password
                raise SifmanError(
                    "the proxy's address is malformed", "HTTPS_PROXY=http://HOST:PORT", code="invalid-proxy"
                ) from None
            has_answered = host_of(url) in self._hosts_that_answered
            fault = request_error(error, url, first_url=first_url, proxy=proxy, has_answered=has_answered)
            logger.debug("%s: no response after %.3f s: %s", shown, time.monotonic() - started_at, fault)
            raise fault from error
        route = f"through the proxy {host_of_proxy(proxy)}" if proxy else "without a proxy"
        logger.debug("%s: HTTP %d in %.3f s, %s", shown, response.status_code, time.monotonic() - started_at, route)
        self._hosts_that_answered.add(host_of(url))
        return response


def _is_upload(url: str) -> bool:
    """Return whether the URL is one that a registry has handed out for uploading a blob."""
    return "digest" in parse_qs(urlsplit(url).query)
