"""What a service is, from flags or from a TOML file."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.folders import RECIPES
from sifman.base.text import excerpt, format_list, nearest
from sifman.base.textfile import read_text
from sifman.base.toml import line_of, parse_toml
from sifman.launch.envfile import require_name


@dataclass(frozen=True)
class Profile:
    image: str = ""
    command: Sequence[str] = ()
    """{host} and {port} in it are filled in."""
    env: Mapping[str, str] = field(default_factory=dict)
    binds: Sequence[str] = ()
    gpu: bool | None = None
    activate: str = ""
    """A script that the command and `exec` source first."""
    port: int | None = None
    """0 for any free one."""
    host: str = "127.0.0.1"
    ready: str = ""
    """A path or an address that must answer over HTTP, or else a line of shell that must succeed."""
    timeout: int = 60


_KINDS: dict[str, tuple[type, str]] = {
    "image": (str, "text in quotes"),
    "command": (list, 'a list such as ["python", "serve.py"]'),
    "env": (dict, "a table of NAME = VALUE"),
    "binds": (list, 'a list such as ["/data:/data:ro"]'),
    "gpu": (bool, "true or false"),
    "activate": (str, "text in quotes"),
    "port": (int, "a number up to 65535"),
    "host": (str, "text in quotes"),
    "ready": (str, "text in quotes"),
    "timeout": (int, "a number of seconds up to 65535"),
}


def read_profile(name: str) -> Profile:
    """A file, or one that ships with sifman."""
    shipped = {path.name: path for path in RECIPES.glob("*.toml")}
    file = Path(os.path.abspath(name)) if os.path.isfile(name) else shipped.get(name) or shipped.get(f"{name}.toml")
    if not file:
        raise NotFoundError(
            f"{excerpt(name)} is no file, nor one of sifman's profiles: {format_list(sorted(shipped))}",
            code="no-such-profile",
        )
    text, values = read_text(file).replace("\N{NO-BREAK SPACE}", " "), {}
    for spelt, value in parse_toml(text, file).items():
        key, where = {"mounts": "binds", "gpus": "gpu"}.get(spelt.lower(), spelt.lower()), line_of(spelt, text, file)
        if key not in _KINDS:
            match = nearest(key, [item.name for item in fields(Profile)], 1, cutoff=0)[0]
            raise SifmanError(
                f"{where}a profile has no '{excerpt(spelt)}'; the nearest is '{match}'", code="invalid-profile"
            )
        try:
            values[key] = _checked(key, value, file.parent, where)
        except ValueError as error:
            raise SifmanError(f"{where}'{spelt}' should be {_KINDS[key][1]}", code="invalid-profile") from error
    return Profile(**values)


def _checked(key: str, value: Any, folder: Path, where: str) -> Any:
    if isinstance(value, str) and key in ("command", "binds"):
        value = shlex.split(value) if key == "command" else [value]
    items = value if isinstance(value, list) else list(value.values()) if isinstance(value, dict) else [value]
    if type(value).__name__ != _KINDS[key][0].__name__ or any(
        isinstance(item, (list, dict)) or "\0" in str(item) for item in items
    ):
        raise ValueError(key)
    if type(value) is int and not 0 <= value < 65536:
        raise ValueError(key)
    if key == "env":
        for name in value:
            require_name(name, where)
        return {name: str(item).lower() if isinstance(item, bool) else str(item) for name, item in value.items()}
    if key == "binds":
        return [os.path.join(folder, os.path.expanduser(os.path.expandvars(str(item)))) for item in value]
    if key in ("image", "activate") and re.match(r"\.\.?/", value):
        return os.path.normpath(folder / value)
    return list(map(str, value)) if isinstance(value, list) else value
