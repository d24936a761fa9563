"""Resolving and installing with pip: the base's own if it is new enough, and else the one beside sifman."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile, takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name, canonicalize_version

from sifman.base.errors import SifmanError, UnsolvableError
from sifman.base.json_object import JsonObject
from sifman.builder.executor import StepError
from sifman.builder.pip import PIP_ENV
from sifman.environments.addresses import in_subdirectory
from sifman.environments.indexes import IndexSettings, pip_variable
from sifman.environments.installers.protocol import Candidate, Installation, Problem, repository_address, write_lines
from sifman.environments.interpreter import InstalledPackage, Python
from sifman.environments.steps import Steps

OLDEST_VERSION = (23, 0)
"""From this version on, pip's report of what it would install has a stable form."""

_NO_SOLUTION_STATUS = 1
_SETTINGS = {**PIP_ENV, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INPUT": "1", "PIP_USE_PEP517": "1"}
_SETTINGS |= {"PIP_ROOT_USER_ACTION": "ignore", "PIP_PROGRESS_BAR": "off"}


@dataclass(frozen=True)
class Pip:
    """pip, for one Python in one base."""

    steps: Steps
    python: Python
    folder: str
    """Where pip's own package lies in the container."""
    resolves_for_other_platforms: bool = False

    def resolve(self, problem: Problem) -> list[Candidate]:
        """Return the packages that pip would install. It leaves out those of the base that will do."""
        if problem.overrides:
            raise SifmanError(
                "the project has override-dependencies, which only uv can honour",
                "pip install uv, beside sifman",
                code="missing-package",
            )
        folder = self.steps.new_folder("resolve")
        arguments = ["install", "--dry-run", "--report", self.steps.inside(folder / "report.json")]
        lines = {"requirement": [it.line() for it in problem.dependencies], "constraint": problem.constraints}
        for option, file_lines in lines.items():
            arguments += [f"--{option}", self.steps.inside(write_lines(folder / f"{option}s.txt", file_lines))]
        env = _variables(self.steps.indexes, explicit={dependency.index for dependency in problem.dependencies})
        env["PYTHONPATH"] = self.steps.inside(self._corrected_metadata)
        try:
            self._dry_run(arguments, env)
        except UnsolvableError:
            indexes = self.steps.indexes
            if not any(indexes.builds_without_isolation(dependency.name) for dependency in problem.dependencies):
                raise
            self._dry_run([*arguments, "--no-build-isolation"], env)  # pip cannot be told so for one package
        report = JsonObject.parse((folder / "report.json").read_bytes(), "pip's report")
        return [_candidate(entry) for entry in report.children("install")]

    def is_offered(self, package: InstalledPackage) -> bool:
        """Return whether an index lists this version of the package."""
        arguments = ["index", "versions", "--pre", package.name]
        try:
            lines = self._run("asking the index", arguments, _variables(self.steps.indexes), shows_output=False)
        except StepError:  # it has no version at all
            return False
        listed = (word for line in lines if line.startswith("Available") for word in re.split(r"[,\s]+", line))
        return canonicalize_version(package.version) in map(canonicalize_version, listed)

    def install(self, installation: Installation) -> None:
        """Install packages with their bytecode."""
        file = write_lines(self.steps.new_folder("install") / "requirements.txt", installation.lines)
        arguments = ["install", "--quiet", "--no-deps", "--compile", "--requirement", self.steps.inside(file)]
        if installation.into:
            arguments += ["--ignore-installed", "--prefix", self.steps.inside(installation.into)]
        if not installation.is_isolated:
            arguments.append("--no-build-isolation")
        self._run("installing with pip", arguments, _variables(installation.indexes), shows_output=True)

    @cached_property
    def _corrected_metadata(self) -> Path:
        """A folder that shows pip the base's packages without the requirements that the base does not meet."""
        folder = self.steps.new_folder("base")
        for package in self.python.packages.values():
            as_built = self.python.as_built(package)
            if len(as_built.requires) < len(package.requires):
                (folder / f"{package.stem}.dist-info").mkdir()
                (folder / f"{package.stem}.dist-info/METADATA").write_text(as_built.metadata(), "utf-8")
        return folder

    def _dry_run(self, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        try:
            self._run("resolving with pip", arguments, env, shows_output=False)
        except StepError as error:
            if error.status != _NO_SOLUTION_STATUS:
                raise
            explanation = _explanation(error.output)
            raise UnsolvableError(explanation, explanation=explanation) from error

    def _run(self, step: str, arguments: Sequence[str], env: Mapping[str, str], *, shows_output: bool) -> list[str]:
        command = [self.steps.python, f"{self.folder}/__pip-runner__.py", *arguments]
        variables = {**_SETTINGS, "PIP_CACHE_DIR": self.steps.cache_inside("pip"), **env}
        return self.steps.run(step, command, variables, shows_output=shows_output)


def _variables(indexes: IndexSettings, explicit: Collection[str] = ()) -> dict[str, str]:
    """Return the settings as pip's variables. pip cannot tie an index to a package, so `explicit` ones serve all."""
    extra = [index.url for index in indexes.extra if not index.is_explicit or index.name in explicit]
    options = {
        **indexes.pip,
        "index-url": indexes.default.url if indexes.default else "",
        "extra-index-url": " ".join(extra),
        "find-links": " ".join(
            Path(place).as_uri() if place.startswith("/") else place for place in indexes.find_links
        ),
        "no-index": str(int(indexes.no_index)),
        "trusted-host": " ".join(indexes.trusted_hosts),
    }
    return {pip_variable(name): value for name, value in options.items() if value}


def _explanation(output: Sequence[str]) -> str:
    """Return pip's account of a failure, without its progress before and its general advice after."""
    from_first_error = dropwhile(lambda line: not line.lower().startswith("error"), output)
    lines = list(takewhile(lambda line: not line.startswith("To fix this"), from_first_error)) or output[-1:]
    retries = [line for line in output if "Retrying" in line][-1:]
    return " ".join(re.sub(r"^(ERROR|WARNING): ", "", line) for line in (*lines, *retries))


def _candidate(entry: JsonObject) -> Candidate:
    """Return the package that an entry of pip's report describes."""
    metadata, download = entry.child("metadata"), entry.child("download_info")
    name, version = canonicalize_name(metadata.get("name", str)), metadata.get("version", str)
    url, subdirectory = download.get("url", str), download.get("subdirectory", str, "")
    if "vcs_info" in download.fields:
        repository = download.child("vcs_info")
        address = repository_address(repository.get("vcs", str), url, repository.get("commit_id", str), subdirectory)
        return Candidate(name, version, url=address, compiles=True)

    archive = download.child("archive_info")
    sha256 = archive.child("hashes").get("sha256", str, "") or archive.get("hash", str, "").partition("sha256=")[2]
    candidate = Candidate(
        name, version, [f"sha256:{sha256}"] if sha256 else [], compiles=not urlsplit(url).path.endswith(".whl")
    )
    if not entry.get("is_direct", bool, False):
        return candidate
    if url.startswith("file:"):
        return replace(candidate, path=Path(unquote(urlsplit(url).path)))
    return replace(candidate, url=in_subdirectory(url, subdirectory))
