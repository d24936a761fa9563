"""Reading conda's environment.yml."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.log import warn_once
from sifman.base.text import excerpt, nearest
from sifman.base.yaml_text import load_yaml
from sifman.launch.envfile import require_variable_name

_KEYS = ("name", "channels", "dependencies", "variables", "prefix")
_KEYS_OF_OTHER_TOOLS = ("platforms", "category", "channel_priority", "channel-priority", "pip-repositories")
_NULLS = ("null", "Null", "NULL", "~")
_SELECTORS = {"sel(linux)": True, "sel(unix)": True, "sel(osx)": False, "sel(win)": False}
"""Whether the package after each of micromamba's selectors is wanted in an image."""
_DEFAULTS = ("defaults", "pkgs/main", "pkgs/r", "pkgs/free")
"""The names of Anaconda's own channel and of its parts."""
_SUBDIR_AT_END = re.compile(r"(?<=[^/])/(noarch|linux-(64|aarch64|ppc64le))/?$")
_PIP_EXTRAS = re.compile(r"\[[\w ,.-]*\]")


@dataclass(frozen=True)
class CondaEnvironment:
    """What an environment.yml asks for."""

    name: str | None
    channels: Sequence[str]
    specs: Sequence[str]
    """The conda packages, each with any limit on its version."""
    pip: Sequence[str]
    """The lines of the `pip:` section."""
    variables: Mapping[str, str]

    def channels_with(self, mirror: str | None, environ: Mapping[str, str]) -> list[str]:
        """Return the file's channels and those that its packages name, with a mirror in the place of conda-forge."""
        listed = [_SUBDIR_AT_END.sub("", name) for name in self.channels if name != "nodefaults"]
        of_specs = list(filter(None, map(_channel_of, self.specs)))
        channels = [name for name in listed if name not in _DEFAULTS] or ["conda-forge"]
        channels += [name for name in of_specs if name not in _DEFAULTS]
        if any(name in _DEFAULTS for name in (*listed, *of_specs)):
            warn_once("conda-forge stands in for 'defaults', which has licence terms; to use it, write its address")
            if not any(re.search(r"(^|/)conda-forge/?$", name) for name in channels):
                channels.append("conda-forge")  # it goes last, because a lock file knows each channel by its position
        return [
            mirror if mirror and name == "conda-forge" else expand_variables(name, environ)
            for name in dict.fromkeys(channels)
        ]

    def specs_with(self, mirror: str | None, environ: Mapping[str, str]) -> list[str]:
        """Return the specs for the solver, in a form that finds their packages in the channels of `channels_with`."""
        replaced_channels = (*_DEFAULTS, "conda-forge") if mirror else _DEFAULTS
        specs = []
        for written in self.specs:
            spec = written.rpartition("::")[2] if _channel_of(written) in replaced_channels else written
            if extras := _PIP_EXTRAS.search(spec):
                warn_once(
                    f"conda packages have no extras, so {excerpt(extras[0])} after {conda_name(spec)} adds nothing"
                )
            specs.append(expand_variables(_PIP_EXTRAS.sub("", spec), environ).removesuffix("="))
        return specs


def _channel_of(spec: str) -> str:
    """Return the channel in a spec such as conda-forge::numpy or numpy[channel=conda-forge], or else ""."""
    in_brackets = re.search(r"""\[.*\bchannel\s*=\s*["']?([^]"',\s]+)""", spec)
    return _SUBDIR_AT_END.sub("", in_brackets[1] if in_brackets else spec.rpartition("::")[0])


def parse_environment(text: str, file: Path) -> CondaEnvironment:
    """Return the environment that an environment.yml describes, or raise an error that names the file's fault."""
    fields = _top_level_fields(text, file)
    specs, pip_lines = _dependencies(fields.get("dependencies"), file)
    variables = fields.get("variables") or {}
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise invalid_recipe(f"{file}: 'variables' should hold lines of NAME: VALUE")
    for variable in variables:
        require_variable_name(variable, f"{file}: ")
    name = fields.get("name")
    return CondaEnvironment(
        name=name if isinstance(name, str) else None,
        channels=_list_of_texts(fields.get("channels"), "channels", file),
        specs=[*specs, "pip"] if pip_lines else specs,
        pip=pip_lines,
        variables=variables,
    )


def _top_level_fields(text: str, file: Path) -> dict[str, Any]:
    """Return the fields that have a value. An unknown key is an error only where it may be a misspelt dependencies."""
    fields = load_yaml(text, file)
    if not isinstance(fields, dict):
        raise invalid_recipe(f"{file} is not a conda environment: it has no 'dependencies:'")
    fields = {str(key).lower(): value for key, value in fields.items() if value not in _NULLS}
    for key in fields:
        if key not in (*_KEYS, *_KEYS_OF_OTHER_TOOLS):
            suggestion = nearest(key, _KEYS, 1, cutoff=0)[0]
            if "dependencies" not in fields:
                raise invalid_recipe(f"{file} has no key '{excerpt(key)}'; the nearest is '{suggestion}'")
            warn_once(f"{file}: left out the unknown key '{excerpt(key)}'; the nearest is '{suggestion}'")
    return fields


def _dependencies(entries: Any, file: Path) -> tuple[list[str], list[str]]:
    """Return the conda packages and the lines for pip, which stand in one list."""
    specs, pip_lines = [], []
    for entry in entries if isinstance(entries, list) else _list_of_texts(entries, "dependencies", file):
        if not isinstance(entry, dict):
            specs += _list_of_texts([entry], "dependencies", file)
            continue
        for key, value in entry.items():
            if key.lower() == "pip":
                pip_lines += _list_of_texts(None if value in _NULLS else value, "pip", file)
            elif key not in _SELECTORS:
                raise invalid_recipe(
                    f"{file}: '{excerpt(key)}:' is not a package, the pip: section or a selector like sel(linux):"
                )
            elif not isinstance(value, str):
                raise invalid_recipe(f"{file}: '{key}:' should have one package after it")
            elif _SELECTORS[key]:
                specs += _list_of_texts([value], key, file)
    if not specs and not pip_lines:
        raise invalid_recipe(f"{file} lists no dependencies")
    return specs, pip_lines


def _list_of_texts(value: Any, key: str, file: Path) -> list[str]:
    entries = value or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise invalid_recipe(f"{file}: '{key}' should be a list, with '- ' before each item")
    return [entry.strip() for entry in entries if entry.strip()]


def invalid_recipe(message: str) -> SifmanError:
    """Return the error for a file of conda packages that is malformed."""
    return SifmanError(message, code="invalid-recipe")


def conda_name(spec: str) -> str:
    """Return the name of the package that a spec such as conda-forge::numpy>=2 asks for."""
    return re.split(r"[\s=<>!~\[]", spec.strip().rpartition("::")[2])[0].lower()
