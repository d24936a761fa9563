"""Talking to one registry about one repository: the scheme, the login that it takes, and fresh tokens."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import BinaryIO
from urllib.parse import urljoin, urlsplit

import requests

from sifman.base import limits
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.reference import DOCKER_HUB
from sifman.registry.authfile import Credential
from sifman.registry.challenge import Challenge, parse_challenge
from sifman.registry.faults import NotTlsError, RetryableError, UnreachableError
from sifman.registry.replies import failure
from sifman.registry.transport import Transport, host_of, is_confidential, is_loopback, same_origin

_REFUSED = (401, 403)


class RefusedError(NotFoundError):
    """No login opened the repository. Registries say the same of one that does not exist."""

    code = "login-refused"


class AuthSession:
    def __init__(
        self, transport: Transport, host: str, path: str, logins: Iterable[Credential | None], *, actions: str = "pull"
    ) -> None:
        """An empty `path` stands for the registry itself."""
        self._transport = transport
        self._host = host
        self._path = path
        self._actions = actions
        self._base = "https://" + ("registry-1.docker.io" if host == DOCKER_HUB else host)
        self._logins = iter(logins)
        self._refused: list[Credential] = []
        self._untried: list[Credential | None] = []
        self._withheld = self._accepted = self._answered = False
        self._authorization: str | None = None
        self._lock = threading.Lock()
        self.login: Credential | None = None
        """The one that the registry took."""

    def request(
        self, method: str, target: str, headers: Mapping[str, str], body: BinaryIO | None = None
    ) -> requests.Response:
        """One try. `target` is relative to the repository, or an address in the same registry."""

        def send(authorization: str | None) -> requests.Response:
            extra = {"Authorization": authorization} if authorization else {}
            return self._send(method, target, {**headers, **extra}, body)

        while True:
            known = self._authorization
            if known or self._answered:
                response = send(known)
                if not self._refuses(response, (401,)):
                    return response
                self._transport.discard(response)
            with self._lock:
                if self._authorization == known:  # else another thread has renewed it
                    return self._authorize(send)

    def _authorize(self, send: Callable[[str | None], requests.Response]) -> requests.Response:
        # Ask bare: to an expired token, nvcr.io names a realm that anonymous clients cannot use.
        response = send(None)
        challenge = parse_challenge(response.headers.get("WWW-Authenticate", ""))
        if not self._refuses(response, _REFUSED) or not challenge:
            self._answered = response.ok
            return response
        self._transport.discard(response)

        while self._accepted or self._next_login():
            login = self.login if self._accepted else self._untried[0]
            if authorization := self._answer(challenge, login):
                response = send(authorization)
                if not self._refuses(response, _REFUSED):
                    self._accept(login, authorization)
                    return response
                self._transport.discard(response)
            if self._accepted:
                message = f"{self._host} no longer accepts {login or 'anonymous requests'}"
                raise RetryableError(message, f"sifman login {self._host}", tries=3)
            self._refused += filter(None, [self._untried.pop()])
        raise self._refusal()

    def _next_login(self) -> bool:
        """A login keeps its turn until it is refused, so that a fault of the network does not skip it."""
        if not self._untried:
            self._untried += islice(self._logins, 1)
        return bool(self._untried)

    def _accept(self, login: Credential | None, authorization: str) -> None:
        if not self._accepted:
            for refused in self._refused:
                logger.warning("%s refused %s; going on with %s", self._host, refused, login or "no login")
        self.login, self._authorization, self._accepted = login, authorization, True

    def _answer(self, challenge: Challenge, login: Credential | None) -> str | None:
        """The Authorization header. None if the login does not get one."""
        if login and not is_confidential(self._base):
            self._withhold()
            return None
        if challenge.scheme == "basic":
            return f"Basic {login.encoded}" if login and login.kind == "password" else None
        token = login.secret if login and login.kind == "registry token" else self._token(challenge, login)
        if token and not re.fullmatch(r"[!-~]+", token):
            raise SifmanError(f"the token for {self._host} is not printable text", code="invalid-reply")
        return token and f"Bearer {token}"

    def _token(self, challenge: Challenge, login: Credential | None) -> str | None:
        scope = f"repository:{self._path}:{self._actions}" if self._path else ""
        try:
            url = challenge.token_url(scope)
            self._transport.require_tls(url, named_by=self._base)
        except ValueError as error:
            raise SifmanError(f"{self._host} names a malformed token service", code="invalid-reply") from error
        if login and not is_confidential(url):
            self._withhold()
            return None
        if login and login.kind == "identity token":
            form = {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "sifman"}
            form |= {"scope": scope, "service": challenge.parameters.get("service", "")}
            response = self._transport.request("POST", challenge.parameters["realm"], {}, form)
        else:
            response = self._transport.request("GET", url, {"Authorization": f"Basic {login.encoded}"} if login else {})
        if response.status_code in _REFUSED or (login and response.status_code == 400):
            self._transport.discard(response)
            return None
        if response.status_code != 200:
            raise failure(self._transport, response, "a token")
        what = f"the reply of the token service {host_of(url)}"
        reply = JsonObject.parse(self._transport.body(response, limits.REPLY_BYTES, what), what)
        return reply.get("token", str, "") or reply.get("access_token", str)

    def _withhold(self) -> None:
        self._withheld = True
        self._untried[:] = [None] * len(self._untried)  # it was not tried, and so not refused

    def _refusal(self) -> RefusedError:
        tried = " or ".join(map(str, self._refused))
        plain = "; a login is never sent without TLS" if self._withheld else ""
        if not self._path:
            return RefusedError(f"{self._host} refused {tried or 'the request'}{plain}", code="login-refused")
        return RefusedError(
            f"{self._host}/{self._path} was not found, or is not open to {tried or 'anonymous pulls'}{plain}",
            f"check the spelling of the name; for a private image, sifman login {self._host}",
            code="not-found-or-private",
        )

    def _refuses(self, response: requests.Response, statuses: tuple[int, ...]) -> bool:
        """Only the registry itself can ask for a login, not a host that it redirects to."""
        return response.status_code in statuses and same_origin(response.url, self._base)

    def _send(self, method: str, target: str, headers: Mapping[str, str], body: BinaryIO | None) -> requests.Response:
        base = self._base
        url = urljoin(f"{base}/v2/{self._path}/" if self._path else f"{base}/v2/", target)
        if not same_origin(url, base):
            # Behind a proxy that ends TLS, a registry may name itself with the wrong scheme or host.
            url = urlsplit(url)._replace(scheme=urlsplit(base).scheme, netloc=urlsplit(base).netloc).geturl()
        try:
            if body:
                body.seek(0)
            return self._transport.request(method, url, headers, body)
        except UnreachableError as error:
            insecure = self._host in self._transport.insecure
            # Without a port, TLS goes to 443, where a plain registry does not listen.
            plain = isinstance(error, NotTlsError) or (insecure and urlsplit(base).port is None)
            first = base.startswith("https://") and not (self._answered or self._accepted)
            if not (plain and first and (insecure or is_loopback(base))):
                raise
            self._base = base.replace("https://", "http://")
            bare = {name: text for name, text in headers.items() if name != "Authorization"}
            return self._send(method, target, bare, body)
