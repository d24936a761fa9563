"""Where packages come from: the user's settings for pip and for uv, merged so that either tool obeys both.

From the weakest to the strongest, they are the image's PIP_ variables, pip's files, its variables, uv's files, the
project's settings for uv, uv's variables, and the options in a requirements file.
"""

from __future__ import annotations

import configparser
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.folders import config_folder, home_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import logger
from sifman.base.textfile import read_text
from sifman.environments.addresses import has_login
from sifman.environments.dependencies import Declaration, absolute_path
from sifman.environments.files import toml_tables

_PIP_SOURCES = ("index-url", "extra-index-url", "find-links", "no-index", "trusted-host", "cert", "cache-dir")
_PIP_OTHERS = "timeout retries proxy client-cert keyring-provider pre prefer-binary no-binary only-binary "
_PIP_OTHERS += "no-build-isolation"
_PIP_OF_IMAGE = ("index-url", "find-links", "no-index")
"""An image's extra indexes are left out: NGC's images name one that no longer answers."""
_UV_OTHERS = "keyring-provider native-tls system-certs index-strategy exclude-newer exclude-newer-package prerelease "
_UV_OTHERS += "resolution config-settings config-settings-package no-build-isolation no-build-isolation-package "
_UV_OTHERS += "extra-build-dependencies extra-build-variables offline concurrent-downloads concurrent-builds "
_UV_OTHERS += "dependency-metadata torch-backend http-proxy https-proxy no-proxy"
_UV_VARIABLES = {
    "UV_INDEX_URL": "index-url",
    "UV_DEFAULT_INDEX": "index-url",
    "UV_EXTRA_INDEX_URL": "extra-index-url",
    "UV_INDEX": "extra-index-url",
    "UV_FIND_LINKS": "find-links",
    "UV_NO_INDEX": "no-index",
    "UV_CACHE_DIR": "cache-dir",
}


def pip_variable(option: str) -> str:
    """Return the name of the variable that sets one of pip's options."""
    return f"PIP_{option.upper().replace('-', '_')}"


MERGED_VARIABLES = (*_UV_VARIABLES, *map(pip_variable, _PIP_SOURCES))
"""The variables whose values reach the tools through the merged settings, and so must not reach them directly."""


@dataclass(frozen=True)
class Index:
    """A package index. Its address may hold a login."""

    url: str = field(repr=False)
    name: str = ""
    is_explicit: bool = False
    """Whether only the packages that ask for it by name may come from it."""


@dataclass
class IndexSettings:
    """Where packages come from and how they are fetched, merged from the settings of pip, of uv and of the project."""

    default: Index | None = None
    """The index that takes the place of PyPI."""
    extra: list[Index] = field(default_factory=list)
    """The other indexes, the strongest first."""
    find_links: list[str] = field(default_factory=list, repr=False)
    no_index: bool = False
    trusted_hosts: list[str] = field(default_factory=list)
    certificate: str = ""
    cache: str = ""
    """The folder in which the user wants downloads to be kept."""
    pip: dict[str, str] = field(default_factory=dict, repr=False)
    """The further options that are passed on to pip, such as its timeout, keyed by their names."""
    uv: dict[str, Any] = field(default_factory=dict, repr=False)
    """The further options that are passed on to uv, such as its index strategy, keyed as in uv.toml."""

    @property
    def indexes(self) -> list[Index]:
        """All indexes, the default one last."""
        return [*self.extra, self.default] if self.default else list(self.extra)

    @property
    def needs_login(self) -> bool:
        """Whether the address of an index holds a login."""
        return any(map(has_login, (*(index.url for index in self.indexes), *self.find_links)))

    @property
    def local_paths(self) -> list[Path]:
        """The indexes and folders of wheels that are on this node's disk."""
        paths = map(_local_path, (*(index.url for index in self.indexes), *self.find_links))
        return [path for path in paths if path and os.path.exists(path)]

    def opening(self, names: Collection[str]) -> IndexSettings:
        """Return the settings in which these named indexes serve every package. Only locked hashes make that safe."""
        if not names:
            return self
        opened = [replace(self.named(name), name="", is_explicit=False) for name in sorted(names)]
        others = [index for index in self.extra if index.name not in names]
        return replace(self, extra=[*opened, *others], uv={**self.uv, "index-strategy": "unsafe-best-match"})

    def named(self, name: str) -> Index:
        """Return the index that a project's sources call so."""
        for index in self.indexes:
            if index.name == name:
                return index
        raise SifmanError(
            f"no index is called '{name}'", "a table [[tool.uv.index]] with that name", code="invalid-project"
        )

    def builds_without_isolation(self, package: str) -> bool:
        """Return whether the package's build may see the environment, as one that imports torch must."""
        return bool(self.uv.get("no-build-isolation")) or package in self.uv.get("no-build-isolation-package", ())


def read_index_settings(
    declaration: Declaration, folder: Path, environ: Mapping[str, str], image_env: Mapping[str, str]
) -> IndexSettings:
    """Return the settings for the package list in `folder`. `image_env` holds the base's variables."""
    settings = IndexSettings()
    pip_options = {**_pip_files(environ), **_pip_variables(environ)}
    of_image = {name: value for name, value in _pip_variables(image_env).items() if name in _PIP_OF_IMAGE}
    for name, value in of_image.items():
        if name not in pip_options:
            _apply_pip_option(settings, name, value, is_in_image=True)
    for name, value in pip_options.items():
        _apply_pip_option(settings, name, value)
    for options, origin in _uv_tables(declaration, folder, environ):
        _apply_uv_table(settings, options, origin)
    for variable, name in _UV_VARIABLES.items():
        if value := environ.get(variable, ""):
            _apply_source(settings, name, value.replace(",", " ") if name == "find-links" else value)
    for name, value in declaration.pip_options:
        _apply_pip_option(settings, name, expand_variables(value, environ))
    return settings


