"""A loopback HTTPS proxy that answers as the public registries, in front of a real Distribution registry.

It stands in for their tokens, redirects and quirks, and for a faulty network. It forwards to no other host.
"""

import base64
import json
import re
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
    "ghcr.io": Site("ghcr.io", "https://ghcr.io/token", "ghcr.io", "pkg-containers.githubusercontent.com"),
    "quay.io": Site("quay.io", "https://quay.io/v2/auth", "quay.io", "cdn01.quay.io"),
    "mirror.example.org": Site("mirror.example.org", "https://mirror.example.org/token", "m", "blobs.example.org"),
}
LOGINS = {site.name: ("me", f"secret for {site.name}") for site in SITES.values()}
LOGINS["nvcr.io"] = ("$oauthtoken", "nvapi-s3cret")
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
    body: bytes = b""

    @property
    def login(self):
        scheme, _, encoded = self.headers.get("Authorization", "").partition(" ")
        return tuple(base64.b64decode(encoded).decode().split(":", 1)) if scheme == "Basic" else None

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
        self.pulls_left = 100
        """Of Docker Hub's allowance for anonymous clients."""
        self.blocked = set()
        """Hosts that the proxy refuses."""
        self.tamper = lambda request, reply: None
        """Sees each reply before it is sent, and may change it or return another."""

    def push(self, name, image):
        """Publish under a full name, such as docker.io/library/busybox:1. One with "private" in it needs a login."""
        self.registry.push(name, image)
        return name

    def downloads(self, digest):
        return [request for request in self.requests if request.is_download_of(digest)]

    def manifest_gets(self):
        """Those that count against a pull limit."""
        gets = (request for request in self.requests if request.method == "GET" and "/manifests/" in request.path)
        return [request for request in gets if "Authorization" in request.headers]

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
        repository = re.sub(r"^/v2/|/(manifests|blobs|tags)/[^/]*$", "", request.path)
        scope = repository and f"repository:{repository}:pull"
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        grant = self.tokens.get(token) or (None, None, None)
        is_open = site.name == "quay.io" and self._exists(site, repository) and "private" not in repository
        if grant[:2] != (site.name, scope) and not is_open:
            return self._challenge(site, scope, token)
        if not repository:
            return Reply(200, b"{}")
        if "/blobs/" in request.path:
            return Reply(307, headers={"Location": f"https://{site.blob_host}{request.path}?signature=s3cret"})
        if request.path.endswith("/tags/list"):
            return self._tags(site, request, repository)
        if site.name == "docker.io" and not grant[2]:
            return self._counted(request, self._forward(site, request))
        return self._forward(site, request)

    def _challenge(self, site, scope, token):
        scoped = f',scope="{scope}"' if scope else ""
        if site.name != "nvcr.io":
            challenge = f'Bearer realm="{site.realm}",service="{site.service}"{scoped}'
            challenge += ',error="insufficient_scope"' * (token in self.tokens)
            return Reply(401, errors("UNAUTHORIZED", "authentication required"), {"WWW-Authenticate": challenge})
        challenge = f'Bearer realm="{site.realm}"{scoped}'
        if token and token not in self.tokens:
            challenge = 'Bearer realm="https://authn.nvidia.com/token",service="registry",error="invalid_token"'
        return Reply(401, b"<html>401 Authorization Required</html>", {"WWW-Authenticate": challenge})

    def _token(self, site, request):
        query = parse_qs(request.body.decode()) if request.method == "POST" else request.query
        if query.get("service", [""]) != [site.service] or len(query.get("scope", ())) > 1:
            return Reply(400)
        login = ("me", query["refresh_token"][0]) if "refresh_token" in query else request.login
        if login not in (None, LOGINS[site.name]):
            return Reply(401, errors("UNAUTHORIZED", "incorrect username or password"))
        scope = query.get("scope", [""])[0]
        repository = scope and scope.split(":")[1]
        granted = (login or "private" not in repository) and (not scope or self._exists(site, repository))
        if not granted and site.name in ("nvcr.io", "ghcr.io"):
            return Reply(401) if site.name == "nvcr.io" else Reply(403, errors("DENIED", "denied"))
        token = secrets.token_hex()
        self.tokens[token] = (site.name, scope, login) if granted else None
        kind = "text/plain" if site.name == "nvcr.io" else "application/json"
        key = "access_token" if request.method == "POST" else "token"
        return Reply(200, json.dumps({key: token}).encode(), {"Content-Type": kind})

    def _exists(self, site, repository):
        return repository and self.registry.session.get(f"{self.registry.url}/v2/{site.name}/{repository}/tags/list").ok

    def _tags(self, site, request, repository):
        """Distribution 2.8 does not page, so this does: at most 100 on quay.io, and a short first page on all."""
        listed = sorted(json.loads(self._forward(site, request).body)["tags"])
        last, wanted = request.query.get("last", [""])[0], int(request.query.get("n", [100])[0])
        rest = [tag for tag in listed if tag > last]
        page = rest[: min(wanted, 100 if site.name == "quay.io" else 1000) if last else 3]
        link = {"Link": f'</v2/{repository}/tags/list?n={wanted}&last={page[-1]}>; rel="next"'} if page != rest else {}
        return Reply(200, json.dumps({"name": repository, "tags": page}).encode(), link)

    def _counted(self, request, reply):
        if request.method == "GET" and not self.pulls_left:
            reply = Reply(429, errors("TOOMANYREQUESTS", "You have reached your unauthenticated pull rate limit."))
        elif request.method == "GET" and reply.status == 200:
            self.pulls_left -= 1
        allowance = {"ratelimit-limit": "100;w=21600", "ratelimit-remaining": f"{self.pulls_left};w=21600"}
        reply.headers |= {**allowance, "docker-ratelimit-source": "192.0.2.7"}
        return reply

    def _forward(self, site, request):
        url = f"{self.registry.url}/v2/{site.name}/{request.path[len('/v2/') :]}"
        headers = {name: request.headers[name] for name in ("Accept", "Range") if name in request.headers}
        response = self.registry.session.get(url, headers=headers)
        kept = ("Content-Type", "Content-Range", "Docker-Content-Digest")
        return Reply(response.status_code, response.content, {k: v for k in kept if (v := response.headers.get(k))})


def errors(code, message):
    return json.dumps({"errors": [{"code": code, "message": message}]}).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    host = None

    def do_CONNECT(self):
        host = self.path.rpartition(":")[0]
        if host not in HOSTS - self.server.front.blocked:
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
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.host, url.path, parse_qs(url.query), self.headers, body)
        reply = self.server.front.answer(request)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            if value is not None:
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

    do_HEAD = do_POST = do_GET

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
