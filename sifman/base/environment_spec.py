"""One table under [environments] in a project file: a base image, and what the project adds to it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.log import warn_once
from sifman.base.text import excerpt, nearest

_TEXTS = ("base", "packages")
_LISTS = ("extras", "groups", "apt", "replace", "binds")
_KEYS = (*_TEXTS, *_LISTS, "env")
_APT_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]*(:[a-z0-9]+)?(=[A-Za-z0-9+.:~*-]+)?")


@dataclass(frozen=True)
class EnvironmentSpec:
    """An environment as its project file declares it."""

    project_file: Path
    name: str
    base: str
    packages: Path | None = None
    """The pyproject.toml, requirements.txt or environment.yml that lists its packages."""
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    apt: Sequence[str] = ()
    replace: Sequence[str] = ()
    """The base's packages that may be replaced although no index has their version."""
    env: Mapping[str, str] = field(default_factory=dict)
    binds: Sequence[str] = ()
    """As the file spells them, so with variables and relative paths."""

    @classmethod
    def read(cls, table: object, name: str, project_file: Path) -> EnvironmentSpec:
        """Return the environment that a table describes, or raise an error that names the key at fault."""
        place = f"{project_file}, [environments.{excerpt(name)}]"
        if not isinstance(table, dict):
            raise _invalid(f'{place} should be a table, with lines such as base = "python:3.12" under it')
        fields = {}
        for written_key, value in table.items():
            key = written_key.lower()
            if key in _KEYS:
                fields[key] = _checked(key, value, place)
            else:
                suggestion = nearest(key, _KEYS, 1, cutoff=0)[0]
                warn_once(f"{place}: ignored the unknown key '{excerpt(written_key)}'; the nearest is '{suggestion}'")
        if not fields.get("base"):
            raise _invalid(f"{place} has no base", 'a line such as base = "nvcr.io/nvidia/pytorch:24.10-py3"')
        for package in fields.get("apt", ()):
            if not _APT_PACKAGE.fullmatch(package):
                raise _invalid(f"{place}: '{excerpt(package)}' is not the name of an apt package")
        if packages := fields.pop("packages", ""):
            fields["packages"] = Path(os.path.normpath(project_file.parent / packages))
        return cls(project_file=project_file, name=name, **fields)

    @property
    def root(self) -> Path:
        """The folder that holds the project file, at which the table's relative paths start."""
        return self.project_file.parent

    @property
    def qualified_name(self) -> str:
        """The IMAGE that means this environment in any working directory."""
        return f"{self.project_file}:{self.name}"


def _checked(key: str, value: object, place: str) -> Any:
    """Return a key's value as `EnvironmentSpec` holds it. One text may stand for a list of one."""
    if key in _TEXTS:
        if not _is_text(value):
            raise _invalid(f"{place}: '{key}' should be text in quotes")
        return str(value).strip()
    if key in _LISTS:
        entries = value if isinstance(value, list) else [value]
        if not all(map(_is_text, entries)):
            raise _invalid(f'{place}: \'{key}\' should be a list such as ["one", "two"]')
        return tuple(str(entry).strip() for entry in entries)
    if not isinstance(value, dict) or not all(_is_text(it) or isinstance(it, (int, float)) for it in value.values()):
        raise _invalid(f"{place}: 'env' should be a table such as {{ SEED = \"1\" }}")
    return {name: str(text).lower() if isinstance(text, bool) else str(text) for name, text in value.items()}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _invalid(message: str, hint: str | None = None) -> SifmanError:
    return SifmanError(message, hint, code="invalid-project")
