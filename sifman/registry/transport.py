"""HTTP for registries: proxies, certificates, redirects, and network faults as errors that name the cause."""

from __future__ import annotations

import ipaddress
import os
import ssl
from collections.abc import Iterator, Mapping
from urllib.parse import urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt, in_units
from sifman.base.version import VERSION

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 60
_CHUNK = 256 << 10


class NetworkError(SifmanError):
    """No answer came, or it broke off."""


class NotTlsError(NetworkError):
    """The server answered a TLS greeting with something else."""


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_of(url: str) -> str:
    """The only part of a URL that messages show: the rest may be signed."""
    return excerpt(urlsplit(url).netloc.rpartition("@")[2])


class Transport:
    """Sends requests through a bare adapter, so that no cookie and no ~/.netrc login is ever added."""

    def __init__(self) -> None:
        self._adapter = HTTPAdapter()
        self._trusted = _trusted_certificates()

    def close(self) -> None:
        self._adapter.close()

    def get(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        """The response after all redirects, with its body unread."""
        headers = {"User-Agent": f"sifman/{VERSION}", "Accept-Encoding": "identity", **headers}
        try:
            for _ in range(limits.REDIRECTS):
                response = self._send(url, headers)
                if not response.is_redirect:
                    return response
                response.close()
                target = urljoin(url, response.headers["Location"])
                if urlsplit(target)[:2] != urlsplit(url)[:2]:
                    headers.pop("Authorization", None)
                require_tls(target, named_by=url)
                url = target
        except ValueError as error:
            raise SifmanError("the registry named a malformed address or header") from error
        raise SifmanError(f"{host_of(url)} redirects more than {limits.REDIRECTS} times")

    def _send(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        request = requests.Request("GET", url, headers=dict(headers)).prepare()
        proxies = {} if is_loopback(url) else requests.utils.get_environ_proxies(url)
        timeout = (_CONNECT_SECONDS, _SILENCE_SECONDS)
        try:
            return self._adapter.send(request, stream=True, timeout=timeout, verify=self._trusted, proxies=proxies)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise _explain(error, url, requests.utils.select_proxy(url, proxies)) from error


def require_tls(url: str, *, named_by: str) -> None:
    """Plain HTTP is for loopback registries, and no other registry can send us there."""
    if not url.lower().startswith("https://") and not (is_loopback(url) and is_loopback(named_by)):
        raise SifmanError(f"{host_of(named_by)} points to {host_of(url)} without TLS, which sifman refuses")


def chunks(response: requests.Response) -> Iterator[bytes]:
    try:
        while chunk := response.raw.read(_CHUNK, decode_content=False):
            yield chunk
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise NetworkError(f"the download from {host_of(response.url)} broke off: {_cause(error)}") from error


def body(response: requests.Response, limit: int, what: str) -> bytes:
    data = bytearray()
    with response:
        for chunk in chunks(response):
            data += chunk
            if len(data) > limit:
                raise SifmanError(f"{what} is over the limit of {in_units(limit)}")
    return bytes(data)


def _trusted_certificates() -> str | bool:
    """The system's certificates, which hold a site's own authority; requests would use only its bundle."""
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if path := os.environ.get(name):
            if not os.path.exists(path):
                raise SifmanError(f"{name} names {path}, which does not exist")
            return path
    return ssl.get_default_verify_paths().cafile or True


def _explain(error: Exception, url: str, proxy: str | None) -> NetworkError:
    root = _root(error)
    if isinstance(root, ssl.SSLCertVerificationError):
        return NetworkError(
            f"cannot trust the certificate of {host_of(url)}: {root.verify_message}",
            "set SSL_CERT_FILE to a file with your site's certificate authority",
        )
    if isinstance(root, ssl.SSLError) and root.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return NotTlsError(f"{host_of(url)} does not speak TLS")
    route = f" through the proxy {host_of(proxy if '//' in proxy else '//' + proxy)}" if proxy else ""
    hint = "on a node without internet, pull the image on a login node first; behind a proxy, set HTTPS_PROXY"
    return NetworkError(f"cannot reach {host_of(url)}{route}: {_cause(error)}", None if is_loopback(url) else hint)


def _root(error: BaseException) -> BaseException:
    """The system's own error, from inside the wrappers of requests and urllib3."""
    while not isinstance(error, OSError) or isinstance(error, requests.RequestException):
        wrapped = (getattr(error, "reason", None), *error.args, error.__cause__)
        inner = next((item for item in wrapped if isinstance(item, BaseException)), None)
        if inner is None:
            break
        error = inner
    return error


def _cause(error: BaseException) -> str:
    root = _root(error)
    if isinstance(root, urllib3.exceptions.IncompleteRead):
        return "the connection was closed"
    if "timed out" in str(root):
        return "no answer in time"
    return excerpt(root.strerror if isinstance(root, OSError) and root.strerror else str(root))