def _pip_files(environ: Mapping[str, str]) -> dict[str, str]:
    chosen = environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return {}
    files = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf")]
    if os.path.isfile(chosen):
        files.append(Path(chosen))
    else:
        files += [home_folder(environ) / ".pip/pip.conf", config_folder(environ).parent / "pip/pip.conf"]
    parser = configparser.RawConfigParser()
    for file in filter(os.path.isfile, files):
        try:
            parser.read_string(read_text(file), str(file))
        except configparser.Error as error:  # its message would quote a line, which may hold a password
            raise SifmanError(f"{file} is not a valid settings file for pip", code="invalid-setting") from error
    sections = (section for section in ("global", "install") if parser.has_section(section))
    return {key.replace("_", "-").lstrip("-"): value for section in sections for key, value in parser.items(section)}


def _pip_variables(environ: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in environ if name.startswith("PIP_") and environ[name])
    return {name.removeprefix("PIP_").lower().replace("_", "-"): environ[name] for name in names}


def _apply_pip_option(settings: IndexSettings, name: str, value: str, *, is_in_image: bool = False) -> None:
    if name in _PIP_SOURCES:
        _apply_source(settings, name, value, is_in_image=is_in_image)
    elif name in _PIP_OTHERS.split():
        settings.pip[name] = value
    if name == "extra-index-url":  # pip takes the best version from any index, and uv would stop at the first
        settings.uv.setdefault("index-strategy", "unsafe-best-match")
    elif name == "pre" and _is_true(value):
        settings.uv["prerelease"] = "allow"
    elif name in ("no-binary", "only-binary"):
        settings.uv.setdefault("pip", {})[name] = value.split(",")


def _apply_source(settings: IndexSettings, name: str, value: str, *, is_in_image: bool = False) -> None:
    """Apply one of the options that both tools have. pip passes over a folder that is missing, and so does this."""
    words = [value] if os.path.exists(value) else value.split()
    places = [word for word in words if is_in_image or _is_reachable(word)]
    if name == "index-url":
        settings.default = _index_in(value)
    elif name == "extra-index-url":
        settings.extra[:0] = map(_index_in, places)
    elif name == "find-links":
        settings.find_links += [place if ":" in place else str(absolute_path(place, Path.cwd())) for place in places]
    elif name == "no-index":
        settings.no_index = _is_true(value)
    elif name == "trusted-host":
        settings.trusted_hosts += words
    elif name == "cert":
        settings.certificate = os.path.expanduser(value)
    elif name == "cache-dir":
        settings.cache = str(absolute_path(value, Path.cwd()))


def _uv_tables(declaration: Declaration, folder: Path, environ: Mapping[str, str]) -> Iterator[tuple[JsonObject, Path]]:
    """Yield each table of uv's settings, the weakest first, with the folder at which its paths start."""
    if _is_true(environ.get("UV_NO_CONFIG", "")):
        files = []
    elif chosen := environ.get("UV_CONFIG_FILE"):
        files = [Path(chosen).absolute()]
    else:
        files = [Path("/etc/uv/uv.toml"), config_folder(environ).parent / "uv/uv.toml", folder / "uv.toml"]
    for file in filter(os.path.isfile, files):
        yield toml_tables(read_text(file), file), file.parent
    yield JsonObject(dict(declaration.uv_options), f"[tool.uv] in {folder}"), folder


def _apply_uv_table(settings: IndexSettings, table: JsonObject, folder: Path) -> None:
    def located(place: str) -> str:
        return _address_of(place, folder)

    for options in (table, table.child("pip")):
        if url := options.get("index-url", str, ""):
            settings.default = Index(located(url))
        extra = []
        for entry in options.children("index"):
            index = Index(
                located(entry.get("url", str)), entry.get("name", str, ""), entry.get("explicit", bool, False)
            )
            if entry.get("format", str, "") == "flat" and not index.is_explicit:
                settings.find_links.append(index.url)
            elif entry.get("default", bool, False):
                settings.default = index
            else:
                extra.append(index)
        settings.extra[:0] = [*extra, *(Index(located(url)) for url in options.texts("extra-index-url"))]
        settings.find_links += map(located, options.texts("find-links"))
        settings.no_index = options.get("no-index", bool, settings.no_index)
        settings.trusted_hosts += options.texts("allow-insecure-host")
        settings.uv |= {name: value for name, value in options.fields.items() if name in _UV_OTHERS.split()}
    if cache := table.get("cache-dir", str, ""):
        settings.cache = str(absolute_path(cache, folder))


def _index_in(text: str) -> Index:
    """Return the index that an address or a path stands for. uv's variables may give it a name, as NAME=ADDRESS."""
    named = re.fullmatch(r"([\w.-]+)=(.*)", text)
    name, place = named.groups() if named else ("", text)
    return Index(_address_of(place, Path.cwd()), name)


def _address_of(place: str, folder: Path) -> str:
    """Return an address as it is, and a path that starts at `folder` as a file: address."""
    return place if ":" in place else absolute_path(place, folder).as_uri()


def _local_path(place: str) -> Path | None:
    if place.startswith("file:"):
        return Path(unquote(urlsplit(place).path))
    return None if ":" in place else absolute_path(place, Path.cwd())


def _is_reachable(place: str) -> bool:
    path = _local_path(place)
    if path and not os.path.exists(path):
        logger.debug("left out %s, which the settings name and this node does not have", path)
        return False
    return True


def _is_true(value: str) -> bool:
    return value.strip().lower() in ("1", "true", "yes", "on")
