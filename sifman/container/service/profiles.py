"""Profiles: what a service runs and how to tell that it is ready, from flags or from a TOML file."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.folders import RECIPES
from sifman.base.limits import COMMAND_BYTES
from sifman.base.text import excerpt, format_list, format_size
from sifman.base.toml_table import TomlTable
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


_INVALID = "invalid-profile"
_LARGEST_NUMBER = 65535
_KEYS = ("image", "command", "env", "binds", "presets", "gpu", "activate", "port", "host", "ready", "timeout")
_SYNONYMS = {"mounts": "binds", "gpus": "gpu", "with": "presets"}


def read_profile(name: str, environ: Mapping[str, str]) -> Profile:
    """Return the profile in a file, or one that ships with sifman. `environ` has the variables that binds may use."""
    file = _file_of(name)
    table = TomlTable.read(file, _INVALID, synonyms=_SYNONYMS)
    table.refuse_unknown_keys(_KEYS)
    table.warn_of_repeated_keys()
    env = table.variables("env")
    for variable in env:
        require_variable_name(variable, table.location("env"))
    binds = [os.path.expanduser(expand_variables(bind, environ)) for bind in table.words("binds")]
    timeout = table.number("timeout", least=0, most=_LARGEST_NUMBER)
    return Profile(
        image=_anchored(table.exact_text("image"), file.parent),
        command=_command(table),
        env=env,
        binds=[os.path.join(file.parent, bind) for bind in binds],
        presets=table.words("presets"),
        gpu=None if table.raw("gpu") is None else table.flag("gpu"),
        activate=_anchored(table.exact_text("activate"), file.parent),
        port=table.number("port", least=0, most=_LARGEST_NUMBER),
        host=table.exact_text("host", Profile.host),
        ready=table.exact_text("ready"),
        timeout=Profile.timeout if timeout is None else timeout,
    )


def _file_of(name: str) -> Path:
    if os.path.isfile(name):
        return Path(os.path.abspath(name))
    shipped = {path.name: path for path in RECIPES.glob("*.toml")}
    if file := shipped.get(name.lower()) or shipped.get(f"{name.lower()}.toml"):
        return file
    raise NotFoundError(
        f"{excerpt(name)} is no file, nor one of sifman's profiles: {format_list(sorted(shipped))}",
        code="no-such-profile",
    )


def _command(table: TomlTable) -> list[str]:
    """Return the words of the command, which is a list, or one text that is split as a shell would."""
    if not isinstance(table.raw("command"), str):
        return table.words("command")
    line = table.exact_text("command")
    if len(line) > COMMAND_BYTES:
        raise SifmanError(
            f"{table.location('command')}the command is over the limit of {format_size(COMMAND_BYTES)} for one text",
            'a list such as ["python", "serve.py"]',
            code="over-limit",
        )
    try:
        return shlex.split(line)
    except ValueError as error:
        raise table.invalid(
            "'command' has a quote that is not closed, or ends in a backslash", key="command"
        ) from error


def _anchored(text: str, folder: Path) -> str:
    """Return an absolute path for a text that starts with ./ or ../, and any other text as it is."""
    return os.path.normpath(folder / text) if re.match(r"\.\.?/", text) else text
