"""Reading the settings.

A SIFMAN_* variable outranks the user's file, which outranks the site's file. With none of them, everything works.
What the site's policy fixes outranks them all, and the flags too.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from sifman.base.errors import SifmanError
from sifman.base.folders import config_folder, personal_folder
from sifman.base.limits import SHORT_FILE_BYTES
from sifman.base.log import logger, warn_once
from sifman.base.policy import Policy
from sifman.base.policy_file import SYSTEM_FOLDER, policy_paths, read_policy
from sifman.base.setting_kinds import (
    Choice,
    Count,
    Flag,
    Folder,
    Folders,
    Hosts,
    Mirrors,
    Patterns,
    Program,
    SettingKind,
    SettingsFile,
    Size,
    Text,
)
from sifman.base.text import excerpt, nearest
from sifman.base.textfile import read_text
from sifman.base.toml import location_of, parse_toml

T = TypeVar("T")


def _setting(kind: SettingKind, about: str, default: object) -> Any:
    """Return a field of Settings. A default that depends on the environment is a function of it."""
    return field(metadata={"kind": kind, "about": about, "default": default})


@dataclass(frozen=True)
class Settings:
    """The value of each setting. docs/settings.md describes them."""

    store: Path = _setting(Folder(), "where images are kept", default=personal_folder)
    site_stores: tuple[Path, ...] = _setting(Folders(), "read-only stores, searched after it", default=())
    catalogues: tuple[Path, ...] = _setting(Folders(), "more files of short names", default=())
    offline: bool = _setting(Flag(), "whether no registry may be asked", default=False)
    mirrors: tuple[str, ...] = _setting(Mirrors(), "REGISTRY=MIRROR: where to ask first", default=())
    insecure_registries: tuple[str, ...] = _setting(Hosts(), "registries that may use plain HTTP", default=())
    ca_file: Path | None = _setting(Folder(), "more certificate authorities to trust", default=None)
    timeout: int = _setting(Count("seconds"), "seconds of silence after which a connection is dropped", default=30)
    jobs: int | None = _setting(Count("threads"), "threads for converting an image", default=None)
    compression: str = _setting(Choice("fast", "small"), "what a new SIF is packed for", default="fast")
    runtime: str | None = _setting(Program(), "the apptainer or singularity program", default=None)
    runtime_module: str | None = _setting(Text(), "the module that brings the runtime", default=None)
    conda_channel: str | None = _setting(Text(), "the address of a mirror of conda-forge", default=None)
    build_cache: int = _setting(Size(), "the most that your cached build steps may take", default=20 * 10**9)
    gpu: str = _setting(Choice("auto", "always", "never"), "when containers get the node's GPUs", default="auto")
    check: bool = _setting(Flag(), "whether an image that is certain to fail is refused", default=True)
    site_mounts: tuple[Path, ...] | None = _setting(
        Folders(), "data file systems to mount, in place of those found", default=None
    )
    keep_env: tuple[str, ...] = _setting(Patterns(), "more variables that always reach the container", default=())
    drop_env: tuple[str, ...] = _setting(Patterns(), "more variables that never reach it", default=())
    module_dir: Path = _setting(
        Folder(), "where module files go", default=lambda environ: personal_folder(environ) / "modules"
    )
    stage_dir: Path | None = _setting(Folder(), "a local disk for stages that outlast a job", default=None)
    shared_mount: bool = _setting(Flag(), "whether your containers share one mount of an image", default=True)
    usage_dir: Path | None = _setting(Folder(), "where each start leaves a record for the site", default=None)
    usage: str = _setting(Choice("off", "syslog"), "whether each start is also told to the system log", default="off")

    policy: Policy = field(default_factory=Policy)
    """The site's policy. It is no setting, but is read with them and goes wherever they go."""

    def unless_fixed(self, key: str, flag: T | None) -> T | None:
        """Return the value of a flag that stands for a setting. If the policy fixes that, warn and return None."""
        file = self.policy.file_that_fixes(key)
        if flag is None or not file:
            return flag
        if flag != getattr(self, key):
            warn_once(f"{file.path} fixes the setting {key}, so no option changes it")
        return None

    def with_flags(self, **flags: Any) -> Settings:
        """Return the settings with the values that flags give them. None stands for a flag that is not given."""
        heeded = {key: value for key, value in flags.items() if self.unless_fixed(key, value) is not None}
        return replace(self, **heeded)


KEYS = {setting.name: setting for setting in fields(Settings) if setting.metadata}
"""The field of each setting, by its key. Its metadata holds its "kind", its "default" and what it is "about"."""


@dataclass(frozen=True)
class Assignment:
    """A value that a file or a variable gives to a setting."""

    key: str
    value: Any
    """None if a policy fixes the setting at its default."""
    origin: str
    """The path of the file, or the name of the variable."""


