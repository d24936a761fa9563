"""Finding and reading the site's policy files. Whatever is wrong with one is an error, so that no slip can allow."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.policy import Policy, PolicyFile, Scope, SignatureRule, location_in_network
from sifman.base.public_key import read_public_keys
from sifman.base.reference import DOCKER_HUB, Reference, is_host
from sifman.base.setting_kinds import texts_in
from sifman.base.text import excerpt, nearest
from sifman.base.textfile import read_text
from sifman.base.toml import location_of, parse_toml

SYSTEM_FOLDER = Path("/etc/sifman")

CheckSetting = Callable[[str, object, Path], object]
"""Takes a setting's key, its value and its file, and returns the value as sifman uses it."""

_FILE_NAME = "policy.toml"
_KEYS = ("allow", "signatures", "settings")
_NETWORK_SCOPE = re.compile(r"(?:(?:docker|oras|https?)://)?(?P<host>[^/]+)(?P<path>(?:/[\w.~+-]+)*)/*", re.ASCII)


def policy_paths(site_file: Path) -> list[Path]:
    """Return where a policy may be: in the system's folder, and beside the site's settings file."""
    folders = (SYSTEM_FOLDER, site_file.parent)
    return list(dict.fromkeys(Path(os.path.abspath(folder / _FILE_NAME)) for folder in folders))


def read_policy(paths: Sequence[Path], check_setting: CheckSetting) -> Policy:
    """Return the policy in those of the files that exist."""
    try:
        return Policy(files=[_Reader(path, read_text(path)).read(check_setting) for path in paths if _exists(path)])
    except SifmanError as error:
        raise SifmanError(
            f"the site's policy cannot be read, so it allows nothing: {error}",
            "; ".join(filter(None, ("tell the site's administrator", error.hint))),
            code="invalid-policy",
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


@dataclass(frozen=True)
class _Reader:
    """Turns the text of one policy file into its rules."""

    path: Path
    text: str

    def read(self, check_setting: CheckSetting) -> PolicyFile:
        tables = parse_toml(self.text, self.path)
        for key in tables:
            if key not in _KEYS:
                similar = nearest(key.lower(), _KEYS, 1, cutoff=0)[0]
                raise self._fault(key, f"a policy has no key '{excerpt(key)}'; the nearest is '{similar}'")
        signatures, settings = self._section(tables, "signatures"), self._section(tables, "settings")
        return PolicyFile(
            path=self.path,
            allow=self._allowed(tables["allow"]) if "allow" in tables else None,
            signatures=self._signature_rules(signatures),
            settings={key: self._setting(key, value, check_setting) for key, value in settings.items()},
        )

    def _section(self, tables: Mapping[str, object], name: str) -> Mapping[str, object]:
        section = tables.get(name, {})
        if not isinstance(section, dict):
            raise self._fault(name, f"'{name}' should be a section, which starts with the line [{name}]")
        if "allow" in section:
            raise self._fault("allow", f"'allow' must stand above [{name}]")
        return section

    def _allowed(self, value: object) -> list[Scope]:
        return [self._scope(text, "allow") for text in self._texts(value, "allow")]

    def _signature_rules(self, section: Mapping[str, object]) -> list[SignatureRule]:
        rules: dict[Scope, SignatureRule] = {}
        for text, value in section.items():
            if isinstance(value, dict):  # TOML splits a bare key at its dots
                raise self._fault(text, 'a registry needs quotes, as in "nvcr.io" = "ngc.pub"')
            scope, key_files = self._scope(text, text), self._texts(value, text)
            if scope.is_folder:
                raise self._fault(text, f"'{excerpt(text)}' is a folder, but only a registry has signatures")
            if not key_files:
                raise self._fault(text, f"'{excerpt(text)}' names no key file")
            if scope in rules:
                raise self._fault(text, f"there is a rule for {scope.text} already")
            try:
                keys = [key for file in key_files for key in read_public_keys(self.path.parent / file)]
            except SifmanError as error:
                raise self._fault(text, str(error), error.hint) from error
            rules[scope] = SignatureRule(scope=scope, keys=keys, origin=f"the rule for '{scope.text}' in {self.path}")
        for rule in list(rules.values()):
            host, _, path = rule.scope.text.partition("/")
            if host == DOCKER_HUB and path and "/" not in path:  # docker.io/ubuntu also names an official image
                official = Scope(f"{DOCKER_HUB}/library/{path}")
                rules.setdefault(official, replace(rule, scope=official))
        return list(rules.values())

    def _setting(self, key: str, value: object, check_setting: CheckSetting) -> object:
        try:
            return check_setting(key, value, self.path)
        except SifmanError as error:
            raise self._fault(key, str(error)) from error

    def _texts(self, value: object, key: str) -> tuple[str, ...]:
        try:
            return texts_in(value)
        except ValueError as error:
            raise self._fault(key, f"'{excerpt(key)}' {error}") from error

    def _scope(self, text: str, key: str) -> Scope:
        if text.startswith("/") and "\0" not in text:
            return Scope(os.path.normpath(text))
        match = _NETWORK_SCOPE.fullmatch(text.strip().lower())
        # Without a dot or a port, the first part of an image's name is not a host but an account on Docker Hub.
        if not match or not is_host(match["host"]) or not re.search("[.:]|^localhost$", match["host"]):
            raise self._fault(
                key,
                f"'{excerpt(text)}' is neither a host with an optional path nor an absolute folder",
                "write it as nvcr.io, docker.io/library or /sw/images, with no tag and no wildcard",
            )
        return Scope(location_in_network(Reference(host=match["host"], path=match["path"])))

    def _fault(self, key: str, problem: str, hint: str | None = None) -> SifmanError:
        return SifmanError(location_of(key, self.text, self.path) + problem, hint, code="invalid-policy")
