"""Where a repository is asked for: the setting `mirrors`, then the `registries.conf` of podman and Apptainer."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.folders import config_folder
from sifman.base.json_object import JsonObject
from sifman.base.reference import Reference, canonical_host
from sifman.base.settings import Settings
from sifman.base.textfile import read_text
from sifman.base.toml import parse_toml


@dataclass(frozen=True)
class Endpoint:
    host: str
    path: str
    is_mirror: bool = False
    insecure: bool = False


def endpoints(reference: Reference, settings: Settings, environ: Mapping[str, str]) -> list[Endpoint]:
    """The mirrors in the order of their turns, and last the registry."""
    name = reference.repository
    rules = (rule.partition("=") for rule in settings.mirrors)
    mirrors = [_moved(name, prefix, location) for prefix, _, location in rules if _matched(name, prefix)]
    primary = Endpoint(reference.host, reference.path)
    entries = _registries_conf(environ)
    if matching := [prefix for prefix in entries if _matched(name, prefix)]:
        prefix = max(matching, key=len)
        entry = entries[prefix]
        if entry.get("blocked", bool, False):
            raise SifmanError(f"{entry.what} blocks pulls from {prefix}", code="registry-blocked")
        default = "digest-only" if entry.get("mirror-by-digest-only", bool, False) else "all"
        for mirror in entry.children("mirror"):
            if mirror.get("pull-from-mirror", str, default) != ("tag-only" if reference.digest else "digest-only"):
                moved = _moved(name, prefix, mirror.get("location", str))
                mirrors.append(replace(moved, insecure=mirror.get("insecure", bool, False)))
        if location := entry.get("location", str, ""):
            primary = _moved(name, prefix, location)
        primary = replace(primary, insecure=entry.get("insecure", bool, False))
    return [*(replace(mirror, is_mirror=True) for mirror in dict.fromkeys(mirrors)), primary]


def _matched(name: str, prefix: str) -> str | None:
    """The start of the name that a prefix stands for."""
    host, slash, path = prefix.rstrip("/").partition("/")
    if host.startswith("*."):
        own = name.partition("/")[0]
        return own if own.endswith(host[1:]) else None
    start = canonical_host(host) + slash + path
    return start if f"{name}/".startswith(f"{start}/") else None


def _moved(name: str, prefix: str, location: str) -> Endpoint:
    whole = location.rpartition("://")[2].rstrip("/") + name.removeprefix(_matched(name, prefix) or "")
    host, _, path = whole.partition("/")
    return Endpoint(canonical_host(host), path)


def _registries_conf(environ: Mapping[str, str]) -> dict[str, JsonObject]:
    """Each [[registry]] by its prefix. A later file replaces an earlier one's entry."""
    own, system = config_folder(environ).parent / "containers/registries.conf", Path("/etc/containers/registries.conf")
    named = environ.get("CONTAINERS_REGISTRIES_CONF")
    mains = [Path(named)] if named else [own] if os.path.isfile(own) else [system, own]
    entries = {}
    for main in mains:
        for file in (main, *sorted(map(Path, glob.glob(f"{glob.escape(str(main))}.d/*.conf")))):
            if os.path.isfile(file) and os.access(file, os.R_OK):
                for entry in JsonObject(parse_toml(read_text(file), file), str(file)).children("registry"):
                    entries[entry.get("prefix", str, "") or entry.get("location", str)] = entry
    return entries