def site_file(environ: Mapping[str, str]) -> Path:
    """Return the path of the site's settings file, which need not exist."""
    return Path(environ.get("SIFMAN_SITE_CONFIG") or SYSTEM_FOLDER / "config.toml")


def user_file(environ: Mapping[str, str]) -> Path:
    """Return the path of the user's settings file, which need not exist."""
    return config_folder(environ) / "config.toml"


def load_settings(environ: Mapping[str, str]) -> Settings:
    """Read the files and the variables, and return the settings that result."""
    policy = load_policy(environ)
    return settings_from(read_assignments(environ, policy), environ, policy)


def load_policy(environ: Mapping[str, str]) -> Policy:
    """Read the site's policy files, and return their rules."""

    def check_setting(key: str, value: object, file: Path) -> object:
        return check_value(key, value, SettingsFile(folder=file.parent, environ=environ))

    return read_policy(policy_paths(site_file(environ)), check_setting)


def settings_from(
    assignments: Mapping[str, Assignment], environ: Mapping[str, str], policy: Policy | None = None
) -> Settings:
    """Return the settings with these values, and with the default of every other key."""
    values: dict[str, Any] = {}
    for key, setting in KEYS.items():
        default = setting.metadata["default"]
        if key in assignments and assignments[key].value is not None:
            values[key] = assignments[key].value
        else:
            values[key] = default(environ) if callable(default) else default
    return Settings(**values, policy=policy or Policy())


def read_assignments(environ: Mapping[str, str], policy: Policy) -> dict[str, Assignment]:
    """Return, by key, the value that counts for each setting that is set anywhere."""
    site = site_file(environ)
    if environ.get("SIFMAN_SITE_CONFIG") and not os.path.exists(site):
        raise SifmanError(f"SIFMAN_SITE_CONFIG names {site}, which does not exist", code="no-such-file")
    assignments: dict[str, Assignment] = {}
    for stronger in (*_from_file(site, environ), *_from_file(user_file(environ), environ), *_from_variables(environ)):
        logger.debug("%s sets %s", stronger.origin, stronger.key)  # no value: a channel's address may hold a token
        weaker = assignments.get(stronger.key)
        if weaker and kind_of(stronger.key).adds_up:
            stronger = Assignment(
                key=stronger.key,
                value=weaker.value + stronger.value,
                origin=f"{weaker.origin} + {stronger.origin}",
            )
        assignments[stronger.key] = stronger
    for key in KEYS:
        if file := policy.file_that_fixes(key):
            logger.debug("%s fixes %s", file.path, key)
            assignments[key] = Assignment(key=key, value=file.settings[key], origin=str(file.path))
    return assignments


def require_known_key(key: str) -> None:
    """Raise an error that names the nearest key, unless there is a setting with this one."""
    if key not in KEYS:
        raise SifmanError(_describe_unknown(key), code="unknown-setting")


def kind_of(key: str) -> SettingKind:
    """Return the kind of value that a setting takes. An unknown key is an error."""
    require_known_key(key)
    kind: SettingKind = KEYS[key].metadata["kind"]
    return kind


def check_value(key: str, value: object, file: SettingsFile | None = None, location: str = "") -> object:
    """Return a setting's value as sifman uses it, or None for "not set". An error's message starts with `location`."""
    try:
        return kind_of(key).check(value, file)
    except ValueError as error:
        raise SifmanError(f"{location}'{key}' {error}", code="invalid-setting") from error


def parse_settings(text: str, file: Path, environ: Mapping[str, str]) -> Iterator[Assignment]:
    """Yield what the text of a settings file sets. An unknown key is only a warning: a newer sifman may know it."""
    for key, value in parse_toml(text, file).items():
        location = location_of(key, text, file)
        if key in KEYS:
            checked = check_value(key, value, SettingsFile(folder=file.parent, environ=environ), location)
            if checked is not None:
                yield Assignment(key=key, value=checked, origin=str(file))
        elif isinstance(value, dict):
            logger.warning("%ssettings have no sections, so [%s] is ignored", location, excerpt(key))
        else:
            logger.warning("%s%s; the line is ignored", location, _describe_unknown(key))


def _describe_unknown(key: str) -> str:
    nearest_key = nearest(key.lower().replace("-", "_"), KEYS, 1, cutoff=0)[0]
    return f"there is no setting '{excerpt(key)}'; the nearest is '{nearest_key}'"


def _from_file(file: Path, environ: Mapping[str, str]) -> Iterator[Assignment]:
    if os.path.isfile(file):
        yield from parse_settings(read_text(file, most_bytes=SHORT_FILE_BYTES), file, environ)


def _from_variables(environ: Mapping[str, str]) -> Iterator[Assignment]:
    for key in KEYS:
        variable = f"SIFMAN_{key.upper()}"
        if text := environ.get(variable):
            checked = check_value(key, kind_of(key).from_text(text), location=f"{variable}: ")
            if checked is not None:
                yield Assignment(key=key, value=checked, origin=variable)
