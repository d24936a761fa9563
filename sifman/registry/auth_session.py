"""Talking to one registry about one repository: the scheme, the login that it takes, and fresh tokens."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from http import HTTPStatus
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
from sifman.registry.replies import REFUSALS, response_error
from sifman.registry.transport import Transport
from sifman.registry.urls import host_of, is_confidential, is_loopback, same_origin, uses_tls

_DOCKER_HUB_API = "registry-1.docker.io"
_TRIES_OF_AN_ACCEPTED_LOGIN = 3


class LoginRefusedError(NotFoundError):
    """No login opened the repository. Registries say the same of one that does not exist.

    `refused_logins` describes each login that was tried, and where it came from. `login_withheld` says whether another
    was kept back for want of TLS.
    """

    code = "login-refused"

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        code: str | None = None,
        refused_logins: Sequence[str] = (),
        login_withheld: bool = False,
    ) -> None:
        super().__init__(message, hint, code=code)
        self.refused_logins = tuple(refused_logins)
        self.login_withheld = login_withheld


def list_refused(logins: Sequence[str], *, if_none: str, login_withheld: bool) -> str:
    """Return the end of a refusal's message: the logins that were refused, and why any other was not sent."""
    refused = " or ".join(logins) or if_none
    return f"{refused}; a login is never sent without TLS" if login_withheld else refused


