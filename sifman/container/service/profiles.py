"""Profiles: what a service runs and how to tell that it is ready, from flags or from a TOML file."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.folders import RECIPES
from sifman.base.text import excerpt, format_list, nearest
from sifman.base.textfile import read_text
from sifman.base.toml import location_of, parse_toml
from sifman.launch.envfile import require_variable_name


@dataclass(frozen=True)
class Profile:
    """All that describes a service before it starts. The fields are the keys of a profile's file."""

    image: str = ""
    command: Sequence[str] = ()
    """{host} and {port} are filled in here, in the values of `env` and in `ready`."""
    env: Mapping[str, str] = field(default_factory=dict)
    binds: Sequence[str] = ()
    presets: Sequence[str] = ()
    gpu: bool | None = None
    activate: str = ""
    """A script that the command and `exec` source first."""
    port: int | None = None
    """0 stands for any free port."""
    host: str = "127.0.0.1"
    ready: str = ""
    """A path or an address that must answer over HTTP, or else a line of shell that must succeed."""
    timeout: int = 60
    """How many seconds the service may take to become ready."""


class _ExpectedValue(NamedTuple):
    toml_type: type
    description: str


_LARGEST_NUMBER = 65535
_TEXT = _ExpectedValue(str, "text in quotes")
_KEYS = {
    "image": _TEXT,
    "command": _ExpectedValue(list, 'a list such as ["python", "serve.py"]'),
    "env": _ExpectedValue(dict, "a table of NAME = VALUE"),
    "binds": _ExpectedValue(list, 'a list such as ["/data:/data:ro"]'),
    "presets": _ExpectedValue(list, 'a list such as ["mpi"]'),
    "gpu": _ExpectedValue(bool, "true or false"),
    "activate": _TEXT,
    "port": _ExpectedValue(int, f"a number up to {_LARGEST_NUMBER}"),
    "host": _TEXT,
    "ready": _TEXT,
    "timeout": _ExpectedValue(int, f"a number of seconds up to {_LARGEST_NUMBER}"),
}
_SYNONYMS = {"mounts": "binds", "gpus": "gpu", "with": "presets"}


def read_profile(name: str, environ: Mapping[str, str]) -> Profile:
    """Return the profile in a file, or one that ships with sifman. `environ` has the variables that binds may use."""
    file = _file_of(name)
    text = read_text(file).replace("\N{NO-BREAK SPACE}", " ")
    fields = {}
    for written_key, toml_value in parse_toml(text, file).items():
        key = _SYNONYMS.get(written_key.lower(), written_key.lower())
        location = location_of(written_key, text, file)
        if key not in _KEYS:
            suggestion = nearest(key, _KEYS, 1, cutoff=0)[0]
            raise SifmanError(
                f"{location}a profile has no '{excerpt(written_key)}'; the nearest is '{suggestion}'",
                code="invalid-profile",
            )
        try:
            fields[key] = _field_value(key, _checked(key, toml_value), file.parent, environ)
        except ValueError as error:
            message = f"{location}'{written_key}' should be {_KEYS[key].description}"
            raise SifmanError(message, code="invalid-profile") from error
        if key == "env":
            for variable in fields[key]:
                require_variable_name(variable, location)
    return Profile(**fields)


def _file_of(name: str) -> Path:
    if os.path.isfile(name):
        return Path(os.path.abspath(name))
    shipped = {path.name: path for path in RECIPES.glob("*.toml")}
    if file := shipped.get(name) or shipped.get(f"{name}.toml"):
        return file
    raise NotFoundError(
        f"{excerpt(name)} is no file, nor one of sifman's profiles: {format_list(sorted(shipped))}",
        code="no-such-profile",
    )


def _checked(key: str, value: Any) -> Any:
    """Return a value if it suits its key, or raise ValueError. A command or a list of one may be a text."""
    if key == "command" and isinstance(value, str):
        value = shlex.split(value)
    elif key in ("binds", "presets") and isinstance(value, str):
        value = [value]
    if type(value) is not _KEYS[key].toml_type:
        raise ValueError(key)
    if type(value) is int and not 0 <= value <= _LARGEST_NUMBER:
        raise ValueError(key)

    if isinstance(value, dict):
        members = list(value.values())
    elif isinstance(value, list):
        members = value
    else:
        members = [value]
    if any(isinstance(member, (list, dict)) or "\0" in str(member) for member in members):
        raise ValueError(key)
    return value


def _field_value(key: str, value: Any, folder: Path, environ: Mapping[str, str]) -> Any:
    """Return a checked value as `Profile` holds it. Relative paths start at the profile's folder."""
    if key == "env":
        return {name: str(text).lower() if isinstance(text, bool) else str(text) for name, text in value.items()}
    if key == "binds":
        return [os.path.join(folder, os.path.expanduser(expand_variables(str(bind), environ))) for bind in value]
    if key in ("command", "presets"):
        return [str(word) for word in value]
    if key in ("image", "activate") and re.match(r"\.\.?/", value):
        return os.path.normpath(folder / value)
    return value
