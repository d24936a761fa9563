"""A requirements file, as pip defines it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.builder.pip_requirements import require_few_includes
from sifman.environments.addresses import without_secrets
from sifman.environments.dependencies import Declaration, Dependency, absolute_path
from sifman.environments.files import ProjectFiles

_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)", re.DOTALL)
_LONG_NAMES = {"-r": "requirement", "-c": "constraint", "-e": "editable", "-i": "index-url", "-f": "find-links"}
_SOURCE_OPTIONS = ("index-url", "extra-index-url", "find-links", "no-index", "trusted-host")
_BUILD_OPTIONS = ("pre", "no-binary", "only-binary", "prefer-binary")
_OPTIONS_THAT_ALWAYS_HOLD = ("require-hashes",)
_COMMENT = re.compile(r"(^|\s)#.*")
_LOGICAL_LINE = re.compile(r"(?:[^\n]*\\\n)*[^\n]*\n?")
_NAME = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*($|[\[<>=!~;@#\\(])")
_HASH = re.compile(r"\s--hash[\s=]+(\S+)")


def read(file: Path, spec: EnvironmentSpec, files: ProjectFiles) -> Declaration:
    """Return what a requirements file says, together with the files that it includes."""
    return read_lines(_numbered_lines(files.read(file), file), file.parent, files)


def read_lines(lines: Iterable[tuple[str, str]], folder: Path, files: ProjectFiles) -> Declaration:
    """Return what the lines of a requirements file in `folder` say. Each comes after the start of its errors."""
    reader = _Reader(folder, files)
    reader.read(lines, folder, into=reader.dependencies)
    return Declaration(dependencies=reader.dependencies, constraints=reader.constraints, pip_options=reader.options)


def add(text: str, requirement: str, file: Path) -> str:
    """Return the text with a requirement: in the place of the package's line, if it has one, or else at the end."""
    line = line_for(requirement, file)
    lines = _LOGICAL_LINE.findall(text)
    for position, old_line in enumerate(lines):
        if means_the_same_package(old_line, line):
            comment = re.search(r"\s+#.*", old_line)
            lines[position] = f"{line}{comment[0] if comment else ''}\n"
            return "".join(lines)
    return f"{text}{line}\n" if text.endswith("\n") or not text else f"{text}\n{line}"


def remove(text: str, name: str, file: Path) -> str:
    """Return the text without the lines of a package, which is given by its name or its path."""
    kept = "".join(line for line in _LOGICAL_LINE.findall(text) if not means_the_same_package(line, name))
    return kept if text.endswith("\n") else kept.removesuffix("\n")


def line_for(requirement: str, file: Path) -> str:
    """Return the line for a requirement that the user has typed. A path in it starts at the working directory."""
    dependency = Dependency.parse(requirement, Path.cwd(), "")
    if not dependency.path:
        return requirement.strip()
    path = os.path.relpath(dependency.path, file.parent)
    extras = f"[{','.join(dependency.extras)}]" if dependency.extras else ""
    return f"{'-e ' if dependency.is_folder else ''}{path if path.startswith('.') else f'./{path}'}{extras}"


def means_the_same_package(line: str, other: str) -> bool:
    """Return whether two lines name the same package, or the same path."""
    return _subject_of(line) == _subject_of(other) != ""


def _subject_of(line: str) -> str:
    if name := _NAME.match(line):
        return canonicalize_name(name[1])
    place = re.sub(r"^(-e|--editable)[\s=]*|\[.*\]$", "", _COMMENT.sub("", line).strip())
    return os.path.normpath(place) if place else ""


def _numbered_lines(text: str, file: Path) -> Iterator[tuple[str, str]]:
    number = 1
    for line in _LOGICAL_LINE.findall(text):
        yield f"{file}, line {number}: ", line
        number += line.count("\n")


@dataclass
class _Reader:
    """Gathers the lines of one requirements file and of those that it includes."""

    folder: Path
    """Where the paths of packages start. pip takes them from its working directory, also in an included file."""
    files: ProjectFiles
    dependencies: list[Dependency] = field(default_factory=list)
    constraints: list[Dependency] = field(default_factory=list)
    options: list[tuple[str, str]] = field(default_factory=list)
    included: set[tuple[Path, bool]] = field(default_factory=set)

    def read(self, lines: Iterable[tuple[str, str]], own_folder: Path, *, into: list[Dependency]) -> None:
        for location, raw_line in lines:
            line = _COMMENT.sub("", raw_line).replace("\\\n", " ").strip()
            if line.startswith("-"):
                self._read_option(line, own_folder, location, into)
            elif line:
                dependency = Dependency.parse(_HASH.sub("", line), self.folder, location)
                into.append(replace(dependency, hashes=_HASH.findall(line)))

    def _read_option(self, line: str, own_folder: Path, location: str, into: list[Dependency]) -> None:
        option = _OPTION.fullmatch(line)
        name = _LONG_NAMES.get(option[1], option[1].lstrip("-")) if option else ""
        value = option[2].strip("\"'") if option else ""
        if name == "editable":
            is_bare_folder = not re.search(r"[:@/]", value)
            into.append(Dependency.parse(f"./{value}" if is_bare_folder else value, self.folder, location))
        elif name in ("requirement", "constraint"):
            file = absolute_path(value.removeprefix("file:"), own_folder)
            self._include(file, self.constraints if name == "constraint" else into)
        elif name == "find-links" and ":" not in value and not value.startswith("$"):
            self.options.append((name, str(absolute_path(value, own_folder))))
        elif name in (*_SOURCE_OPTIONS, *_BUILD_OPTIONS):
            self.options.append((name, value or "true"))
        elif name not in _OPTIONS_THAT_ALWAYS_HOLD:
            raise SifmanError(
                f"{location}'{excerpt(without_secrets(line))}' is no option of a requirements file",
                code="invalid-requirement",
            )

    def _include(self, file: Path, into: list[Dependency]) -> None:
        inclusion = (file.resolve(), into is self.constraints)
        if inclusion not in self.included:
            self.included.add(inclusion)
            require_few_includes(len(self.included), file)
            self.read(_numbered_lines(self.files.read(file), file), file.parent, into=into)