class AuthSession:
    """Sends authorised requests about one repository. Several threads may share it.

    When the registry asks for a login, each of `logins` is tried in turn, where None stands for anonymous access. The
    first that is accepted serves from then on. An empty `path` stands for the registry itself.
    """

    def __init__(
        self,
        transport: Transport,
        host: str,
        path: str,
        logins: Iterable[Credential | None],
        *,
        actions: str = "pull",
    ) -> None:
        self._transport = transport
        self._host = host
        self._path = path
        self._actions = actions
        self._base_url = "https://" + (_DOCKER_HUB_API if host == DOCKER_HUB else host)
        self._logins = iter(logins)
        self._on_trial: list[Credential | None] = []
        """The login whose turn it is, if any. It is a list because None is a login too."""
        self._refused: list[Credential] = []
        self._login_withheld = False
        self._login_accepted = False
        self._is_open = False
        """Whether the registry has served a request that had no Authorization header."""
        self._authorization: str | None = None
        self._lock = threading.Lock()
        self.login: Credential | None = None
        """The login that the registry has accepted. It is None as long as access is anonymous."""

    def request(
        self,
        method: str,
        location: str,
        headers: Mapping[str, str],
        body: BinaryIO | None = None,
    ) -> requests.Response:
        """Return the response to a request, after getting or renewing a token if need be. No fault is retried.

        `location` is relative to the repository, or an address in the same registry.
        """

        def send(authorization: str | None) -> requests.Response:
            if authorization:
                return self._send(method, location, {**headers, "Authorization": authorization}, body)
            return self._send(method, location, headers, body)

        while True:
            authorization = self._authorization
            if authorization or self._is_open:
                response = send(authorization)
                if not self._is_refusal(response, [HTTPStatus.UNAUTHORIZED]):
                    return response
                self._transport.discard(response)
            with self._lock:
                if self._authorization == authorization:  # else another thread has renewed it
                    return self._authorize(send)

    def _authorize(self, send: Callable[[str | None], requests.Response]) -> requests.Response:
        """Find the Authorization header that the registry takes, and return its response to the request with that."""
        # Ask without any header: to an expired token, nvcr.io names a realm that anonymous clients cannot use.
        response = send(None)
        challenge = parse_challenge(response.headers.get("WWW-Authenticate", ""))
        if not self._is_refusal(response, REFUSALS) or not challenge:
            self._is_open = response.ok
            return response
        self._transport.discard(response)

        while self._login_accepted or self._put_next_login_on_trial():
            login = self.login if self._login_accepted else self._on_trial[0]
            self._log(f"asks for {challenge.scheme} authorisation; trying", login)
            if authorization := self._authorization_for(challenge, login):
                response = send(authorization)
                if not self._is_refusal(response, REFUSALS):
                    self._accept(login, authorization)
                    return response
                self._transport.discard(response)
            self._log("is not open to", login)
            if self._login_accepted:
                raise RetryableError(
                    f"{self._host} no longer accepts {login or 'anonymous requests'}",
                    f"sifman login {self._host}",
                    code="login-expired",
                    tries=_TRIES_OF_AN_ACCEPTED_LOGIN,
                )
            if refused := self._on_trial.pop():
                self._refused.append(refused)
        raise self._refused_error()

    def _put_next_login_on_trial(self) -> bool:
        """Return whether a login is left. One keeps its turn until it is refused, so no network fault skips it."""
        if not self._on_trial:
            self._on_trial.extend(islice(self._logins, 1))
        return bool(self._on_trial)

    def _accept(self, login: Credential | None, authorization: str) -> None:
        self._log("accepts", login)
        if not self._login_accepted:
            for refused in self._refused:
                logger.warning("%s refused %s; going on with %s", self._host, refused, login or "no login")
        self.login = login
        self._authorization = authorization
        self._login_accepted = True

    def _withhold(self, login: Credential) -> None:
        self._log("would be asked without TLS, so it does not get", login)
        self._login_withheld = True
        if self._on_trial:
            self._on_trial[0] = None  # it was not tried, and so must not count as refused

    def _log(self, event: str, login: Credential | None) -> None:
        # Even the user name is left out, because some registries take a token in its place.
        shown = f"the {login.kind} from {login.origin}" if login else "anonymous access"
        logger.debug("%s %s %s", host_of(self._base_url), event, shown)

    def _authorization_for(self, challenge: Challenge, login: Credential | None) -> str | None:
        """Return the Authorization header that answers a challenge, or None if the login does not get one."""
        if login and not is_confidential(self._base_url):
            self._withhold(login)
            return None
        if challenge.scheme == "basic":
            return f"Basic {login.encoded}" if login and login.kind == "password" else None
        token = login.secret if login and login.kind == "registry token" else self._fetch_token(challenge, login)
        if not token:
            return None
        if not re.fullmatch(r"[!-~]+", token):
            raise SifmanError(f"the token for {self._host} is not printable text", code="invalid-reply")
        return f"Bearer {token}"

    def _fetch_token(self, challenge: Challenge, login: Credential | None) -> str | None:
        """Return a token from the service that the challenge names, or None if the login does not get one."""
        scope = f"repository:{self._path}:{self._actions}" if self._path else ""
        try:
            url = challenge.token_url(scope)
            self._transport.require_tls(url, named_by=self._base_url)
        except ValueError as error:
            raise SifmanError(f"{self._host} names a malformed token service", code="invalid-reply") from error
        if login and not is_confidential(url):
            self._withhold(login)
            return None

        response = self._ask_token_service(challenge, scope, login)
        if response.status_code in REFUSALS or (login and response.status_code == HTTPStatus.BAD_REQUEST):
            self._transport.discard(response)
            return None
        if response.status_code != HTTPStatus.OK:
            raise response_error(self._transport, response, "a token")
        description = f"the reply of the token service {host_of(url)}"
        reply = JsonObject.parse(self._transport.read_body(response, limits.REPLY_BYTES, description), description)
        return reply.get("token", str, "") or reply.get("access_token", str)

    def _ask_token_service(self, challenge: Challenge, scope: str, login: Credential | None) -> requests.Response:
        if login and login.kind == "identity token":
            form = {
                "grant_type": "refresh_token",
                "refresh_token": login.secret,
                "client_id": "sifman",
                "scope": scope,
                "service": challenge.parameters.get("service", ""),
            }
            return self._transport.request("POST", challenge.parameters["realm"], {}, form)
        headers = {"Authorization": f"Basic {login.encoded}"} if login else {}
        return self._transport.request("GET", challenge.token_url(scope), headers)

    def _refused_error(self) -> LoginRefusedError:
        logins, withheld = [str(login) for login in self._refused], self._login_withheld
        if not self._path:
            refused = list_refused(logins, if_none="the request", login_withheld=withheld)
            return LoginRefusedError(
                f"{self._host} refused {refused}",
                code="login-refused",
                refused_logins=logins,
                login_withheld=withheld,
            )
        refused = list_refused(logins, if_none="anonymous pulls", login_withheld=withheld)
        return LoginRefusedError(
            f"{self._host}/{self._path} was not found, or is not open to {refused}",
            f"check the spelling of the name; for a private image, sifman login {self._host}",
            code="not-found-or-private",
            refused_logins=logins,
            login_withheld=withheld,
        )

    def _is_refusal(self, response: requests.Response, statuses: Container[int]) -> bool:
        """Return whether the registry itself has refused. A host that it redirects to cannot ask for a login."""
        return response.status_code in statuses and same_origin(response.url, self._base_url)

    def _send(self, method: str, location: str, headers: Mapping[str, str], body: BinaryIO | None) -> requests.Response:
        """Send one request. If it is the first, and the registry turns out to have no TLS, it may go again without."""
        base_url = self._base_url
        url = self._url_of(location, base_url)
        try:
            if body:
                body.seek(0)
            return self._transport.request(method, url, headers, body)
        except UnreachableError as error:
            if not self._may_drop_tls(base_url, error):
                raise
            logger.debug("%s; going on with plain HTTP", error)
            self._base_url = base_url.replace("https://", "http://")
            without_login = {name: text for name, text in headers.items() if name != "Authorization"}
            return self._send(method, location, without_login, body)

    def _url_of(self, location: str, base_url: str) -> str:
        repository_url = f"{base_url}/v2/{self._path}/" if self._path else f"{base_url}/v2/"
        url = urljoin(repository_url, location)
        if same_origin(url, base_url):
            return url
        # Behind a proxy that ends TLS, a registry may name itself with the wrong scheme or host.
        base = urlsplit(base_url)
        return urlsplit(url)._replace(scheme=base.scheme, netloc=base.netloc).geturl()

    def _may_drop_tls(self, base_url: str, error: UnreachableError) -> bool:
        """Return whether to try plain HTTP: only before any success, and only on loopback or with an insecure host."""
        if not uses_tls(base_url) or self._is_open or self._login_accepted:
            return False
        if self._host in self._transport.insecure_hosts:
            # Without a port, TLS goes to 443, where a plain registry does not listen.
            return isinstance(error, NotTlsError) or urlsplit(base_url).port is None
        return isinstance(error, NotTlsError) and is_loopback(base_url)
