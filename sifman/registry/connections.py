"""Connections that are made quickly or not at all, and the certificates that they trust."""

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
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import NewConnectionError

from sifman.base.errors import SifmanError
from sifman.base.threads import start_thread

CONNECT_SECONDS = 7.0
_HEAD_START = 0.25
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def connect(host: str, port: int) -> socket.socket:
    """One deadline covers the name look-up and all addresses.

    On a node whose packets are dropped, the usual way waits for each name server and then for each address.
    """
    deadline = time.monotonic() + CONNECT_SECONDS
    addresses = _look_up(host, port)
    failure = OSError(errno.ETIMEDOUT, "timed out")
    with ExitStack() as attempts, selectors.DefaultSelector() as pending:
        while addresses or pending.get_map():
            if addresses:
                family, kind, protocol, _, address = addresses.pop(0)
                try:
                    attempt = attempts.enter_context(socket.socket(family, kind, protocol))
                    attempt.setblocking(False)
                    if (code := attempt.connect_ex(address)) not in (0, errno.EINPROGRESS):
                        raise OSError(code, os.strerror(code))
                except OSError as error:
                    failure = error
                    continue
                pending.register(attempt, selectors.EVENT_WRITE, attempt)
            if (left := deadline - time.monotonic()) <= 0:
                raise OSError(errno.ETIMEDOUT, "timed out")
            for key, _ in pending.select(min(left, _HEAD_START) if addresses else left):
                ready: socket.socket = pending.unregister(key.fileobj).data
                if not (code := ready.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    ready.settimeout(CONNECT_SECONDS)
                    ready.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return ready.dup()
                failure = OSError(code, os.strerror(code))
    raise failure


def _look_up(host: str, port: int) -> list[Any]:
    answers: queue.SimpleQueue[list[Any] | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        except (OSError, ValueError) as error:
            answers.put(error)

    if not start_thread(ask):
        ask()
    try:
        answer = answers.get(timeout=CONNECT_SECONDS)
    except queue.Empty:
        raise OSError(errno.EHOSTUNREACH, "no name server answers") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


class _Plain(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        try:
            return connect(self.host, self.port)
        except OSError as error:
            raise NewConnectionError(self, str(error)) from error


class _Tls(HTTPSConnection, _Plain):
    pass


class _PlainPool(HTTPConnectionPool):
    ConnectionCls = _Plain


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _Tls


class Adapter(HTTPAdapter):
    def __init__(self, ca_file: Path | None, environ: Mapping[str, str]) -> None:
        self._tls = _trusting(ca_file, environ)
        super().__init__()
        self.poolmanager.pool_classes_by_scheme = {"http": _PlainPool, "https": _TlsPool}

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        if proxy.lower().startswith("socks"):
            return super().proxy_manager_for(proxy, **options)
        manager = super().proxy_manager_for(proxy, proxy_ssl_context=self._tls, **options)
        manager.pool_classes_by_scheme = self.poolmanager.pool_classes_by_scheme
        return manager

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"cert_reqs": "CERT_REQUIRED", "ssl_context": self._tls}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The context holds all that is trusted; requests would add its own bundle for each connection."""


def _trusting(ca_file: Path | None, environ: Mapping[str, str]) -> ssl.SSLContext:
    """The system's authorities, among which is a site's own, plus those that the user names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    system = next(filter(os.path.isfile, _SYSTEM_BUNDLES), None) or ssl.get_default_verify_paths().cafile
    sources = {system or requests.utils.DEFAULT_CA_BUNDLE_PATH: "the system"}
    sources |= {environ.get(name, ""): name for name in _CA_VARIABLES}
    sources |= {str(ca_file or ""): "the setting ca_file"}
    for folder in filter(os.path.isdir, environ.get("SSL_CERT_DIR", "").split(":")):
        context.load_verify_locations(capath=folder)
    for path, origin in sources.items():
        try:
            if path:
                context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        except ssl.SSLError:
            _load_der(context, path, origin)
        except OSError as error:
            cause = "does not exist" if error.errno == errno.ENOENT else f"cannot be read: {error.strerror}"
            raise SifmanError(f"{origin} names {path}, which {cause}", code="unusable-certificate") from error
    return context


def _load_der(context: ssl.SSLContext, path: str, origin: str) -> None:
    try:
        context.load_verify_locations(cadata=Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise SifmanError(
            f"{origin} names {path}, which holds no certificate in PEM or DER form", code="unusable-certificate"
        ) from error
