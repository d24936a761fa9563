"""Finding a free port, and asking whether a server answers on one."""

from __future__ import annotations

import socket
from http.client import HTTPConnection, HTTPException

from sifman.base.errors import wrap_os_error
from sifman.base.log import ignoring


def answers(netloc: str, path: str) -> bool:
    """A demand for a login is an answer too. No proxy is used."""
    with ignoring(OSError, HTTPException, ValueError):
        connection = HTTPConnection(netloc, timeout=2)
        try:
            connection.request("GET", path)
            status = connection.getresponse().status
            return status < 400 or status in (401, 403)
        finally:
            connection.close()
    return False


def listens(host: str, port: int) -> bool:
    with ignoring(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False


def free_port(host: str, port: int) -> int:
    """On a shared node, somebody else's server on that port would pass the readiness check."""
    with wrap_os_error(f"use port {port} of {host}"), socket.create_server((host, port)) as probe:
        number: int = probe.getsockname()[1]
        return number


def reachable(host: str) -> str:
    return "127.0.0.1" if host in ("0.0.0.0", "") else host
