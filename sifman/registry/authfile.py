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
from sifman.base.reference import DOCKER_HUB, canonical_host
from sifman.base.text import excerpt, is_utf8
from sifman.base.textfile import read_text

_HELPER_SECONDS = 30


@dataclass(frozen=True)
class Credential:
    user: str
    secret: str = field(repr=False)
    origin: str = field(compare=False)
    kind: Literal["password", "identity token", "registry token"] = "password"

    @property
    def encoded(self) -> str:
        return base64.b64encode(f"{self.user}:{self.secret}".encode(errors="surrogateescape")).decode()

    def __str__(self) -> str:
        what = f"login {excerpt(self.user, 40)}" if self.kind == "password" else self.kind
        return f"the {what} from {self.origin}"


def own_authfile(environ: Mapping[str, str]) -> Path:
    return config_folder(environ) / "auth.json"


def from_authfile(file: Path, host: str, path: str, environ: Mapping[str, str]) -> Credential | None:
    document = _read(file)
    helpers = document.child("credHelpers")
    helper = next((helpers.get(key, str) for key in helpers.fields if _scope(key) == host), "")
    if helper and (found := _from_helper(helper, host, file, environ)):
        return found
    entries = document if file.name == ".dockercfg" and "auths" not in document.fields else document.child("auths")
    keys = [key for key in entries.fields if f"{host}/{path}/".startswith(f"{_scope(key)}/")]
    for key in sorted(keys, key=lambda key: -len(_scope(key))):
        if found := _from_entry(entries.child(key), str(file)):
            return found
    default = document.get("credsStore", str, "")
    return _from_helper(default, host, file, environ) if default and not helper else None


def store_login(host: str, credential: Credential | None, environ: Mapping[str, str]) -> bool:
    """Set or remove a host's entry in sifman's own file. Returns whether there was one."""
    file = Path(os.path.realpath(own_authfile(environ)))
    with wrap_os_error(f"write {file}"):
        if credential:
            file.parent.mkdir(parents=True, exist_ok=True)
        with changing(file):
            document = _read(file) if os.path.exists(file) else JsonObject({}, str(file))
            old = document.child("auths").fields
            entries = {key: entry for key, entry in old.items() if _scope(key) != host}
            existed = len(entries) < len(old)
            if credential:
                entries[host] = {"auth": credential.encoded}
            if credential or existed:
                write_json(file, {**document.fields, "auths": entries}, mode=0o600)
    return existed


def _read(file: Path) -> JsonObject:
    return JsonObject.parse(read_text(file).strip().encode() or b"{}", str(file))


def _scope(key: str) -> str:
    """A key is a host, a host with a namespace, or a URL whose path means nothing."""
    _, scheme, rest = key.strip().rpartition("://")
    host, _, path = rest.partition("/")
    path = "" if scheme or path.strip("/") in ("v1", "v2") else path
    return f"{canonical_host(host)}/{path}".rstrip("/")


def _texts(document: JsonObject, *keys: str) -> list[str]:
    """JSON can spell half a character, which no request can carry."""
    if broken := [key for key in keys if not is_utf8(document.get(key, str, ""))]:
        raise document.invalid(broken[0], "text")
    return [document.get(key, str, "") for key in keys]


def _from_entry(entry: JsonObject, origin: str) -> Credential | None:
    token, identity = _texts(entry, "registrytoken", "identitytoken")
    if token or identity:
        return Credential("", token or identity, origin, "registry token" if token else "identity token")
    user, secret = _texts(entry, "username", "password")
    if encoded := entry.get("auth", str, ""):
        try:
            user, _, secret = base64.b64decode(encoded + "==").decode(errors="surrogateescape").partition(":")
        except ValueError as error:
            raise entry.invalid("auth", "USER:PASSWORD in base64") from error
    # `echo USER:KEY | base64` leaves a newline in it.
    return Credential(user, secret.rstrip("\r\n"), origin) if secret else None


def _from_helper(name: str, host: str, file: Path, environ: Mapping[str, str]) -> Credential | None:
    program = f"docker-credential-{name}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise SifmanError(
            f"{file} names '{excerpt(name)}', which is no credential helper's name", code="credential-helper-failed"
        )
    address = "https://index.docker.io/v1/" if host == DOCKER_HUB else host
    try:
        done = subprocess.run(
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
    if done.returncode:
        if b"not found" in (done.stdout + done.stderr).lower():
            return None
        raise SifmanError(
            f"{program}, which {file} names, failed with status {done.returncode}", code="credential-helper-failed"
        )
    reply = JsonObject.parse(done.stdout or b"{}", f"the reply of {program}")
    user, secret = _texts(reply, "Username", "Secret")
    kind: Literal["password", "identity token"] = "identity token" if user == "<token>" else "password"
    return Credential(user, secret, f"{program}, named in {file}", kind) if secret else None
