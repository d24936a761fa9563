"""HTTP for registries: proxies, redirects, and network faults as errors that name the cause."""

from __future__ import annotations

import ipaddress
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from typing import BinaryIO
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.settings import Settings
from sifman.base.text import excerpt, format_duration, format_size
from sifman.base.version import VERSION
from sifman.registry import connections
from sifman.registry.faults import TRIES, NotTlsError, RetryableError, UnreachableError

_CHUNK, _FAST_CHUNK = 256 << 10, 1 << 20
_FAST_SECONDS = 0.01
_TRIES_AFTER_SILENCE = 3
PROXY_LOGIN = "put your login into the variable: HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT"
_NO_INTERNET = "on a node without internet, pull the image on a login node first; behind a proxy, set HTTPS_PROXY"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_confidential(url: str) -> bool:
    return url.lower().startswith("https://") or is_loopback(url)


def host_of(url: str) -> str:
    """The only part of a URL that messages show: the rest may be signed."""
    return excerpt(urlsplit(url).netloc.rpartition("@")[2])


def same_origin(url: str, other: str) -> bool:
    def origin(address: str) -> tuple[str, str | None, int]:
        parts = urlsplit(address)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    return origin(url) == origin(other)


class Transport:
    """Sends requests through a bare adapter, so that no cookie and no ~/.netrc login is ever added."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self.environ = environ
        self.closed = threading.Event()
        self.insecure = set(settings.insecure_registries)
        self._adapter = connections.Adapter(settings.ca_file, environ)
        self._silence = settings.timeout
        self._answered: set[str] = set()

    def close(self) -> None:
        self.closed.set()
        self._adapter.close()

    def request(
        self, method: str, url: str, headers: Mapping[str, str], form: Mapping[str, str] | BinaryIO | None = None
    ) -> requests.Response:
        """The response after all redirects, with its body unread. What sends data follows none: it may be secret."""
        headers = {"User-Agent": f"sifman/{VERSION}", "Accept-Encoding": "identity", **headers}
        first = url
        try:
            for _ in range(limits.REDIRECTS):
                response = self._send(requests.Request(method, url, headers, data=form).prepare(), first)
                if not response.is_redirect or form:
                    return response
                self.discard(response)
                target = urljoin(url, response.headers["Location"])
                if not same_origin(target, url):
                    headers.pop("Authorization", None)
                self.require_tls(target, named_by=url)
                url = target
        except ValueError as error:
            raise SifmanError(f"{host_of(first)} named a malformed address or header", code="invalid-reply") from error
        raise SifmanError(f"{host_of(url)} redirects more than {limits.REDIRECTS} times", code="too-many-redirects")

    def require_tls(self, url: str, *, named_by: str) -> None:
        """Plain HTTP is for loopback and insecure registries, and no other can send us there."""
        if url.lower().startswith("https://"):
            return
        allowed = is_loopback(named_by) if is_loopback(url) else host_of(url).lower() in self.insecure
        if not allowed:
            raise SifmanError(
                f"{host_of(named_by)} points to {host_of(url)} without TLS, which sifman refuses",
                code="insecure-redirect",
            )

    def chunks(self, response: requests.Response, *, eager: bool = False) -> Iterator[bytes]:
        """`eager` hands on whatever has arrived. That is slower, but loses nothing to a reset."""
        read = response.raw.read1 if eager else response.raw.read
        try:
            size, asked = _CHUNK, time.monotonic()
            while chunk := read(size, decode_content=False):
                # Large chunks spare the processor; small ones keep a slow download's progress moving.
                size = _FAST_CHUNK if time.monotonic() - asked < _FAST_SECONDS else _CHUNK
                yield chunk
                asked = time.monotonic()
        except (OSError, urllib3.exceptions.HTTPError) as error:
            what = f"the download from {host_of(response.url)}"
            if _timed_out(error):
                message = f"{what} stalled: nothing came for {format_duration(self._silence)}"
                raise RetryableError(message, tries=_TRIES_AFTER_SILENCE, code="download-interrupted") from error
            raise RetryableError(f"{what} broke off: {_cause(error)}", code="download-interrupted") from error

    def body(self, response: requests.Response, limit: int, what: str) -> bytes:
        data = bytearray()
        with response:
            for chunk in self.chunks(response):
                data += chunk
                if len(data) > limit:
                    raise SifmanError(f"{what} is over the limit of {format_size(limit)}", code="over-limit")
        return bytes(data)

    def discard(self, response: requests.Response) -> None:
        """A short body is read, so that the connection serves again."""
        if response.raw.length_remaining is not None and response.raw.length_remaining < _CHUNK:
            response.raw.drain_conn()
        response.close()

    def _send(self, request: requests.PreparedRequest, first: str) -> requests.Response:
        url = request.url or ""
        proxies = {} if is_loopback(url) else requests.utils.get_environ_proxies(url)
        timeout = (min(connections.CONNECT_SECONDS, self._silence), self._silence)
        try:
            response = self._adapter.send(request, stream=True, timeout=timeout, proxies=proxies)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            proxy = requests.utils.select_proxy(url, proxies)
            if proxy and isinstance(error, ValueError):  # the library's text would show its password
                raise SifmanError(
                    "the proxy's address is malformed", "HTTPS_PROXY=http://HOST:PORT", code="invalid-proxy"
                ) from None
            raise _explain(error, url, first, proxy, known=host_of(url) in self._answered) from error
        self._answered.add(host_of(url))
        return response


def _explain(error: Exception, url: str, first: str, proxy: str | None, *, known: bool) -> RetryableError:
    """A host that has never answered is given up at once, so that a node without internet fails quickly."""
    root, host = _root(error), host_of(url)
    if isinstance(root, ssl.SSLCertVerificationError):
        message = f"cannot trust the certificate of {host}: {root.verify_message}"
        return RetryableError(
            message, "sifman config set ca_file FILE, with your site's certificate authority", tries=1
        )
    if isinstance(root, ssl.SSLError) and re.search("WRONG_VERSION|RECORD_LAYER|record layer|TOO_LONG", str(root)):
        return NotTlsError(f"{host} does not speak TLS", f"sifman config set insecure_registries {host}", tries=1)

    cause, hint = _cause(error), None if is_loopback(url) else _NO_INTERNET
    if proxy and "407" in cause:
        hint = PROXY_LOGIN
    elif host != host_of(first):
        hint = f"{host_of(first)} sends downloads to {host}: ask for that host to be allowed as well"
    route = f" through the proxy {host_of('//' + proxy.rpartition('@')[2].split('//')[-1])}" if proxy else ""
    dropped = isinstance(root, (ConnectionResetError, BrokenPipeError, ssl.SSLEOFError))
    tries = (_TRIES_AFTER_SILENCE if _timed_out(error) else TRIES) if known else 3 if dropped else 1
    return UnreachableError(f"cannot reach {host}{route}: {cause}", hint, tries=tries)


def _root(error: BaseException) -> BaseException:
    """The system's own error, from inside the wrappers of requests and urllib3."""
    while not isinstance(error, OSError) or isinstance(error, requests.RequestException):
        wrapped = (getattr(error, "reason", None), *error.args, error.__cause__)
        inner = next((item for item in wrapped if isinstance(item, BaseException)), None)
        if inner is None:
            break
        error = inner
    return error


def _timed_out(error: BaseException) -> bool:
    return "timed out" in str(_root(error))


def _cause(error: BaseException) -> str:
    root = _root(error)
    if isinstance(root, urllib3.exceptions.IncompleteRead):
        return "the connection was closed"
    if _timed_out(root):
        return "no answer in time"
    return excerpt(root.strerror if isinstance(root, OSError) and root.strerror else str(root))
