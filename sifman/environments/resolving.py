"""From what a project asks for to exact Python packages, with as much as possible left to the base."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError, UnsolvableError
from sifman.base.expansion import expand_variables
from sifman.base.log import logger
from sifman.base.text import format_list
from sifman.environments import notes
from sifman.environments.addresses import at_commit, is_same_place, without_secrets
from sifman.environments.dependencies import Declaration, Dependency
from sifman.environments.installers.protocol import Candidate, Installer, Problem
from sifman.environments.interpreter import Python
from sifman.environments.lock import LockedPackage

T = TypeVar("T")

_EXPLANATION_END = 600
"""How many characters an error shows of the start, and of the end, of a solver's long explanation."""


def keeping_pins(pins: Mapping[str, str], attempt: Callable[[Sequence[str]], T]) -> T:
    """Return the first solution that `attempt` finds with as many as possible of the pins, keyed by package.

    After a failure, the pins of the packages that the solver mentions are given up; if it mentions none, all are.
    """
    while True:
        try:
            return attempt(list(pins.values()))
        except UnsolvableError as error:
            if not pins:
                raise
            mentioned = {canonicalize_name(word) for word in re.findall(r"[\w.-]*\w", error.explanation)}
            rest = {name: pin for name, pin in pins.items() if canonicalize_name(name) not in mentioned}
            logger.debug("no solution with %d pins: %s", len(pins), error.explanation)
            pins = rest if len(rest) < len(pins) else {}


@dataclass(frozen=True)
class Resolution:
    """The answer for one platform."""

    packages: Sequence[LockedPackage]
    kept: Mapping[str, str]
    """The version of each package that is needed and that the base supplies."""
    folders: Mapping[str, Path]
    """The packages on disk, keyed by name."""
    notes: Sequence[str]
    """What the user should be told."""


