"""A loopback HTTPS proxy that answers as the public registries, in front of a real Distribution registry.

It stands in for their tokens, redirects and quirks, and for a faulty network. It forwards to no other host.
"""

import json
import secrets
import ssl
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import trustme

from tests.lab.servers import serving


@dataclass(frozen=True)
class Site:
    name: str
    realm: str
    service: str
    blob_host: str


SITES = {
    "nvcr.io": Site("nvcr.io", "https://nvcr.io/proxy_auth", "", "layers.nvcr.io"),
    "registry-1.docker.io": Site(
        "docker.io", "https://auth.docker.io/token", "registry.docker.io", "production.cloudflare.docker.com"
    ),
}
HOSTS = {
    *SITES,
    *(site.blob_host for site in SITES.values()),
    *(urlsplit(site.realm).netloc for site in SITES.values()),
}


@dataclass
class Request:
    method: str
    host: str
    path: str
    query: dict
    headers: object

    def is_download_of(self, digest):
        return self.path.endswith(digest) and self.host not in SITES


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: object = None
    """Send only this many bytes, then drop the connection."""
    stall: object = None
    """An event to wait for before dropping it."""
    pause: float = 0
    """Seconds between pieces of 16 kB."""


class Front:
    def __init__(self, registry, folder):
        self.registry = registry
        authority = trustme.CA()
        self.ca_file = folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(*HOSTS).configure_cert(self.tls)
        self.url = None
        self.reset()

    def reset(self):
        self.requests = []
        self.tokens = {}
        self.tamper = lambda request, reply: None
        """Sees each reply before it is sent, and may change it or return another."""

    def push(self, name, image):
        """Publish under a full name, such as docker.io/library/busybox:1."""
        self.registry.push(name, image)
        return name

    def downloads(self, digest):
        return [request for request in self.requests if request.is_download_of(digest)]

    def answer(self, request):
        self.requests.append(request)
        reply = self._route(request)
        return self.tamper(request, reply) or reply

    def _route(self, request):
        for site in SITES.values():
            if f"https://{request.host}{request.path}" == site.realm:
                return self._token(site, request)
            if request.host == site.blob_host:
                # Object stores refuse a request that is signed twice.
                signed_once = request.query.get("signature") and "Authorization" not in request.headers
                return self._forward(site, request) if signed_once else Reply(400)
        site = SITES[request.host]
        repository = request.path[len("/v2/") :].rsplit("/", 2)[0]
        scope = f"repository:{repository}:pull"
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.tokens.get(token) != (site.name, scope):
            return self._challenge(site, scope, expired=bool(token) and token not in self.tokens)
        if "/blobs/" in request.path:
            return Reply(307, headers={"Location": f"https://{site.blob_host}{request.path}?signature=s3cret"})
        return self._forward(site, request)

    def _challenge(self, site, scope, expired):
        if site.name != "nvcr.io":
            challenge = f'Bearer realm="{site.realm}",service="{site.service}",scope="{scope}"'
            body = json.dumps({"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]})
            return Reply(401, body.encode(), {"WWW-Authenticate": challenge})
        challenge = f'Bearer realm="{site.realm}",scope="{scope}"'
        if expired:
            challenge = 'Bearer realm="https://authn.nvidia.com/token",service="registry",error="invalid_token"'
        return Reply(401, b"<html>401 Authorization Required</html>", {"WWW-Authenticate": challenge})

    def _token(self, site, request):
        if request.query.get("service", [""]) != [site.service] or len(request.query.get("scope", ())) != 1:
            return Reply(400)
        scope = request.query["scope"][0]
        exists = self.registry.session.get(f"{self.registry.url}/v2/{site.name}/{scope.split(':')[1]}/tags/list").ok
        if not exists and site.name == "nvcr.io":
            return Reply(401)
        token = secrets.token_hex()
        self.tokens[token] = (site.name, scope) if exists else None
        kind = "text/plain" if site.name == "nvcr.io" else "application/json"
        return Reply(200, json.dumps({"token": token, "expires_in": 300}).encode(), {"Content-Type": kind})

    def _forward(self, site, request):
        url = f"{self.registry.url}/v2/{site.name}/{request.path[len('/v2/') :]}"
        headers = {name: request.headers[name] for name in ("Accept", "Range") if name in request.headers}
        response = self.registry.session.get(url, headers=headers)
        kept = ("Content-Type", "Content-Range", "Docker-Content-Digest")
        return Reply(
            response.status_code, response.content, {k: response.headers[k] for k in kept if k in response.headers}
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    host = None

    def do_CONNECT(self):
        host = self.path.rpartition(":")[0]
        if host not in HOSTS:
            self.server.front.requests.append(Request("CONNECT", host, "", {}, self.headers))
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        self.host = host
        self.request = self.server.front.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def do_GET(self):
        if self.host is None:
            self.send_error(403)
            return
        url = urlsplit(self.path)
        reply = self.server.front.answer(Request(self.command, self.host, url.path, parse_qs(url.query), self.headers))
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        data = b"" if self.command == "HEAD" else reply.body[: reply.cut_at]
        step = 16_000 if reply.pause else 1 << 20
        for at in range(0, len(data), step):
            self.wfile.write(data[at : at + step])
            time.sleep(reply.pause)
        if reply.stall:
            reply.stall.wait(120)
        self.close_connection = self.close_connection or reply.cut_at is not None

    do_HEAD = do_GET

    def handle(self):
        with suppress(OSError):  # clients hang up in many tests
            super().handle()

    def finish(self):
        super().finish()
        self.request.close()

    def log_message(self, *arguments):
        pass


@contextmanager
def proxy(registry, folder):
    with serving(_Handler) as server:
        server.front = Front(registry, folder)
        server.front.url = f"http://127.0.0.1:{server.server_port}"
        yield server.front
