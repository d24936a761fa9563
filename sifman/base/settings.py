"""Settings: SIFMAN_* variables, over the user's file, over the site's file. With none, everything works."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sifman.base import log
from sifman.base.errors import SifmanError
from sifman.base.folders import config_folder, personal_folder
from sifman.base.frozen import field, fields, frozen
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
    Text,
)
from sifman.base.text import excerpt, nearest
from sifman.base.textfile import read_text


def _setting(kind: SettingKind, about: str, **default: Any) -> Any:
    return field(metadata={"kind": kind, "about": about}, **default)


@frozen
class Settings:
    store: Path = _setting(Folder(), "where images are kept", default_factory=personal_folder)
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
    gpu: str = _setting(Choice("auto", "always", "never"), "when containers get the node's GPUs", default="auto")
    check: bool = _setting(Flag(), "whether an image that is certain to fail is refused", default=True)
    site_mounts: tuple[Path, ...] | None = _setting(
        Folders(), "data file systems to mount, in place of those found", default=None
    )
    keep_env: tuple[str, ...] = _setting(Patterns(), "more variables that always reach the container", default=())
    drop_env: tuple[str, ...] = _setting(Patterns(), "more variables that never reach it", default=())
    module_dir: Path = _setting(
        Folder(), "where module files go", default_factory=lambda: personal_folder() / "modules"
    )
    stage_dir: Path | None = _setting(Folder(), "a local disk for stages that outlast a job", default=None)


KEYS = {item.name: item for item in fields(Settings)}
flags: dict[str, Any] = {}
"""What the command line has set, over all else."""


@frozen
class Assignment:
    key: str
    value: Any
    origin: str


def site_file() -> Path:
    return Path(os.environ.get("SIFMAN_SITE_CONFIG") or "/etc/sifman/config.toml")


def user_file() -> Path:
    return config_folder() / "config.toml"


def load_settings() -> Settings:
    return Settings(**{**{key: item.value for key, item in assignments().items()}, **flags})


def assignments() -> dict[str, Assignment]:
    """What is set anywhere, and where."""
    found: dict[str, Assignment] = {}
    for item in (*_from_file(site_file()), *_from_file(user_file()), *_from_variables()):
        weaker = found.get(item.key)
        if weaker and kind_of(item.key).adds_up:
            item = Assignment(item.key, weaker.value + item.value, f"{weaker.origin} + {item.origin}")
        found[item.key] = item
    return found


def kind_of(key: str, where: str = "") -> SettingKind:
    if key not in KEYS:
        raise SifmanError(where + _unknown(key))
    kind: SettingKind = KEYS[key].metadata["kind"]
    return kind


def parse_settings(text: str, file: Path) -> Iterator[Assignment]:
    for key, value in parse_toml(text, file).items():
        where = line_of(key, text, file)
        if key not in KEYS:  # one cluster has many versions of sifman, and a newer one may know it
            cause = f"settings have no sections, so [{excerpt(key)}] is ignored" if isinstance(value, dict) else None
            log.warn_once(where + (cause or f"{_unknown(key)}; the line is ignored"))
        elif checked := _assign(key, value, where, str(file), file.parent):
            yield checked


def line_of(key: str, text: str, file: Path) -> str:
    """The start of a message about a key in a TOML file."""
    spelled = re.search(rf"""(?m)^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text)
    return f"{file}, line {text.count(chr(10), 0, spelled.start()) + 1}: " if spelled else f"{file}: "


def parse_toml(text: str, file: Path) -> Mapping[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        lines = text.rstrip("\n").split("\n")
        number = min(int(found[1]), len(lines)) if found else len(lines)
        raise SifmanError(
            f"{file}, line {number}: {excerpt(cause)}: {excerpt(lines[number - 1].strip(), 60)}",
            'write key = "text" or key = ["one", "two"], with straight quotes',
        ) from error


def _unknown(key: str) -> str:
    match = nearest(key.lower().replace("-", "_"), KEYS, 1, cutoff=0)[0]
    return f"there is no setting '{excerpt(key)}'; the nearest is '{match}'"


def _from_file(file: Path) -> Iterator[Assignment]:
    if os.path.isfile(file):
        yield from parse_settings(read_text(file), file)
    elif file == site_file() and os.environ.get("SIFMAN_SITE_CONFIG") and not os.path.exists(file):
        raise SifmanError(f"SIFMAN_SITE_CONFIG names {file}, which does not exist")


def _from_variables() -> Iterator[Assignment]:
    for key in KEYS:
        variable = f"SIFMAN_{key.upper()}"
        text = os.environ.get(variable)
        if text and (item := _assign(key, kind_of(key).from_text(text), f"{variable}: ", variable, None)):
            yield item


def _assign(key: str, value: object, where: str, origin: str, base: Path | None) -> Assignment | None:
    kind = kind_of(key, where)
    try:
        checked = kind.check(value, base)
    except ValueError as error:
        raise SifmanError(f"{where}'{key}' {error}") from error
    return None if checked is None else Assignment(key, checked, origin)
