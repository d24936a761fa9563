"""Docker's file of logins, which podman, Apptainer and sifman use as well, and its credential helpers."""

from __future__ import annotations

import base64
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import write_json
from sifman.base.folders import config_folder
from sifman.base.json_object import JsonObject
from sifman.base.leases import changing
from sifman.base.log import logger
from sifman.base.reference import DOCKER_HUB, canonical_host
from sifman.base.text import excerpt, is_utf8
from sifman.base.textfile import read_text

_HELPER_SECONDS = 30
_DOCKER_HUB_FOR_HELPERS = "https://index.docker.io/v1/"
_USER_OF_AN_IDENTITY_TOKEN = "<token>"


@dataclass(frozen=True)
class Credential:
    """A login for a registry. Its text, as `str` or `repr` gives it, never holds the secret."""

    user: str
    secret: str = field(repr=False)
    origin: str = field(compare=False)
    """The variable, file or helper that the login comes from."""
    kind: Literal["password", "identity token", "registry token"] = "password"
    """A password or an identity token is exchanged for a token. A registry token is sent as it is."""

    @property
    def encoded(self) -> str:
        """The user and the secret in base64, as Basic authorisation and Docker's file have them."""
        return base64.b64encode(f"{self.user}:{self.secret}".encode(errors="surrogateescape")).decode()

    @property
    def description(self) -> str:
        """What a message calls the login, without its origin: "the login alice", or "the identity token"."""
        return f"the login {excerpt(self.user, 40)}" if self.kind == "password" else f"the {self.kind}"

    def __str__(self) -> str:
        return f"{self.description} from {self.origin}"


def own_authfile(environ: Mapping[str, str]) -> Path:
    """Return the path of the file in which `sifman login` stores logins."""
    return config_folder(environ) / "auth.json"


def from_authfile(file: Path, host: str, path: str, environ: Mapping[str, str]) -> Credential | None:
    """Return the login that a file has for the repository `host/path`, or None.

    The host's own credential helper is asked first. Then come the file's entries, the most specific first. The default
    helper comes last, and only for a host that has no helper of its own.
    """
    authfile = _read_authfile(file)
    helpers = authfile.child("credHelpers")
    host_helper = next((helpers.get(key, str) for key in helpers.fields if _scope_of(key) == host), "")
    if host_helper and (login := _from_helper(host_helper, host, file, environ)):
        return login

    is_old_format = file.name == ".dockercfg" and "auths" not in authfile.fields
    entries = authfile if is_old_format else authfile.child("auths")
    keys = [key for key in entries.fields if f"{host}/{path}/".startswith(f"{_scope_of(key)}/")]
    for key in sorted(keys, key=lambda key: -len(_scope_of(key))):
        if login := _from_entry(entries.child(key), origin=str(file)):
            return login

    default_helper = authfile.get("credsStore", str, "")
    if default_helper and not host_helper:
        return _from_helper(default_helper, host, file, environ)
    return None


def store_login(host: str, login: Credential | None, environ: Mapping[str, str]) -> bool:
    """Set a host's entry in sifman's own file, or remove it if `login` is None. Return whether there was one."""
    file = Path(os.path.realpath(own_authfile(environ)))
    with wrap_os_error(f"write {file}"):
        if login:
            file.parent.mkdir(parents=True, exist_ok=True)
        with changing(file):
            authfile = _read_authfile(file) if os.path.exists(file) else JsonObject({}, str(file))
            old_entries = authfile.child("auths").fields
            entries = {key: entry for key, entry in old_entries.items() if _scope_of(key) != host}
            existed = len(entries) < len(old_entries)
            if login:
                entries[host] = {"auth": login.encoded}
            if login or existed:
                write_json(file, {**authfile.fields, "auths": entries}, mode=0o600)
    return existed


def _read_authfile(file: Path) -> JsonObject:
    return JsonObject.parse(read_text(file).strip().encode() or b"{}", str(file))


def _scope_of(key: str) -> str:
    """Return the host, or the host and namespace, that a key stands for. The path of a URL means nothing."""
    _, scheme_separator, without_scheme = key.strip().rpartition("://")
    host, _, path = without_scheme.partition("/")
    if scheme_separator or path.strip("/") in ("v1", "v2"):
        path = ""
    return f"{canonical_host(host)}/{path}".rstrip("/")


def _text_field(entry: JsonObject, key: str) -> str:
    """Return a field's text, or "" if it is missing."""
    text = entry.get(key, str, "")
    if not is_utf8(text):  # JSON can spell half a character, which no request can carry
        raise entry.invalid(key, "text")
    return text


def _from_entry(entry: JsonObject, origin: str) -> Credential | None:
    registry_token, identity_token = _text_field(entry, "registrytoken"), _text_field(entry, "identitytoken")
    if registry_token:
        return Credential(user="", secret=registry_token, origin=origin, kind="registry token")
    if identity_token:
        return Credential(user="", secret=identity_token, origin=origin, kind="identity token")

    user, secret = _text_field(entry, "username"), _text_field(entry, "password")
    if encoded := entry.get("auth", str, ""):
        try:
            user, _, secret = base64.b64decode(encoded + "==").decode(errors="surrogateescape").partition(":")
        except ValueError as error:
            raise entry.invalid("auth", "USER:PASSWORD in base64") from error
    if not secret:
        return None
    # `echo USER:KEY | base64` leaves a newline in it.
    return Credential(user=user, secret=secret.rstrip("\r\n"), origin=origin)


def _from_helper(name: str, host: str, file: Path, environ: Mapping[str, str]) -> Credential | None:
    """Return the login that a credential helper has for a host, or None. `file` is the one that names the helper."""
    if not re.fullmatch(r"[\w.-]+", name):
        raise SifmanError(
            f"{file} names '{excerpt(name)}', which is no credential helper's name", code="credential-helper-failed"
        )
    program = f"docker-credential-{name}"
    result = _run_helper(program, host, file, environ)
    if result.returncode:
        if b"not found" in (result.stdout + result.stderr).lower():  # the protocol has no status for that
            return None
        raise SifmanError(
            f"{program}, which {file} names, failed with status {result.returncode}", code="credential-helper-failed"
        )

    reply = JsonObject.parse(result.stdout or b"{}", f"the reply of {program}")
    user, secret = _text_field(reply, "Username"), _text_field(reply, "Secret")
    if not secret:
        return None
    return Credential(
        user=user,
        secret=secret,
        origin=f"{program}, named in {file}",
        kind="identity token" if user == _USER_OF_AN_IDENTITY_TOKEN else "password",
    )


def _run_helper(program: str, host: str, file: Path, environ: Mapping[str, str]) -> subprocess.CompletedProcess[bytes]:
    address = _DOCKER_HUB_FOR_HELPERS if host == DOCKER_HUB else host
    logger.debug("running %s get, which %s names", program, file)
    try:
        result = subprocess.run(
            [program, "get"],
            env=environ,
            input=address.encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = f"cannot be started: {error.strerror}" if isinstance(error, OSError) else "does not answer"
        raise SifmanError(f"{file} names {program}, which {cause}", code="credential-helper-failed") from error
    logger.debug("%s has ended with status %d", program, result.returncode)  # its output is the secret
    return result
