"""The logins that a user already has, wherever another tool keeps them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.folders import config_folder, home_folder
from sifman.base.log import logger
from sifman.base.reference import DOCKER_HUB, NGC, canonical_host
from sifman.base.textfile import read_text
from sifman.registry.authfile import Credential, from_authfile, own_authfile

NGC_USER = "$oauthtoken"
_PAIRS = ("APPTAINER_DOCKER_", "SINGULARITY_DOCKER_", "DOCKER_")
_ISSUERS = {"nvapi-": NGC, "dckr_": DOCKER_HUB, "ghp_": "ghcr.io", "github_pat_": "ghcr.io"}


def logins(host: str, path: str, environ: Mapping[str, str], *, mirror: bool = False) -> Iterator[Credential | None]:
    """What to try, in turn. None is no login. Each file is read, and each helper run, only when its turn comes."""
    pairs = [pair for prefix in _PAIRS if (pair := _pair(prefix, environ))]

    def candidates() -> Iterator[Credential | None]:
        if host == NGC:
            keys = ((name, environ.get(name, "").strip()) for name in ("NGC_API_KEY", "NGC_CLI_API_KEY"))
            yield from (Credential(NGC_USER, key, name) for name, key in keys if key)
        yield from (pair for pair in pairs if (_issuer(pair) or DOCKER_HUB) == host)
        for file, read in _files(host, path, environ):
            try:
                if os.path.isfile(file) and (found := read(file)):
                    yield found
            except SifmanError as error:
                logger.warning("skipped a login: %s", error)
        yield None
        # These variables name no host. They mean "the registry that I pull from", but only if it insists.
        if not mirror and host != NGC:
            yield from (pair for pair in pairs if not _issuer(pair))

    tried: list[Credential | None] = []
    for candidate in candidates():
        if candidate not in tried:
            tried.append(candidate)
            yield candidate


def _pair(prefix: str, environ: Mapping[str, str]) -> Credential | None:
    user, secret = (environ.get(prefix + name, "").strip("\r\n") for name in ("USERNAME", "PASSWORD"))
    return Credential(user, secret, f"{prefix}USERNAME and {prefix}PASSWORD") if user and secret else None


def _issuer(pair: Credential) -> str | None:
    if pair.user == NGC_USER:
        return NGC
    return next((host for start, host in _ISSUERS.items() if pair.secret.startswith(start)), None)


def _files(
    host: str, path: str, environ: Mapping[str, str]
) -> Iterator[tuple[Path, Callable[[Path], Credential | None]]]:
    home, config = home_folder(environ), config_folder(environ).parent

    def folder(variable: str, default: Path) -> Path:
        return Path(environ.get(variable) or default)

    authfile = partial(from_authfile, host=host, path=path, environ=environ)
    yield own_authfile(environ), authfile
    if host == NGC:
        yield folder("NGC_CLI_HOME", home) / ".ngc/config", _from_ngc_file
    yield folder("APPTAINER_CONFIGDIR", home / ".apptainer") / "docker-config.json", authfile
    yield folder("SINGULARITY_CONFIGDIR", home / ".singularity") / "docker-config.json", authfile
    runtime = environ.get("XDG_RUNTIME_DIR")
    podman = Path(runtime, "containers") if runtime else Path("/run/containers", str(os.getuid()))
    yield folder("REGISTRY_AUTH_FILE", podman / "auth.json"), authfile
    yield config / "containers/auth.json", authfile
    yield folder("DOCKER_CONFIG", home / ".docker") / "config.json", authfile
    yield home / ".dockercfg", authfile
    yield (
        folder("ENROOT_CONFIG_PATH", config / "enroot") / ".credentials",
        partial(_from_enroot_file, host=host, environ=environ),
    )


def _from_ngc_file(file: Path) -> Credential | None:
    """An INI file. Its other values can be anything, so only the key's line is read."""
    sections = re.split(r"(?m)^[ \t]*\[([^\]\n]*)\]", read_text(file))
    current = [text for name, text in zip(sections[1::2], sections[2::2]) if name.strip().upper() == "CURRENT"]
    found = re.search(r"""(?im)^[ \t]*apikey[ \t]*[=:][ \t]*["']?([^\s"']+)""", "".join(current or sections[:1]))
    return Credential(NGC_USER, found[1], str(file)) if found and found[1] != "no-apikey" else None


def _from_enroot_file(file: Path, host: str, environ: Mapping[str, str]) -> Credential | None:
    """netrc's form. A password may be $NAME; enroot also runs $(COMMAND), which sifman does not."""
    text = re.sub(r"(?m)(^|\s)#.*", "", read_text(file))
    for machine, entry in re.findall(r"(?s)\bmachine\s+(\S+)(.*?)(?=\smachine\s|\sdefault\s|\Z)", text):
        if {"auth.docker.io": DOCKER_HUB, "authn.nvidia.com": NGC}.get(machine, canonical_host(machine)) != host:
            continue
        if re.search(r"\spassword\s+[\"']?\$\(", entry):
            raise SifmanError(
                f"the password for {host} in {file} is a command, which sifman does not run", code="unsupported-login"
            )
        lexer = shlex.shlex(entry, posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape, lexer.quotes = True, "", "", '"'
        try:
            words = list(lexer)
        except ValueError:
            words = entry.split()
        fields = dict(zip(words[::2], words[1::2]))
        secret = fields.get("password", "")
        if variable := re.fullmatch(r"\$\{?(\w+)\}?", secret):
            secret = environ.get(variable[1], "")
        if secret and "login" in fields:
            return Credential(fields["login"], secret, str(file))
    return None
