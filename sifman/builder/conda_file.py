"""Reading conda's environment.yml."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt, nearest
from sifman.launch.envfile import require_variable_name

_KEYS = ("name", "channels", "dependencies", "variables", "prefix")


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

    def channels_with(self, mirror: str | None) -> list[str]:
        """Return the file's channels and those that its packages name, with a mirror in the place of conda-forge."""
        if "defaults" in self.channels:
            logger.warning("left out the channel 'defaults', which has licence terms; to use it, write its address")
        channels = [name for name in self.channels if name not in ("defaults", "nodefaults")] or ["conda-forge"]
        channels += [spec.partition("::")[0] for spec in self.specs if "::" in spec]
        return [mirror if mirror and name == "conda-forge" else name for name in dict.fromkeys(channels)]

    def specs_with(self, mirror: str | None) -> list[str]:
        """Return the specs in a form that finds conda-forge's packages in a mirror too."""
        return [spec.removeprefix("conda-forge::") if mirror else spec for spec in self.specs]


def parse_environment(text: str, file: Path) -> CondaEnvironment:
    """Return the environment that an environment.yml describes, or raise an error that names the file's fault."""
    fields = _top_level_fields(text, file)
    specs, pip_lines = _dependencies(fields.get("dependencies"), file)
    variables = fields.get("variables") or {}
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise _invalid(f"{file}: 'variables' should hold lines of NAME: VALUE")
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
    try:
        # Every value stays text: a version 3.10 must not become 3.1.
        fields = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{file}, line {mark.line + 1}" if mark else file
        problem = getattr(error, "problem", None) or "it is malformed"
        raise _invalid(f"{location}: this is not YAML: {problem}") from error
    if not isinstance(fields, dict):
        raise _invalid(f"{file} is not a conda environment: it has no 'dependencies:'")
    fields = {str(key).lower(): value for key, value in fields.items()}
    for key in fields:
        if key not in _KEYS:
            suggestion = nearest(key, _KEYS, 1, cutoff=0)[0]
            raise _invalid(f"{file} has no key '{excerpt(key)}'; the nearest is '{suggestion}'")
    return fields


def _dependencies(entries: Any, file: Path) -> tuple[list[str], list[str]]:
    """Return the conda packages and the lines for pip, which stand in one list."""
    sections = []
    if isinstance(entries, list):
        sections = [entry for entry in entries if isinstance(entry, dict)]
        entries = [entry for entry in entries if not isinstance(entry, dict)]
    if other_keys := [key for section in sections for key in section if key.lower() != "pip"]:
        raise _invalid(f"{file}: '{excerpt(other_keys[0])}:' is not a package or the pip: section")

    specs = _list_of_texts(entries, "dependencies", file)
    pip_lines = []
    for section in sections:
        for lines in section.values():
            pip_lines += _list_of_texts(lines, "pip", file)
    if not specs and not pip_lines:
        raise _invalid(f"{file} lists no dependencies")
    return specs, pip_lines


def _list_of_texts(value: Any, key: str, file: Path) -> list[str]:
    entries = value or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise _invalid(f"{file}: '{key}' should be a list, with '- ' before each item")
    return [entry.strip() for entry in entries if entry.strip()]


def _invalid(message: str) -> SifmanError:
    return SifmanError(message, code="invalid-recipe")


def conda_name(spec: str) -> str:
    """Return the name of the package that a spec such as conda-forge::numpy>=2 asks for."""
    return re.split(r"[\s=<>!~\[]", spec.strip().rpartition("::")[2])[0].lower()
