"""Logging in to a registry, and out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.settings import Settings
from sifman.registry.access import require_online
from sifman.registry.auth_session import AuthSession, LoginRefusedError, list_refused
from sifman.registry.authfile import Credential, store_login
from sifman.registry.credentials import logins_to_try
from sifman.registry.faults import Retries
from sifman.registry.replies import response_error
from sifman.registry.transport import Transport


def log_in(host: str, user: str, secret: str, settings: Settings, environ: Mapping[str, str]) -> None:
    """Check a login with the registry, and store it."""
    if not user or ":" in user:
        raise SifmanError("a user name cannot be empty or hold a colon", code="invalid-argument")
    if not secret:
        raise SifmanError("the password or key is empty", code="invalid-argument")
    if "\n" in secret:
        raise SifmanError("the password or key has several lines", code="invalid-argument")

    require_online(settings, f"{host} must check the login")
    login = Credential(user=user, secret=secret, origin="sifman login")
    with closing(Transport(settings, environ)) as transport:
        _check_login(host, login, transport)
    store_login(host, login, environ)


def log_out(host: str, environ: Mapping[str, str]) -> bool:
    """Remove sifman's own login for a host, and return whether there was one. Other tools' are theirs to remove."""
    existed = store_login(host, None, environ)
    if remaining := next(logins_to_try(host, "", environ)):
        logger.info("sifman will still use %s", remaining)
    return existed


def _check_login(host: str, login: Credential, transport: Transport) -> None:
    auth_session = AuthSession(transport, host=host, path="", logins=[login])

    def ask_registry() -> None:
        response = auth_session.request("GET", "", {})
        if response.status_code != HTTPStatus.OK:
            raise response_error(transport, response, "the login")

    try:
        Retries(transport.closed).call(ask_registry)
    except LoginRefusedError as error:
        tried = [login.description] if error.refused_logins else []
        refused = list_refused(tried, if_none="the request", login_withheld=error.login_withheld)
        raise SifmanError(
            f"{host} refused {refused}",
            "check the key; nothing was stored",
            code="login-refused",
        ) from error
    if not auth_session.login:
        logger.warning("%s asks for no login, so this one could not be checked", host)
