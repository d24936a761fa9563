"""Logging in to a registry, and out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.settings import Settings
from sifman.registry.access import require_online
from sifman.registry.auth_session import AuthSession, RefusedError
from sifman.registry.authfile import Credential, store_login
from sifman.registry.credentials import logins
from sifman.registry.faults import Retries
from sifman.registry.replies import failure
from sifman.registry.transport import Transport


def log_in(host: str, user: str, secret: str, settings: Settings, environ: Mapping[str, str]) -> None:
    """Check a login with the registry, and store it."""
    if not user or ":" in user:
        raise SifmanError("a user name cannot be empty or hold a colon", code="invalid-argument")
    if not secret or "\n" in secret:
        raise SifmanError(
            "the password or key " + ("has several lines" if secret else "is empty"), code="invalid-argument"
        )

    require_online(settings, f"{host} must check the login")
    credential = Credential(user, secret, "the command line")
    with closing(Transport(settings, environ)) as transport:
        session = AuthSession(transport, host, "", [credential])

        def check() -> None:
            response = session.request("GET", "", {})
            if response.status_code != 200:
                raise failure(transport, response, "the login")

        try:
            Retries(transport.closed).call(check)
        except RefusedError as error:
            raise SifmanError(
                str(error).replace(" from the command line", ""),
                "check the key; nothing was stored",
                code="login-refused",
            ) from error
    if not session.login:
        logger.warning("%s asks for no login, so this one could not be checked", host)
    store_login(host, credential, environ)


def log_out(host: str, environ: Mapping[str, str]) -> bool:
    """Returns whether sifman had a login. Those of other tools are theirs to remove."""
    existed = store_login(host, None, environ)
    if other := next(logins(host, "", environ)):
        logger.info("sifman will still use %s", other)
    return existed
