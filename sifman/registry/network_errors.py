"""Turning the exceptions of requests, urllib3 and the system into errors that name the cause and a remedy."""

from __future__ import annotations

import re
import socket
import ssl
from http import HTTPStatus

import requests
import urllib3

from sifman.base.text import excerpt, format_duration
from sifman.registry.faults import TRIES, NotTlsError, RetryableError, UnreachableError
from sifman.registry.urls import host_of, host_of_proxy, is_loopback

PROXY_LOGIN_HINT = "put your login into the variable: HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT"
_NO_INTERNET_HINT = "on a node without internet, pull the image on a login node first; behind a proxy, set HTTPS_PROXY"
_TRIES_AFTER_SILENCE = 3
_TRIES_AFTER_A_DROP = 3

# Two facts come only as text. http.client raises a plain OSError when a proxy refuses a tunnel. And SSLError.reason
# is None for a code of OpenSSL's that is newer than the Python, as "record layer failure" often is.
_TUNNEL_REFUSAL = re.compile(r"Tunnel connection failed: ([0-9]{3})")
_NOT_TLS = re.compile("WRONG_VERSION|RECORD_LAYER|record layer|TOO_LONG")


def request_error(
    error: Exception, url: str, *, first_url: str, proxy: str | None, has_answered: bool
) -> RetryableError:
    """Return the error for a request that got no response.

    `first_url` is where the request began, before any redirect. `has_answered` says whether the host has answered an
    earlier request.
    """
    root, host = _root_cause(error), host_of(url)
    if isinstance(root, ssl.SSLCertVerificationError):
        return RetryableError(
            f"cannot trust the certificate of {host}: {root.verify_message}",
            "sifman config set ca_file FILE, with your site's certificate authority",
            code="untrusted-certificate",
            tries=1,
        )
    if isinstance(root, ssl.SSLError) and _NOT_TLS.search(str(root)):
        return NotTlsError(
            f"{host} does not speak TLS",
            f"sifman config set insecure_registries {host}",
            code="not-tls",
            tries=1,
        )

    route = f" through the proxy {host_of_proxy(proxy)}" if proxy else ""
    message = f"cannot reach {host}{route}: {_describe(error)}"
    tries = _tries_for(error, has_answered=has_answered)
    if _tunnel_status(root) == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return UnreachableError(message, PROXY_LOGIN_HINT, code="proxy-login", tries=tries)
    return UnreachableError(message, _hint_for_unreachable(url, first_url), code="unreachable", tries=tries)


def download_error(error: Exception, url: str, *, timeout: float) -> RetryableError:
    """Return the error for a response whose body stopped coming. `timeout` is how many seconds a read may wait."""
    download = f"the download from {host_of(url)}"
    if _is_timeout(error):
        return RetryableError(
            f"{download} stalled: nothing came for {format_duration(timeout)}",
            code="download-interrupted",
            tries=_TRIES_AFTER_SILENCE,
        )
    return RetryableError(f"{download} broke off: {_describe(error)}", code="download-interrupted")


def _tries_for(error: Exception, *, has_answered: bool) -> int:
    """Return how often to try. A host that never answered gets one try, so a node without internet fails quickly."""
    if has_answered:
        return _TRIES_AFTER_SILENCE if _is_timeout(error) else TRIES
    was_dropped = isinstance(_root_cause(error), (ConnectionResetError, BrokenPipeError, ssl.SSLEOFError))
    return _TRIES_AFTER_A_DROP if was_dropped else 1


def _hint_for_unreachable(url: str, first_url: str) -> str | None:
    if host_of(url) != host_of(first_url):
        return f"{host_of(first_url)} sends downloads to {host_of(url)}: ask for that host to be allowed as well"
    return None if is_loopback(url) else _NO_INTERNET_HINT


def _root_cause(error: BaseException) -> BaseException:
    """Return the system's own error, from inside the wrappers of requests and urllib3."""
    while not isinstance(error, OSError) or isinstance(error, requests.RequestException):
        candidates = (getattr(error, "reason", None), *error.args, error.__cause__)
        inner = next((candidate for candidate in candidates if isinstance(candidate, BaseException)), None)
        if inner is None:
            break
        error = inner
    return error


def _is_timeout(error: BaseException) -> bool:
    # urllib3's TimeoutError would not do: it is also the base class of the error for a refused connection.
    # socket.timeout is a TimeoutError only from Python 3.10 on.
    return isinstance(error, requests.Timeout) or isinstance(_root_cause(error), (TimeoutError, socket.timeout))


def _tunnel_status(root: BaseException) -> int | None:
    """Return the HTTP status with which a proxy refused to connect, or None if the error is another."""
    refusal = _TUNNEL_REFUSAL.match(str(root))
    return int(refusal[1]) if refusal else None


def _describe(error: BaseException) -> str:
    """Return the cause in a few words. The wrappers' own text is left out, because it holds the whole URL."""
    root = _root_cause(error)
    if isinstance(root, urllib3.exceptions.IncompleteRead):
        return "the connection was closed"
    if _is_timeout(error):
        return "no answer in time"
    if isinstance(root, OSError) and root.strerror:
        return excerpt(root.strerror)
    return excerpt(str(root))
