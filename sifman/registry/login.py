"""Logging in to a registry, and out."""

from __future__ import annotations

from contextlib import closing

from sifman.base import log
from sifman.base.errors import SifmanError
from sifman.base.settings import load_settings
from sifman.registry.access import require_online
from sifman.registry.auth_session import AuthSession, RefusedError
from sifman.registry.authfile import Credential, store_login
from sifman.registry.credentials import logins
from sifman.registry.faults import Retries
from sifman.registry.replies import failure
from sifman.registry.transport import Transport


def login(host: str, user: str, secret: str) -> None:
    """Check a login with the registry, and store it."""
    if not user or ":" in user:
        raise SifmanError("a user name cannot be empty or hold a colon")
    if not secret or "\n" in secret:
        raise SifmanError("the password or key " + ("has several lines" if secret else "is empty"))
    settings = load_settings()
    require_online(settings, f"{host} must check the login")
    credential = Credential(user, secret, "the command line")
    with closing(Transport(settings)) as transport:
        session = AuthSession(transport, host, "", [credential])

        def check() -> None:
            response = session.request("GET", "", {})
            if response.status_code != 200:
                raise failure(transport, response, "the login")

        try:
            Retries(transport.closed).call(check)
        except RefusedError as error:
            raise SifmanError(
                str(error).replace(" from the command line", ""), "check the key; nothing was stored"
            ) from error
    if not session.login:
        log.warning("%s asks for no login, so this one could not be checked", host)
    store_login(host, credential)


def logout(host: str) -> bool:
    """Returns whether sifman had a login. Those of other tools are theirs to remove."""
    existed = store_login(host, None)
    if other := next(logins(host, "")):
        log.info("sifman will still use %s", other)
    return existed
