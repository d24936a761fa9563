"""Finding a free port, and asking whether a server answers on one."""

from __future__ import annotations

import socket
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from sifman.base.errors import wrap_os_error

_PROBE_SECONDS = 2


def answers_http(netloc: str, path: str) -> bool:
    """Return whether the server at HOST:PORT serves a path, or demands a login for it. No proxy is used."""
    with suppress(OSError, HTTPException, ValueError), closing(HTTPConnection(netloc, timeout=_PROBE_SECONDS)) as http:
        http.request("GET", path)
        status = http.getresponse().status
        return status < HTTPStatus.BAD_REQUEST or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    return False


def is_listening(host: str, port: int) -> bool:
    """Return whether anything accepts a connection on a port."""
    with suppress(OSError), socket.create_connection((host, port), timeout=_PROBE_SECONDS):
        return True
    return False


def free_port(host: str, port: int) -> int:
    """Return `port` if it is free, or any free port for 0.

    A port that is taken is an error: on a shared node, somebody else's server would pass the readiness check.
    """
    with wrap_os_error(f"use port {port} of {host}"), socket.create_server((host, port)) as probe:
        number: int = probe.getsockname()[1]
        return number


def local_address(host: str) -> str:
    """Return the address at which this node reaches a server that listens on `host`."""
    return "127.0.0.1" if host in ("0.0.0.0", "") else host
