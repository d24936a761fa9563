"""The table of package lists. A new kind is a module with `read`, `add` and `remove`, and a row here."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError
from sifman.environments.dependencies import Declaration
from sifman.environments.files import ProjectFiles
from sifman.environments.lists import environment_yml, pyproject, requirements_txt


@dataclass(frozen=True)
class ListKind:
    """How one kind of package list is recognised, read and edited."""

    name_pattern: str
    """A regular expression. A file is of this kind if its name, in lower case, has a match."""
    read: Callable[[Path, EnvironmentSpec, ProjectFiles], Declaration]
    add: Callable[[str, str, Path], str]
    """Takes the file's text, a requirement and the file's path, and returns the text with that requirement."""
    remove: Callable[[str, str, Path], str]
    """The same for a package's name. The text comes back unchanged if the package is not in it."""
    add_for_pip: Callable[[str, str, Path], str] | None = None
    """Takes the place of `add` for a package from a Python index, in a list that also has other packages."""
    has_extras: bool = False


_KINDS = (
    ListKind(r"^pyproject\.toml$", pyproject.read, pyproject.add, pyproject.remove, has_extras=True),
    ListKind(r"\.(txt|in)$", requirements_txt.read, requirements_txt.add, requirements_txt.remove),
    ListKind(
        r"\.ya?ml$",
        environment_yml.read,
        environment_yml.add,
        environment_yml.remove,
        add_for_pip=environment_yml.add_for_pip,
    ),
)


def kind_of(file: Path) -> ListKind:
    """Return the kind of a package list, by the file's name."""
    for kind in _KINDS:
        if re.search(kind.name_pattern, file.name.lower()):
            return kind
    raise SifmanError(
        f"{file} is not a pyproject.toml, a requirements.txt or an environment.yml", code="invalid-project"
    )


def read_declaration(spec: EnvironmentSpec, files: ProjectFiles) -> Declaration:
    """Return what an environment's package list says. An environment without one adds no packages."""
    kind = kind_of(spec.packages) if spec.packages else None
    if (spec.extras or spec.groups) and not (kind and kind.has_extras):
        raise SifmanError(
            f'{spec.project_file}: the extras and groups of {spec.name} need packages = "pyproject.toml"',
            code="invalid-project",
        )
    return kind.read(spec.packages, spec, files) if kind and spec.packages else Declaration()
