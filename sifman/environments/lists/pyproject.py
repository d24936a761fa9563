"""A pyproject.toml, with the tables and the lock file that uv adds to the standard."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from dataclasses import replace
from glob import escape, glob
from pathlib import Path
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import warn_once
from sifman.base.text import excerpt, format_list
from sifman.environments.addresses import in_subdirectory
from sifman.environments.dependencies import Declaration, Dependency, absolute_path
from sifman.environments.files import ProjectFiles, toml_document, toml_tables
from sifman.environments.lists.requirements_txt import means_the_same_package

FILE_NAME = "pyproject.toml"


def read(file: Path, spec: EnvironmentSpec, files: ProjectFiles) -> Declaration:
    """Return the project's dependencies with those of the chosen extras and groups, and the project itself."""
    return _Pyproject(file, spec, files).declaration()


def add(text: str, requirement: str, file: Path) -> str:
    """Return the text with a requirement among its dependencies. A path is written as one of uv's sources."""
    tables = _tables_in(text, file)
    if not lists_its_dependencies(tables):
        raise SifmanError(
            f"{file} does not list its dependencies under [project], so sifman cannot add one",
            "write the package where the project lists the others; the next run picks it up",
            code="unsupported-recipe",
        )
    document = toml_document(text, file)
    dependency = Dependency.parse(requirement, Path.cwd(), "")
    entry = requirement.strip()
    if dependency.path:
        name = dependency.name or _name_at(dependency.path)
        entry = replace(dependency, name=name, path=None).line()
        source = tomlkit.inline_table()
        source["path"] = os.path.relpath(dependency.path, file.parent)
        if dependency.is_folder:
            source["editable"] = True
        table = document
        for key in ("tool", "uv", "sources"):
            table = table.setdefault(key, tomlkit.table(is_super_table=key != "sources"))
        table[name] = source
    elif not dependency.name:
        raise _needs_name(requirement)

    entries = document["project"].setdefault("dependencies", tomlkit.array())
    if positions := _positions_of(entry, entries):
        entries[positions[0]] = entry
    else:
        entries.append(entry)
    return tomlkit.dumps(document)


def remove(text: str, name: str, file: Path) -> str:
    """Return the text without a package among its dependencies, and without that package's source."""
    _tables_in(text, file)
    document = toml_document(text, file)
    entries = document.get("project", {}).get("dependencies", [])
    positions = _positions_of(name, entries)
    for position in reversed(positions):
        del entries[position]
    sources = document.get("tool", {}).get("uv", {}).get("sources", {})
    other_lists = [document.get("project", {}).get("optional-dependencies", {}), document.get("dependency-groups", {})]
    is_still_used = any(_positions_of(name, entries) for table in other_lists for entries in table.values())
    if positions and not is_still_used:
        for key in [key for key in sources if canonicalize_name(key) == canonicalize_name(name)]:
            del sources[key]
    return tomlkit.dumps(document) if positions else text


def lists_its_dependencies(tables: JsonObject) -> bool:
    """Return whether the file itself lists the project's dependencies, so that no build is needed to learn them."""
    return "project" in tables.fields and not {"dependencies", "optional-dependencies"} & set(
        tables.child("project").texts("dynamic")
    )


def _tables_in(text: str, file: Path) -> JsonObject:
    tables = toml_tables(text, file)
    for key in (*tables.fields, *tables.child("project").fields):
        if key != key.lower():
            warn_once(f"{file}: ignored '{excerpt(key)}', because the keys of a pyproject.toml are in lower case")
    tables.child("project").texts("dependencies")
    tables.child("tool").child("uv").child("sources")
    return tables


def _positions_of(requirement: str, entries: MutableSequence[object]) -> list[int]:
    return [
        position
        for position, entry in enumerate(entries)
        if isinstance(entry, str) and means_the_same_package(entry, requirement)
    ]


def _name_at(path: Path) -> str:
    """Return the name of the package in a folder or a wheel."""
    if path.suffix == ".whl":
        return canonicalize_name(path.name.partition("-")[0])
    name = _name_in(path, ProjectFiles())
    if not name:
        raise _needs_name(str(path))
    return name


def _name_in(folder: Path, files: ProjectFiles) -> str:
    return canonicalize_name(files.tables(folder / FILE_NAME).child("project").get("name", str, ""))


def _needs_name(place: str) -> SifmanError:
    return SifmanError(
        "a pyproject.toml lists each package by its name, and this one's name is not known",
        f"sifman add 'NAME @ {excerpt(place)}'",
        code="invalid-requirement",
    )


