"""What a URL says about where a request goes, and which parts of it may be shown."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from sifman.base.text import address_without_login, excerpt

_HTTP_PORT = 80
_HTTPS_PORT = 443
_LONGEST_SHOWN_PATH = 300


def is_loopback(url: str) -> bool:
    """Return whether the URL's host is this machine."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def uses_tls(url: str) -> bool:
    """Return whether the URL's scheme is HTTPS."""
    return url.lower().startswith("https://")


def is_confidential(url: str) -> bool:
    """Return whether a request to the URL is safe from being read on the network, so that it may carry a login."""
    return uses_tls(url) or is_loopback(url)


def same_origin(url: str, other: str) -> bool:
    """Return whether two URLs have the same scheme, host and port."""
    return _origin(url) == _origin(other)


def host_of(url: str) -> str:
    """Return the URL's host and port. Messages show no other part, because the rest may be signed."""
    return excerpt(address_without_login(urlsplit(url).netloc))


def host_of_proxy(proxy: str) -> str:
    """Return a proxy's host and port. Its address may lack a scheme, and its password may hold any character."""
    without_login = proxy.rpartition("@")[2]
    return host_of("//" + without_login.split("//")[-1])


def loggable(url: str, *, with_path: bool) -> str:
    """Return the URL for the debug log. It never has the user, the password or the query."""
    parts = urlsplit(url)
    path = excerpt(parts.path, _LONGEST_SHOWN_PATH) if with_path else "/..."
    return f"{parts.scheme}://{host_of(url)}{path}"


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    default_port = _HTTPS_PORT if parts.scheme == "https" else _HTTP_PORT
    return parts.scheme, parts.hostname, parts.port or default_port
