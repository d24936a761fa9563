"""One table under [environments] in a project file: a base image, and what the project adds to it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.base.toml_table import TomlTable

_KEYS = ("base", "packages", "extras", "groups", "apt", "replace", "binds", "env")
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
        fields = TomlTable(table, place, "invalid-project")
        fields.warn_of_unknown_keys(_KEYS)
        fields.warn_of_repeated_keys()
        if not fields.text("base"):
            raise _invalid(f"{place} has no base", 'a line such as base = "nvcr.io/nvidia/pytorch:24.10-py3"')
        for package in fields.texts("apt"):
            if not _APT_PACKAGE.fullmatch(package):
                raise fields.invalid(f"'{excerpt(package)}' is not the name of an apt package")
        packages = fields.text("packages")
        return cls(
            project_file=project_file,
            name=name,
            base=fields.text("base"),
            packages=Path(os.path.normpath(project_file.parent / packages)) if packages else None,
            extras=fields.texts("extras"),
            groups=fields.texts("groups"),
            apt=fields.texts("apt"),
            replace=fields.texts("replace"),
            env=fields.variables("env"),
            binds=fields.texts("binds"),
        )

    @property
    def root(self) -> Path:
        """The folder that holds the project file, at which the table's relative paths start."""
        return self.project_file.parent

    @property
    def qualified_name(self) -> str:
        """The IMAGE that means this environment in any working directory."""
        return f"{self.project_file}:{self.name}"


def _invalid(message: str, hint: str | None = None) -> SifmanError:
    return SifmanError(message, hint, code="invalid-project")