class _Pyproject:
    """Reads one pyproject.toml for one environment."""

    def __init__(self, file: Path, spec: EnvironmentSpec, files: ProjectFiles) -> None:
        self._file = file
        self._folder = file.parent
        self._spec = spec
        self._files = files
        self._tables = _tables_in(files.read(file), file)
        self._project = self._tables.child("project")
        self._uv = self._tables.child("tool").child("uv")
        self._name = canonicalize_name(self._project.get("name", str, ""))
        self._chosen: set[tuple[str, str]] = set()
        """The extras and groups that have been read, each after the word "extra" or "group"."""

    def declaration(self) -> Declaration:
        itself = Dependency(name=self._name, path=self._folder)
        if lists_its_dependencies(self._tables):
            dependencies = [*self._parsed(self._project.texts("dependencies")), *self._of_extras(self._spec.extras)]
            project = itself if self._is_package() else None
        elif self._is_package():  # only a build can tell what it needs
            dependencies, project = [replace(itself, extras=sorted(self._spec.extras))], None
        else:
            dependencies, project = [], None
        dependencies += self._of_groups(self._spec.groups)
        return Declaration(
            dependencies=[*dependencies, *(source for it in dependencies for source in self._sources_of(it))],
            constraints=list(self._parsed(self._uv.texts("constraint-dependencies"))),
            overrides=list(self._parsed(self._uv.texts("override-dependencies"))),
            project=project,
            uv_pins=list(self._uv_pins()),
            uv_options=self._uv.fields,
            requires_python=self._project.get("requires-python", str, ""),
        )

    def _is_package(self) -> bool:
        """Return whether the project is to be installed. One that only lists dependencies is not."""
        has_package = "build-system" in self._tables.fields or "scripts" in self._project.fields
        return self._uv.get("package", bool, has_package or bool(self._files.read_if_there(self._folder / "setup.py")))

    def _parsed(self, texts: Sequence[str]) -> Iterator[Dependency]:
        """Yield the dependencies in a list. One on the project itself stands for the extras that it names."""
        for text in texts:
            dependency = Dependency.parse(text, self._folder, f"{self._file}: ")
            if self._name and dependency.name == self._name and lists_its_dependencies(self._tables):
                yield from (_only_if(inner, dependency.marker) for inner in self._of_extras(dependency.extras))
            else:
                yield dependency

    def _of_extras(self, names: Sequence[str]) -> Iterator[Dependency]:
        table = self._project.child("optional-dependencies")
        for key in self._unread("extra", names, table):
            yield from self._parsed(table.texts(key))

    def _of_groups(self, names: Sequence[str]) -> Iterator[Dependency]:
        table = self._tables.child("dependency-groups")
        for key in self._unread("group", names, table):
            for entry in table.get(key, list):
                if isinstance(entry, str):
                    yield from self._parsed([entry])
                else:
                    yield from self._of_groups([JsonObject(entry, table.label).get("include-group", str)])

    def _unread(self, kind: str, names: Sequence[str], table: JsonObject) -> Iterator[str]:
        """Yield the table's key for each of these extras or groups, unless it has been read before."""
        keys: dict[str, str] = {canonicalize_name(key): key for key in table.fields}
        for name in map(canonicalize_name, names):
            if name not in keys:
                raise SifmanError(
                    f"{self._file} has no {kind} '{excerpt(name)}'; it has {format_list(list(keys)) or 'none'}",
                    code="invalid-project",
                )
            if (kind, name) not in self._chosen:
                self._chosen.add((kind, name))
                yield keys[name]

    def _sources_of(self, dependency: Dependency) -> Iterator[Dependency]:
        """Yield the dependency once more for each place that [tool.uv.sources] gives it."""
        table = self._uv.child("sources")
        for key, value in table.fields.items():
            if canonicalize_name(key) != dependency.name:
                continue
            for source in table.children(key) if isinstance(value, list) else [table.child(key)]:
                conditions = [(kind, source.get(kind, str, "")) for kind in ("extra", "group")]
                if all((kind, canonicalize_name(name)) in self._chosen for kind, name in conditions if name):
                    located = self._located(dependency, source).checked(f"{self._file}: ")
                    marker = source.get("marker", str, "")
                    Dependency.parse(f"{key} ; {marker}" if marker else key, self._folder, f"{self._file}: ")
                    yield _only_if(located, marker)

    def _located(self, dependency: Dependency, source: JsonObject) -> Dependency:
        subdirectory = source.get("subdirectory", str, "")
        if index := source.get("index", str, ""):
            return replace(dependency, index=index)
        if path := source.get("path", str, ""):
            return replace(dependency, path=absolute_path(path, self._folder))
        if repository := source.get("git", str, ""):
            revision = source.get("rev", str, "") or source.get("tag", str, "") or source.get("branch", str, "")
            address = "git+" + repository.removeprefix("git+") + (f"@{revision}" if revision else "")
            return replace(dependency, url=in_subdirectory(address, subdirectory))
        if source.get("workspace", bool, False):
            return replace(dependency, path=self._workspace_member(dependency.name))
        return replace(dependency, url=in_subdirectory(source.get("url", str), subdirectory))

    def _workspace_member(self, name: str) -> Path:
        for pattern in self._uv.child("workspace").texts("members"):
            for folder in sorted(glob(os.path.join(escape(str(self._folder)), pattern))):
                if _name_in(Path(folder), self._files) == name:
                    return Path(os.path.normpath(folder))
        raise SifmanError(f"{self._file}: no member of its workspace is called {name}", code="invalid-project")

    def _uv_pins(self) -> Iterator[Dependency]:
        """Yield the packages of uv.lock that come from an index or from git, each with its version or its commit."""
        file = self._folder / "uv.lock"
        for package in self._files.tables(file).children("package"):
            source, markers = package.child("source"), package.texts("resolution-markers")
            condition = " ; " + " or ".join(f"({marker})" for marker in markers) if markers else ""
            if "registry" in source.fields:
                pin = f"=={package.get('version', str)}"
            elif repository := source.get("git", str, ""):
                pin = f" @ git+{repository.partition('#')[0].partition('?')[0]}@{repository.rpartition('#')[2]}"
            else:
                continue
            yield Dependency.parse(package.get("name", str) + pin + condition, self._folder, f"{file}: ")


def _only_if(dependency: Dependency, marker: str) -> Dependency:
    markers = [text for text in (dependency.marker, marker) if text]
    return replace(dependency, marker=" and ".join(f"({text})" for text in markers) if marker else dependency.marker)


def build_settings(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return a pyproject.toml's tables without the lists of dependencies, which a build of the project does not use."""
    kept = {key: value for key, value in tables.items() if key != "dependency-groups"}
    for table, keys in {"project": ("dependencies", "optional-dependencies"), "tool": ("uv",)}.items():
        inner = kept.get(table)
        kept[table] = {key: value for key, value in inner.items() if key not in keys} if isinstance(inner, dict) else {}
    return kept
