"""Connections that are made quickly or not at all, and the certificates that they trust.

This module reaches into urllib3 and requests: it overrides `_new_conn`, and sets `ConnectionCls` and
`pool_classes_by_scheme`. That is why setup.cfg gives both an upper bound.
"""

from __future__ import annotations

import errno
import os
import queue
import selectors
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import NewConnectionError

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.threads import start_thread

CONNECT_SECONDS = 7.0
_HEAD_START_SECONDS = 0.25
"""How long one address is tried alone, before the next one joins it."""
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def connect(host: str, port: int) -> socket.socket:
    """Return a socket to the first of a host's addresses that answers. One deadline covers the look-up and all of them.

    On a node whose packets are dropped, the usual way waits for each name server and then for each address.
    """
    deadline = time.monotonic() + CONNECT_SECONDS
    addresses = _look_up(host, port)
    last_error = OSError(errno.ETIMEDOUT, "timed out")
    with ExitStack() as sockets, selectors.DefaultSelector() as pending:
        while addresses or pending.get_map():
            if addresses:
                family, kind, protocol, _, address = addresses.pop(0)
                try:
                    attempt = sockets.enter_context(socket.socket(family, kind, protocol))
                    _start_connecting(attempt, address)
                except OSError as error:
                    logger.debug("cannot connect to %s: %s", address[0], error)
                    last_error = error
                    continue
                pending.register(attempt, selectors.EVENT_WRITE, (attempt, address))

            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise OSError(errno.ETIMEDOUT, "timed out")
            for key, _ in pending.select(min(seconds_left, _HEAD_START_SECONDS) if addresses else seconds_left):
                attempt, address = cast("tuple[socket.socket, Any]", pending.unregister(key.fileobj).data)
                error_number = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if not error_number:
                    attempt.settimeout(CONNECT_SECONDS)
                    attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return attempt.dup()  # the original is closed along with the other attempts
                last_error = OSError(error_number, os.strerror(error_number))
                logger.debug("cannot connect to %s: %s", address[0], last_error)
    raise last_error


def _start_connecting(attempt: socket.socket, address: Any) -> None:
    attempt.setblocking(False)
    error_number = attempt.connect_ex(address)
    if error_number not in (0, errno.EINPROGRESS):
        raise OSError(error_number, os.strerror(error_number))


def _look_up(host: str, port: int) -> list[Any]:
    """Return what `getaddrinfo` does. It has no timeout of its own, so it runs in a thread that can be left behind."""
    outcomes: queue.SimpleQueue[list[Any] | Exception] = queue.SimpleQueue()

    def ask_name_servers() -> None:
        try:
            outcomes.put(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        except (OSError, ValueError) as error:
            outcomes.put(error)

    if not start_thread(ask_name_servers):
        ask_name_servers()
    try:
        outcome = outcomes.get(timeout=CONNECT_SECONDS)
    except queue.Empty:
        raise OSError(errno.EHOSTUNREACH, "no name server answers") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _PlainConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        try:
            return connect(self.host, self.port)
        except OSError as error:
            raise NewConnectionError(self, str(error)) from error


class _TlsConnection(HTTPSConnection, _PlainConnection):
    pass


class _PlainPool(HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


class Adapter(HTTPAdapter):
    """An adapter for requests whose connections are made by `connect`, and all share one TLS context."""

    def __init__(self, ca_file: Path | None, environ: Mapping[str, str]) -> None:
        self._tls_context = _tls_context(ca_file, environ)
        super().__init__()
        self.poolmanager.pool_classes_by_scheme = {"http": _PlainPool, "https": _TlsPool}

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        """Return the pools for a proxy. They use the same connections, except that SOCKS needs its own."""
        if proxy.lower().startswith("socks"):
            return super().proxy_manager_for(proxy, **options)
        manager = super().proxy_manager_for(proxy, proxy_ssl_context=self._tls_context, **options)
        manager.pool_classes_by_scheme = self.poolmanager.pool_classes_by_scheme
        return manager

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        """Return the host and the TLS options of a request's pool. The options are always the shared context."""
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"cert_reqs": "CERT_REQUIRED", "ssl_context": self._tls_context}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Do nothing. The context holds all that is trusted, and requests would add its bundle for each connection."""


def _tls_context(ca_file: Path | None, environ: Mapping[str, str]) -> ssl.SSLContext:
    """Return a context that trusts the system's authorities, a site's own among them, and those that the user names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for folder in filter(os.path.isdir, environ.get("SSL_CERT_DIR", "").split(":")):
        logger.debug("trusting the authorities in %s, which SSL_CERT_DIR names", folder)
        context.load_verify_locations(capath=folder)

    origin_by_path = {_system_bundle(): "the system"}
    for variable in _CA_VARIABLES:
        if path := environ.get(variable):
            origin_by_path[path] = variable
    if ca_file:
        origin_by_path[str(ca_file)] = "the setting ca_file"
    for path, origin in origin_by_path.items():
        _load_authorities(context, path, origin)
    return context


def _system_bundle() -> str:
    """Return the path of the system's bundle. The usual places come first: conda's Python knows only its own."""
    for path in _SYSTEM_BUNDLES:
        if os.path.isfile(path):
            return path
    return ssl.get_default_verify_paths().cafile or requests.utils.DEFAULT_CA_BUNDLE_PATH


def _load_authorities(context: ssl.SSLContext, path: str, origin: str) -> None:
    """Trust the certificates in a folder, a PEM file or a DER file. `origin` is who names it, for errors."""
    logger.debug("trusting the authorities in %s, which %s names", path, origin)
    try:
        if os.path.isdir(path):
            context.load_verify_locations(capath=path)
        else:
            context.load_verify_locations(cafile=path)
    except ssl.SSLError as error:
        logger.debug("%s is not in PEM form (%s); trying DER", path, error)
        _load_der(context, path, origin)
    except OSError as error:
        cause = "does not exist" if error.errno == errno.ENOENT else f"cannot be read: {error.strerror}"
        raise SifmanError(f"{origin} names {path}, which {cause}", code="unusable-certificate") from error


def _load_der(context: ssl.SSLContext, path: str, origin: str) -> None:
    try:
        context.load_verify_locations(cadata=Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise SifmanError(
            f"{origin} names {path}, which holds no certificate in PEM or DER form", code="unusable-certificate"
        ) from error
