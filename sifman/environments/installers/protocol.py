"""What the rest of the package needs from pip or uv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from packaging.utils import canonicalize_version

from sifman.environments.addresses import in_subdirectory
from sifman.environments.dependencies import Dependency
from sifman.environments.indexes import IndexSettings
from sifman.environments.interpreter import InstalledPackage, Python


@dataclass(frozen=True)
class Problem:
    """One question to a resolver. All the dependencies in it apply to its Python."""

    python: Python
    """The Python to resolve for. Its packages are to be kept wherever they will do."""
    dependencies: Sequence[Dependency]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    preferred: Mapping[str, str] = field(default_factory=dict)
    """Versions to try first, for a resolver that can be told."""


@dataclass(frozen=True)
class Candidate:
    """A package that a resolver has chosen."""

    name: str
    version: str = ""
    """It may be unknown for a folder or a repository."""
    hashes: Sequence[str] = ()
    url: str = ""
    """Its address, if it does not come from an index. That of a repository ends in a commit."""
    path: Path | None = None
    compiles: bool = False

    @property
    def is_from_index(self) -> bool:
        """Whether it was found by its name."""
        return not (self.url or self.path)

    @property
    def is_folder(self) -> bool:
        """Whether it is a project on disk."""
        return self.path is not None and self.path.is_dir()

    def is_the_same_as(self, installed: InstalledPackage | None) -> bool:
        """Return whether it stands for a package that is installed already."""
        if not installed or not self.is_from_index:
            return False
        return canonicalize_version(self.version) == canonicalize_version(installed.version)


@dataclass(frozen=True)
class Installation:
    """One call of an installer. It installs exactly these lines, and none of their dependencies."""

    lines: Sequence[str] = field(repr=False)
    indexes: IndexSettings
    into: Path | None
    """The scratch folder that gets the files. None changes the mounted environment, and replaces what is there."""
    is_isolated: bool = True
    """Whether packages are built with only the tools that they ask for."""
    rebuilt: Sequence[str] = ()
    """The packages that must be built anew, although the tool may think that its cache has them."""


class Installer(Protocol):
    """A tool that resolves and installs Python packages inside a base."""

    @property
    def resolves_for_other_platforms(self) -> bool:
        """Whether a problem's Python may be for another processor than this node's."""

    def resolve(self, problem: Problem) -> list[Candidate]:
        """Return all the packages that are needed. Those that the Python has already may be among them.

        It raises UnsolvableError if there is no solution.
        """

    def is_offered(self, package: InstalledPackage) -> bool:
        """Return whether an index has this version of the package."""

    def install(self, installation: Installation) -> None:
        """Install packages with their bytecode, checking each against the hashes on its line."""


def repository_address(system: str, url: str, commit: str, subdirectory: str) -> str:
    """Return the address that pins a package in a repository, as both tools take it."""
    return in_subdirectory(f"{system}+{url.replace(' ', '%20')}@{commit}", subdirectory)


def write_lines(file: Path, lines: Sequence[str]) -> Path:
    """Write a requirements file, and return its path."""
    file.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return file
