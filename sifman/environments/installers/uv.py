"""Resolving and installing with the host's uv, which runs inside the base.

uv's resolver does not look at what is installed. So each of the base's packages is offered to it as an empty wheel,
with the package's real metadata, and as the version to prefer.
"""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.specifiers import SpecifierSet

from sifman.base.errors import UnsolvableError
from sifman.base.json_object import JsonObject
from sifman.base.toml import parse_toml
from sifman.builder.executor import StepError
from sifman.environments.addresses import in_subdirectory
from sifman.environments.dependencies import Dependency
from sifman.environments.indexes import Index, IndexSettings
from sifman.environments.installers.protocol import Candidate, Installation, Problem, repository_address, write_lines
from sifman.environments.interpreter import InstalledPackage, Python
from sifman.environments.steps import UV, Steps

OLDEST_VERSION = (0, 9)

_NO_SOLUTION_STATUS = 1
_KNOWN_GLIBCS = (17, 28, *range(31, 40))
"""The minor versions that uv can resolve for when it is told the platform."""
_DECORATION = re.compile(r"^[^\w`(]+|^(error|cause|hint):\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Uv:
    """uv, for one Python in one base."""

    steps: Steps
    python: Python
    resolves_for_other_platforms: bool = True

    def resolve(self, problem: Problem) -> list[Candidate]:
        """Return all the packages that are needed, those of the base among them."""
        # uv would take a base package's metadata for that of a folder or an address with the same name, and an index
        # of its own would hide its empty wheel. So uv is not told of those that go. Some show only afterwards.
        installed = self.python.packages
        leaving = {
            it.name for it in problem.dependencies if it.name in installed and _rules_out(it, installed[it.name])
        }
        candidates = self._resolve(problem, leaving)
        tied = {dependency.name for dependency in problem.dependencies if dependency.index}
        replacing = (it for it in candidates if it.name in installed and not it.is_the_same_as(installed[it.name]))
        also_leaving = {it.name for it in replacing if it.name in tied or not it.is_from_index} - leaving
        return self._resolve(problem, leaving | also_leaving) if also_leaving else candidates

    def is_offered(self, package: InstalledPackage) -> bool:
        """Return whether an index has this version of the package. Nothing of it is downloaded."""
        file = write_lines(self.steps.new_folder("ask") / "requirements.in", [f"{package.name}=={package.version}"])
        try:
            self._compile([self.steps.inside(file), "--no-deps"], [self.python.as_built(package)])
        except UnsolvableError:
            return False
        return True

    def install(self, installation: Installation) -> None:
        """Install packages with their bytecode."""
        file = write_lines(self.steps.new_folder("install") / "requirements.txt", installation.lines)
        arguments = ["install", "--no-deps", "--compile-bytecode", "--requirements", self.steps.inside(file)]
        arguments += [f"--reinstall-package={name}" for name in installation.rebuilt]
        if installation.into:
            arguments += ["--prefix", self.steps.inside(installation.into)]
        # A hard link cannot lead from one mount to another, and a user's symbolic links would lead into the cache.
        arguments += ["--link-mode", "hardlink" if installation.into and not installation.indexes.cache else "copy"]
        self._run("installing with uv", arguments, installation.indexes, [], shows_output=True)

    def _resolve(self, problem: Problem, leaving: Collection[str]) -> list[Candidate]:
        installed = {name: package for name, package in self.python.packages.items() if name not in leaving}
        folder = self.steps.new_folder("resolve")
        inside = self.steps.inside(folder)
        write_lines(folder / "requirements.in", [dependency.line() for dependency in problem.dependencies])
        preferred = {**problem.preferred, **{name: package.version for name, package in installed.items()}}
        pins = [{"name": name, "version": version} for name, version in preferred.items()]
        output = _write_toml(folder / "pylock.toml", {"lock-version": "1.0", "created-by": "sifman", "packages": pins})

        arguments = [f"{inside}/requirements.in", "--output-file", f"{inside}/pylock.toml", "--generate-hashes"]
        arguments += ["--find-links", self.steps.inside(self._empty_wheels), *self._platform_options(problem.python)]
        if from_named_index := [it for it in problem.dependencies if it.index and it.name not in installed]:
            project = _write_toml(folder / "pyproject.toml", self._project_with(from_named_index))
            arguments.append(self.steps.inside(project))
        for option, lines in {"constraints": problem.constraints, "overrides": problem.overrides}.items():
            if lines:
                arguments += [f"--{option}", self.steps.inside(write_lines(folder / f"{option}.txt", lines))]
        self._compile(arguments, [self.python.as_built(package) for package in installed.values()])
        packages = JsonObject(dict(parse_toml(output.read_text("utf-8"), output)), "uv's answer").children("packages")
        return [_candidate(package, inside) for package in packages]

    def _project_with(self, dependencies: Sequence[Dependency]) -> dict[str, object]:
        """Return the tables of a pyproject.toml, the only file in which a package can be tied to one index."""
        indexes = map(self.steps.indexes.named, sorted({dependency.index for dependency in dependencies}))
        sources = {dependency.name: {"index": dependency.index} for dependency in dependencies}
        return {
            "project": {"name": "sifman-environment", "version": "0", "dependencies": list(sources)},
            "tool": {"uv": {"sources": sources, "index": list(map(_index_table, indexes))}},
        }

    @cached_property
    def _empty_wheels(self) -> Path:
        folder = self.steps.new_folder("base")
        for package in self.python.packages.values():
            with zipfile.ZipFile(folder / f"{package.stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{package.stem}.dist-info/METADATA", self.python.as_built(package).metadata())
                wheel.writestr(f"{package.stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{package.stem}.dist-info/RECORD", "")
        return folder

    def _platform_options(self, target: Python) -> list[str]:
        machine = target.markers["platform_machine"]
        if machine == self.python.markers["platform_machine"]:
            return []
        minor = int(target.glibc.partition(".")[2] or 0)
        glibc = max((known for known in _KNOWN_GLIBCS if known <= minor), default=_KNOWN_GLIBCS[0])
        return ["--python-platform", f"{machine}-manylinux_2_{glibc}"]

    def _compile(self, arguments: Sequence[str], known: Sequence[InstalledPackage]) -> None:
        try:
            self._run("resolving with uv", ["compile", *arguments], self.steps.indexes, known, shows_output=False)
        except StepError as error:
            explanation = " ".join(_DECORATION.sub("", line) for line in error.output)
            if error.status == _NO_SOLUTION_STATUS:
                raise UnsolvableError(explanation, explanation=explanation) from error
            raise StepError("resolving with uv", error.status, [explanation]) from error

    def _run(
        self,
        step: str,
        arguments: Sequence[str],
        indexes: IndexSettings,
        known: Sequence[InstalledPackage],
        *,
        shows_output: bool,
    ) -> None:
        """Run `uv pip`. It takes the metadata of the `known` packages from here, and not from an index."""
        settings = _write_toml(self.steps.new_folder("settings") / "uv.toml", _settings(indexes, known))
        command = [UV, "--quiet", "--color", "never", "--no-python-downloads"]
        command += ["--config-file", self.steps.inside(settings), "--cache-dir", self.steps.cache_inside("uv")]
        command += ["pip", *arguments, "--python", self.steps.python]
        self.steps.run(step, command, {}, shows_output=shows_output)


def _rules_out(dependency: Dependency, installed: InstalledPackage) -> bool:
    """Return whether a dependency names a place of its own, and the base's package of that name will not do."""
    if dependency.index:
        return not SpecifierSet(dependency.versions).contains(installed.version, prereleases=True)
    return bool(dependency.url or dependency.path)


def _settings(indexes: IndexSettings, known: Sequence[InstalledPackage]) -> dict[str, object]:
    tables = [_index_table(index) for index in indexes.extra]
    if indexes.default:
        tables.append({**_index_table(indexes.default), "default": True})
    metadata = [
        {
            "name": it.name,
            "version": it.version,
            "requires-dist": list(map(str, it.requires)),
            "provides-extras": it.extras,
        }
        for it in known
    ]
    return {
        **indexes.uv,
        "index": [] if indexes.no_index else tables,
        "find-links": indexes.find_links,
        "no-index": indexes.no_index,
        "allow-insecure-host": indexes.trusted_hosts,
        "dependency-metadata": [*metadata, *indexes.uv.get("dependency-metadata", ())],
    }


def _write_toml(file: Path, fields: Mapping[str, object]) -> Path:
    file.write_text("".join(f"{key} = {_inline(value)}\n" for key, value in fields.items()), "utf-8")
    return file


def _inline(value: object) -> str:
    """Return a value in TOML's notation for one line. tomlkit would take a second for the packages of a large base."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inline(key)} = {_inline(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _index_table(index: Index) -> dict[str, Any]:
    return {"url": index.url, "explicit": index.is_explicit, **({"name": index.name} if index.name else {})}


def _candidate(package: JsonObject, folder: str) -> Candidate:
    """Return the package that a table of a pylock.toml in `folder` describes."""
    name, version = package.get("name", str), package.get("version", str, "")
    repository, archive, wheels = package.child("vcs"), package.child("archive"), package.children("wheels")
    if repository.fields:
        address = repository_address(
            *(repository.get(key, str, "") for key in ("type", "url", "commit-id", "subdirectory"))
        )
        return Candidate(name, version, url=address, compiles=True)
    if "directory" in package.fields:
        return Candidate(
            name, version, path=Path(os.path.normpath(Path(folder, package.child("directory").get("path", str))))
        )

    files = [archive] if archive.fields else wheels or [package.child("sdist")]
    hashes = sorted({f"sha256:{digest}" for file in files if (digest := file.child("hashes").get("sha256", str, ""))})
    if not archive.fields:
        return Candidate(name, version, hashes, compiles=not wheels)
    url, subdirectory = archive.get("url", str, ""), archive.get("subdirectory", str, "")
    path = archive.get("path", str, "") or (unquote(urlsplit(url).path) if url.startswith("file:") else "")
    compiles = not (path or urlsplit(url).path).endswith(".whl")
    if path:
        return Candidate(name, version, hashes, path=Path(os.path.normpath(Path(folder, path))), compiles=compiles)
    return Candidate(name, version, hashes, url=in_subdirectory(url, subdirectory), compiles=compiles)
