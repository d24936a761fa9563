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
"""The user name that goes with every NGC API key."""
_NGC_KEY_VARIABLES = ("NGC_API_KEY", "NGC_CLI_API_KEY")
_VARIABLE_PREFIXES = ("APPTAINER_DOCKER_", "SINGULARITY_DOCKER_", "DOCKER_")
"""Each is followed by USERNAME and by PASSWORD."""
_ISSUER_BY_SECRET_PREFIX = {"nvapi-": NGC, "dckr_": DOCKER_HUB, "ghp_": "ghcr.io", "github_pat_": "ghcr.io"}
_REGISTRY_BY_TOKEN_SERVICE = {"auth.docker.io": DOCKER_HUB, "authn.nvidia.com": NGC}

_ReadLogin = Callable[[Path], "Credential | None"]


def logins_to_try(
    host: str,
    path: str,
    environ: Mapping[str, str],
    *,
    is_mirror: bool = False,
) -> Iterator[Credential | None]:
    """Yield the logins to try for the repository `host/path`, in turn and each once. None is anonymous access.

    Each file is read, and each credential helper is run, only when its turn comes.
    """
    tried: list[Credential | None] = []
    for login in _candidates(host, path, environ, is_mirror=is_mirror):
        if login not in tried:
            tried.append(login)
            yield login


def _candidates(host: str, path: str, environ: Mapping[str, str], *, is_mirror: bool) -> Iterator[Credential | None]:
    if host == NGC:
        for variable in _NGC_KEY_VARIABLES:
            if key := environ.get(variable, "").strip():
                yield Credential(user=NGC_USER, secret=key, origin=variable)
    from_variables = _from_variables(environ)
    yield from (login for login in from_variables if (_issuer_of(login) or DOCKER_HUB) == host)
    yield from _from_files(host, path, environ)
    yield None
    # These variables name no host. They mean "the registry that I pull from", but only if it insists.
    if not is_mirror and host != NGC:
        yield from (login for login in from_variables if not _issuer_of(login))


def _from_variables(environ: Mapping[str, str]) -> list[Credential]:
    """Return the logins in the pairs of variables that Apptainer, Singularity and Docker's users set."""
    logins = []
    for prefix in _VARIABLE_PREFIXES:
        user = environ.get(f"{prefix}USERNAME", "").strip("\r\n")
        secret = environ.get(f"{prefix}PASSWORD", "").strip("\r\n")
        if user and secret:
            logins.append(Credential(user=user, secret=secret, origin=f"{prefix}USERNAME and {prefix}PASSWORD"))
    return logins


def _issuer_of(login: Credential) -> str | None:
    """Return the registry that a login belongs to, if its form shows that."""
    if login.user == NGC_USER:
        return NGC
    return next((host for prefix, host in _ISSUER_BY_SECRET_PREFIX.items() if login.secret.startswith(prefix)), None)


def _from_files(host: str, path: str, environ: Mapping[str, str]) -> Iterator[Credential]:
    for file, read_login in _login_files(host, path, environ):
        if not os.path.isfile(file):
            continue
        try:
            login = read_login(file)
        except SifmanError as error:
            logger.warning("skipped a login: %s", error)
            continue
        if login:
            yield login
        else:
            logger.debug("%s has no login for this repository", file)


def _login_files(host: str, path: str, environ: Mapping[str, str]) -> Iterator[tuple[Path, _ReadLogin]]:
    """Yield each file that may hold a login, in the order of their turns, with the function that reads it."""
    home, config_home = home_folder(environ), config_folder(environ).parent
    read_authfile = partial(from_authfile, host=host, path=path, environ=environ)
    read_enroot_file = partial(_from_enroot_file, host=host, environ=environ)

    def path_in(variable: str, default: Path) -> Path:
        return Path(environ.get(variable) or default)

    yield own_authfile(environ), read_authfile
    if host == NGC:
        yield path_in("NGC_CLI_HOME", home) / ".ngc/config", _from_ngc_file
    yield path_in("APPTAINER_CONFIGDIR", home / ".apptainer") / "docker-config.json", read_authfile
    yield path_in("SINGULARITY_CONFIGDIR", home / ".singularity") / "docker-config.json", read_authfile
    yield path_in("REGISTRY_AUTH_FILE", _podman_folder(environ) / "auth.json"), read_authfile
    yield config_home / "containers/auth.json", read_authfile
    yield path_in("DOCKER_CONFIG", home / ".docker") / "config.json", read_authfile
    yield home / ".dockercfg", read_authfile
    yield path_in("ENROOT_CONFIG_PATH", config_home / "enroot") / ".credentials", read_enroot_file


def _podman_folder(environ: Mapping[str, str]) -> Path:
    if runtime_folder := environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime_folder, "containers")
    return Path("/run/containers", str(os.getuid()))


def _from_ngc_file(file: Path) -> Credential | None:
    """Return the key in the NGC CLI's INI file. Its other values can be anything, so only the key's line is read."""
    preamble, *sections = re.split(r"(?m)^[ \t]*\[([^\]\n]*)\]", read_text(file))
    current = [text for name, text in zip(sections[::2], sections[1::2]) if name.strip().upper() == "CURRENT"]
    searched = "".join(current) if current else preamble
    key = re.search(r"""(?im)^[ \t]*apikey[ \t]*[=:][ \t]*["']?([^\s"']+)""", searched)
    if not key or key[1] == "no-apikey":
        return None
    return Credential(user=NGC_USER, secret=key[1], origin=str(file))


def _from_enroot_file(file: Path, host: str, environ: Mapping[str, str]) -> Credential | None:
    """Return a host's login in enroot's file, which has the form of a netrc file.

    A password may be $NAME, which stands for a variable. enroot also runs $(COMMAND), which sifman does not.
    """
    without_comments = re.sub(r"(?m)(^|\s)#.*", "", read_text(file))
    for entry_host, entry in re.findall(r"(?s)\bmachine\s+(\S+)(.*?)(?=\smachine\s|\sdefault\s|\Z)", without_comments):
        if _REGISTRY_BY_TOKEN_SERVICE.get(entry_host, canonical_host(entry_host)) != host:
            continue
        if re.search(r"\spassword\s+[\"']?\$\(", entry):
            raise SifmanError(
                f"the password for {host} in {file} is a command, which sifman does not run", code="unsupported-login"
            )
        fields = _netrc_fields(entry)
        secret = fields.get("password", "")
        if variable := re.fullmatch(r"\$\{?(\w+)\}?", secret):
            secret = environ.get(variable[1], "")
        if secret and "login" in fields:
            return Credential(user=fields["login"], secret=secret, origin=str(file))
    return None


def _netrc_fields(entry: str) -> dict[str, str]:
    """Return the values of an entry such as `login NAME password "TWO WORDS"`, keyed by the word before each."""
    lexer = shlex.shlex(entry, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""
    lexer.quotes = '"'
    try:
        words = list(lexer)
    except ValueError:  # a lone quotation mark is part of the password, so not even this is logged
        words = entry.split()
    return dict(zip(words[::2], words[1::2]))
