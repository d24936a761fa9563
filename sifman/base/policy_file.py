"""Finding and reading the site's policy files. Whatever is wrong with one is an error, so that no slip can allow."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.policy import Policy, PolicyFile, Scope, SignatureRule, location_in_network
from sifman.base.public_key import read_public_keys
from sifman.base.reference import DOCKER_HUB, Reference, is_host
from sifman.base.text import excerpt
from sifman.base.toml_table import TomlTable

SYSTEM_FOLDER = Path("/etc/sifman")

CheckSetting = Callable[[str, object, Path], object]
"""Takes a setting's key, its value and its file, and returns the value as sifman uses it."""

_FILE_NAME = "policy.toml"
_INVALID = "invalid-policy"
_KEYS = ("allow", "signatures", "settings")
_NETWORK_SCOPE = re.compile(r"(?:(?:docker|oras|https?)://)?(?P<host>[^/]+)(?P<path>(?:/[\w.~+-]+)*)/*", re.ASCII)


def policy_paths(site_file: Path) -> list[Path]:
    """Return where a policy may be: in the system's folder, and beside the site's settings file."""
    folders = (SYSTEM_FOLDER, site_file.parent)
    return list(dict.fromkeys(Path(os.path.abspath(folder / _FILE_NAME)) for folder in folders))


def read_policy(paths: Sequence[Path], check_setting: CheckSetting) -> Policy:
    """Return the policy in those of the files that exist."""
    try:
        return Policy(files=[_read_file(path, check_setting) for path in paths if _exists(path)])
    except SifmanError as error:
        raise SifmanError(
            f"the site's policy cannot be read, so it allows nothing: {error}",
            "; ".join(filter(None, ("tell the site's administrator", error.hint))),
            code=_INVALID,
        ) from error


def _exists(path: Path) -> bool:
    """Return whether there is a policy file. It is opened, so that the record of a start watches for a new one."""
    with wrap_os_error(f"read {path}"):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            if any(os.path.islink(link) and not os.path.exists(link) for link in (path, path.parent)):
                raise  # it may lead to a file system that this node has failed to mount
            return False
        try:
            mode = os.fstat(descriptor).st_mode
        finally:
            os.close(descriptor)
    if not stat.S_ISREG(mode):
        raise SifmanError(f"{path} is not a regular file", code="not-text")
    logger.debug("reading the policy in %s", path)
    return True


def _read_file(path: Path, check_setting: CheckSetting) -> PolicyFile:
    """Return the rules in one policy file."""
    top = TomlTable.read(path, _INVALID)
    top.refuse_unknown_keys(_KEYS)
    top.refuse_repeated_keys()
    signatures, settings = _section(top, "signatures"), _section(top, "settings")
    allowed = [_scope(text, top, "allow") for text in top.texts("allow") if text]
    return PolicyFile(
        path=path,
        allow=None if top.raw("allow") is None else allowed,
        signatures=_signature_rules(signatures, path),
        settings=_fixed_settings(settings, path, check_setting),
    )


def _section(top: TomlTable, name: str) -> TomlTable:
    section = top.section(name)
    section.refuse_repeated_keys()
    if section.raw("allow") is not None:
        raise section.invalid(f"'allow' must stand above [{name}]", key="allow")
    return section


def _signature_rules(section: TomlTable, path: Path) -> list[SignatureRule]:
    rules: dict[Scope, SignatureRule] = {}
    for text, value in section.written.items():
        if isinstance(value, dict):  # TOML splits a bare key at its dots
            raise section.invalid('a registry needs quotes, as in "nvcr.io" = "ngc.pub"', key=text)
        scope, key_files = _scope(text, section, text), list(filter(None, section.texts(text.lower())))
        if scope.is_folder:
            raise section.invalid(f"'{excerpt(text)}' is a folder, but only a registry has signatures", key=text)
        if not key_files:
            raise section.invalid(f"'{excerpt(text)}' names no key file", key=text)
        if scope in rules:
            raise section.invalid(f"there is a rule for {scope.text} already", key=text)
        with section.blamed(text):
            keys = [key for file in key_files for key in read_public_keys(path.parent / file)]
        rules[scope] = SignatureRule(scope=scope, keys=keys, origin=f"the rule for '{scope.text}' in {path}")
    for rule in list(rules.values()):
        host, _, repository = rule.scope.text.partition("/")
        if host == DOCKER_HUB and repository and "/" not in repository:  # docker.io/ubuntu also names an official image
            official = Scope(f"{DOCKER_HUB}/library/{repository}")
            rules.setdefault(official, replace(rule, scope=official))
    return list(rules.values())


def _fixed_settings(section: TomlTable, path: Path, check_setting: CheckSetting) -> dict[str, object]:
    settings = {}
    for key, value in section.written.items():
        with section.blamed(key):
            settings[key.lower()] = check_setting(key.lower(), value, path)
    return settings


def _scope(text: str, table: TomlTable, key: str) -> Scope:
    """Return the scope that a text names. An error names the line of `key`."""
    if text.startswith("/") and "\0" not in text:
        return Scope(os.path.normpath(text))
    match = _NETWORK_SCOPE.fullmatch(text.strip().lower())
    # Without a dot or a port, the first part of an image's name is not a host but an account on Docker Hub.
    if not match or not is_host(match["host"]) or not re.search("[.:]|^localhost$", match["host"]):
        raise table.invalid(
            f"'{excerpt(text)}' is neither a host with an optional path nor an absolute folder",
            "write it as nvcr.io, docker.io/library or /sw/images, with no tag and no wildcard",
            key=key,
        )
    return Scope(location_in_network(Reference(host=match["host"], path=match["path"])))
