"""Where a repository is asked for: the setting `mirrors`, then the `registries.conf` of podman and Apptainer."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import RefusedError, SifmanError
from sifman.base.folders import config_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import logger, warn_once
from sifman.base.policy import Policy
from sifman.base.reference import Reference, canonical_host
from sifman.base.settings import Settings
from sifman.base.text import address_without_login
from sifman.base.textfile import read_text
from sifman.base.toml import parse_toml

_SYSTEM_CONF = Path("/etc/containers/registries.conf")


@dataclass(frozen=True)
class Endpoint:
    """A place that may have a repository: a host, and the repository's path there."""

    host: str
    path: str
    is_mirror: bool = False
    insecure: bool = False
    """Whether `registries.conf` allows it to be asked without TLS."""

    @property
    def reference(self) -> Reference:
        """The repository under the name that it has at this place, without any login."""
        return Reference(host=address_without_login(self.host), path=self.path)

    def __str__(self) -> str:
        """Return the endpoint for the debug log, without any login that was written into a mirror's address."""
        location = self.reference.repository
        return f"the mirror {location}" if self.is_mirror else location


def endpoints(reference: Reference, settings: Settings, environ: Mapping[str, str]) -> list[Endpoint]:
    """Return the places to ask for a reference: its mirrors in the order of their turns, and last its registry.

    A mirror decides what a tag means. So the site's policy must allow it, or must itself have set it.
    """
    repository = reference.repository
    registry = Endpoint(reference.host, reference.path)
    mirrors = []
    for rule in settings.mirrors:
        prefix, _, location = rule.partition("=")
        if _matched_start(repository, prefix):
            mirrors.append(_relocated(repository, prefix, location))
    if not settings.policy.file_that_fixes("mirrors"):
        mirrors = _allowed(mirrors, settings.policy)

    entries = _read_registries_conf(environ)
    if prefixes := [prefix for prefix in entries if _matched_start(repository, prefix)]:
        prefix = max(prefixes, key=len)
        entry = entries[prefix]
        if entry.get("blocked", bool, False):
            raise SifmanError(f"{entry.label} blocks pulls from {prefix}", code="registry-blocked")
        mirrors += _allowed(_mirrors_of_entry(entry, prefix, reference), settings.policy)
        if location := entry.get("location", str, ""):
            registry = _relocated(repository, prefix, location)
            settings.policy.require_allowed(registry.reference, f"{registry}, to which {entry.label} leads,")
        registry = replace(registry, insecure=entry.get("insecure", bool, False))

    return [*(replace(mirror, is_mirror=True) for mirror in dict.fromkeys(mirrors)), registry]


def _allowed(mirrors: Sequence[Endpoint], policy: Policy) -> list[Endpoint]:
    """Return the mirrors that the policy allows, and warn of the others."""
    allowed = []
    for mirror in mirrors:
        try:
            policy.require_allowed(mirror.reference, f"the mirror {mirror.reference.repository}")
            allowed.append(mirror)
        except RefusedError as error:
            warn_once(f"{error}; it is not asked")
    return allowed


def _mirrors_of_entry(entry: JsonObject, prefix: str, reference: Reference) -> list[Endpoint]:
    """Return the mirrors of a [[registry]] that serve this reference. Some serve only tags, or only digests."""
    default_mode = "digest-only" if entry.get("mirror-by-digest-only", bool, False) else "all"
    excluded_mode = "tag-only" if reference.digest else "digest-only"
    mirrors = []
    for mirror in entry.children("mirror"):
        if mirror.get("pull-from-mirror", str, default_mode) != excluded_mode:
            endpoint = _relocated(reference.repository, prefix, mirror.get("location", str))
            mirrors.append(replace(endpoint, insecure=mirror.get("insecure", bool, False)))
    return mirrors


def _matched_start(repository: str, prefix: str) -> str | None:
    """Return the start of a repository's name that a prefix stands for, or None if the prefix does not match."""
    host, slash, path = prefix.rstrip("/").partition("/")
    if host.startswith("*."):
        repository_host = repository.partition("/")[0]
        return repository_host if repository_host.endswith(host.removeprefix("*")) else None
    start = canonical_host(host) + slash + path
    return start if f"{repository}/".startswith(f"{start}/") else None


def _relocated(repository: str, prefix: str, location: str) -> Endpoint:
    """Return the endpoint that results when `location` takes the place of `prefix` in a repository's name."""
    rest = repository.removeprefix(_matched_start(repository, prefix) or "")
    without_scheme = location.rpartition("://")[2].rstrip("/")
    host, _, path = (without_scheme + rest).partition("/")
    return Endpoint(canonical_host(host), path)


def _read_registries_conf(environ: Mapping[str, str]) -> dict[str, JsonObject]:
    """Return each [[registry]], keyed by its prefix. A later file's entry replaces an earlier one's."""
    entries = {}
    for main_file in _main_conf_files(environ):
        drop_ins = sorted(map(Path, glob.glob(f"{glob.escape(str(main_file))}.d/*.conf")))
        for file in (main_file, *drop_ins):
            if os.path.isfile(file) and os.access(file, os.R_OK):
                logger.debug("reading the mirrors in %s", file)
                for entry in JsonObject(parse_toml(read_text(file), file), str(file)).children("registry"):
                    entries[entry.get("prefix", str, "") or entry.get("location", str)] = entry
    return entries


def _main_conf_files(environ: Mapping[str, str]) -> list[Path]:
    """Return the `registries.conf` files that count. One that does not exist may still have a folder of drop-ins."""
    user_conf = config_folder(environ).parent / "containers/registries.conf"
    if chosen := environ.get("CONTAINERS_REGISTRIES_CONF"):
        return [Path(chosen)]
    if os.path.isfile(user_conf):
        return [user_conf]
    return [_SYSTEM_CONF, user_conf]