@dataclass
class Resolver:
    """Resolves one declaration for one Python."""

    installer: Installer
    python: Python
    declaration: Declaration
    root: Path
    environ: Mapping[str, str] = field(repr=False)
    replaceable: Collection[str]
    """The base's packages that may be replaced, whatever the indexes have."""
    earlier: Sequence[LockedPackage] = ()
    """What was locked before. These versions stay wherever they still can."""
    updated: Collection[str] = ()
    """The packages that are to move to their newest versions."""
    _protected: dict[str, str] = field(default_factory=dict)
    """The base's packages that must stay, because no index has their versions."""

    def resolve(self) -> Resolution:
        """Return the packages to add. An error says who wants what."""
        if not self._applicable(self.declaration.dependencies):
            return Resolution(packages=(), kept={}, folders={}, notes=())
        try:
            unprotected = chosen = self._choose()
            while irreplaceable := [name for name in self._replaced(chosen) if not self._may_replace(name)]:
                self._protected |= {name: self.python.packages[name].version for name in irreplaceable}
                chosen = self._choose()
        except UnsolvableError as error:
            raise self._failure(error) from error

        own_name = self.declaration.project.name if self.declaration.project else ""
        others = (chosen[name] for name in sorted(chosen) if name != own_name)
        packages = [self._locked(it) for it in others if not it.is_folder and not self._is_kept(it)]
        asked = {dependency.name for dependency in self.declaration.dependencies}
        return Resolution(
            packages=tuple(packages),
            kept=self._kept(chosen),
            folders={name: it.path for name, it in chosen.items() if it.path and it.is_folder},
            notes=[
                *notes.on_replaced(packages, self.earlier, self.python),
                *notes.on_held_back(asked, unprotected, chosen, self._protected),
                *notes.on_uv_lock(packages, self._uv_versions(), self.updated),
            ],
        )

    # Asking the installer.

    def _choose(self) -> dict[str, Candidate]:
        """Return a solution that keeps the base's packages first, and the earlier versions second."""
        pins, installed = self._pins(), self.python.packages
        updated = set(self.updated) - set(self._uv_versions())
        fixed = self._newest_of(updated, pins) if updated else []

        def solve(names: Collection[str]) -> dict[str, Candidate]:
            lines = {name: f"{name}=={pins[name]}" for name in names}
            return keeping_pins(lines, lambda kept_pins: self._ask([*fixed, *kept_pins], preferred=pins))

        names = [name for name in pins if name not in installed and name not in updated]
        chosen = solve(names)
        # A pin on one of the base's packages would replace it even when there is no need any more.
        pinned_replacements = [name for name in self._replaced(chosen) if name in pins and name not in updated]
        if any(chosen[name].version != pins[name] for name in pinned_replacements):
            return solve([*names, *pinned_replacements])
        return chosen

    def _newest_of(self, names: Collection[str], pins: Mapping[str, str]) -> list[str]:
        """Return constraints for the versions that these packages would get if all others could move for them."""
        chosen = self._ask([], preferred={name: pin for name, pin in pins.items() if name not in names})
        return [f"{it.name}=={it.version}" for it in chosen.values() if it.name in names and it.is_from_index]

    def _ask(self, constraints: Sequence[str], *, preferred: Mapping[str, str]) -> dict[str, Candidate]:
        declaration = self.declaration
        problem = Problem(
            python=self.python,
            dependencies=list(map(self._at_locked_commit, self._applicable(declaration.dependencies))),
            constraints=[
                *(dependency.line() for dependency in self._applicable(declaration.constraints)),
                *(f"{name}=={version}" for name, version in self._protected.items()),
                *constraints,
            ],
            overrides=[dependency.line() for dependency in self._applicable(declaration.overrides)],
            preferred=preferred,
        )
        return {candidate.name: candidate for candidate in self.installer.resolve(problem)}

    def _pins(self) -> dict[str, str]:
        """Return the versions to stay with. uv.lock outranks the earlier lock, since the user moves it on purpose."""
        pins = {package.name: package.version for package in self.earlier if not (package.url or package.path)}
        return pins | self._uv_versions()

    def _uv_versions(self) -> dict[str, str]:
        uv_pins = self._applicable(self.declaration.uv_pins)
        return {pin.name: pin.versions.removeprefix("==") for pin in uv_pins if pin.versions}

    def _applicable(self, dependencies: Sequence[Dependency]) -> list[Dependency]:
        return [
            replace(dependency, url=expand_variables(dependency.url, self.environ))
            for dependency in dependencies
            if dependency.applies_to(self.python.markers)
        ]

    def _at_locked_commit(self, dependency: Dependency) -> Dependency:
        """Return a dependency on a repository with the commit that uv.lock or the earlier lock has for it."""
        commits = [pin.url for pin in self._applicable(self.declaration.uv_pins) if pin.name == dependency.name]
        if dependency.name not in self.updated:
            commits += [it.url for it in self.earlier if it.asked == without_secrets(dependency.url)]
        for address in filter(None, commits if dependency.url else ()):
            if commit := re.search(r"@([0-9a-f]{40})(#|$)", address):
                return replace(dependency, url=at_commit(dependency.url, commit[1]))
        return dependency

    def _failure(self, error: UnsolvableError) -> SifmanError:
        explanation = error.explanation
        if len(explanation) > 2 * _EXPLANATION_END:  # a failed build has its cause at the end
            explanation = f"{explanation[:_EXPLANATION_END]} ... {explanation[-_EXPLANATION_END:]}"
        if not self._protected:
            return UnsolvableError(f"the packages cannot be resolved: {explanation}", explanation=error.explanation)
        names = [name for name in self._protected if name in canonicalize_name(error.explanation)]
        names = names or list(self._protected)
        packages = format_list([f"{name} {self._protected[name]}" for name in names])
        return SifmanError(
            f"the base's {packages} must stay, because no index has that version: {explanation}",
            f"another version of the package that wants it; or replace = {json.dumps(names)} in sifman.toml",
            code="base-package-kept",
        )

    # Reading the answer.

    def _is_kept(self, candidate: Candidate) -> bool:
        return candidate.is_the_same_as(self.python.packages.get(candidate.name))

    def _replaced(self, chosen: Mapping[str, Candidate]) -> list[str]:
        """Return the base's packages that a solution replaces. A project on disk always may stand in for one."""
        in_base = (chosen[name] for name in sorted(chosen) if name in self.python.packages)
        return [candidate.name for candidate in in_base if not self._is_kept(candidate) and not candidate.is_folder]

    def _may_replace(self, name: str) -> bool:
        installed = self.python.packages[name]
        if name in self.replaceable:
            return True
        if name in self._protected:  # a resolver lets an address overrule a version
            explanation = f"the project asks for {name} by its address"
            raise UnsolvableError(explanation, explanation=explanation)
        was_offered = any(it.name == name and it.replaces == installed.version and not it.forced for it in self.earlier)
        return was_offered or self.installer.is_offered(installed)

    def _kept(self, chosen: Mapping[str, Candidate]) -> dict[str, str]:
        """Return the base's packages that the solution uses. pip names none, so those asked for are added."""
        asked = (dependency.name for dependency in self._applicable(self.declaration.dependencies))
        names = {name for name in asked if name not in chosen}
        names |= {name for name, candidate in chosen.items() if self._is_kept(candidate)}
        return {name: self.python.packages[name].version for name in sorted(names & set(self.python.packages))}

    def _locked(self, candidate: Candidate) -> LockedPackage:
        installed = self.python.packages.get(candidate.name)
        dependencies = self._applicable(self.declaration.dependencies)
        declared = [dependency for dependency in dependencies if dependency.name == candidate.name]
        package = LockedPackage(
            name=candidate.name,
            version=candidate.version or "0",
            hashes=tuple(self._allowed_hashes(candidate, declared)),
            url=without_secrets(candidate.url),
            path=os.path.relpath(candidate.path, self.root) if candidate.path else "",
            index=next((dependency.index for dependency in declared if dependency.index), ""),
            compiles=candidate.compiles,
            replaces=installed.version if installed else "",
            forced=installed is not None and candidate.name in self.replaceable,
        )
        if package.is_from_repository:
            addresses = (
                it.url
                for it in dependencies
                if it.url and (it.name == candidate.name or is_same_place(it.url, candidate.url))
            )
            return replace(package, asked=without_secrets(next(addresses, "")))
        if not package.hashes:
            raise SifmanError(
                f"no file of {package.name} {package.version} has a SHA-256 that the project allows",
                code="hash-mismatch",
            )
        return package

    def _allowed_hashes(self, candidate: Candidate, declared: Sequence[Dependency]) -> list[str]:
        listed = {digest for dependency in declared for digest in dependency.hashes}
        return [digest for digest in candidate.hashes if not listed or digest in listed]
