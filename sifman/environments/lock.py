"""An environment's entry in the lock file. docs/formats.md describes it.

The field names are the keys on disk. No field holds a login, or the address of an index or a channel.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sifman.base.json_object import JsonObject
from sifman.base.platform import Platform
from sifman.base.project import LockEntry, Project
from sifman.base.rattler import PinnedPackage
from sifman.base.reference import DIGEST

_SECTION = "environments"
_WORD = re.compile(r"\w[\w.!+-]*", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_URL = re.compile(r"([a-z][a-z0-9+]*://\S+)?")
_CONDA_FILE = re.compile(r"[\w-]+/\w[\w.!+-]*", re.ASCII)


@dataclass(frozen=True)
class LockedPackage:
    """A Python package that the environment adds to its base."""

    name: str
    version: str
    hashes: Sequence[str] = ()
    """The SHA-256 of each file that may be installed. A package from git has a commit in its address instead."""
    url: str = ""
    """Where it comes from, if the project itself names an address."""
    asked: str = ""
    """For a repository: the address as the project has it. The commit in `url` stays until that changes."""
    path: str = ""
    """Its file, relative to the project, if the project names one."""
    index: str = ""
    """The project's name for the index that it must come from."""
    compiles: bool = False
    """Whether it has no wheel, and so is built inside the base."""
    replaces: str = ""
    """The base's version of it, if the base has one that would not do."""
    forced: bool = False
    """Whether it may replace that version only because the project's `replace` says so."""

    @classmethod
    def read(cls, entry: JsonObject) -> LockedPackage:
        """Return the package that an object in a lock file describes."""
        package = cls(
            name=_matching(entry, "name", _WORD),
            version=_matching(entry, "version", _WORD),
            hashes=entry.texts("hashes"),
            url=_matching(entry, "url", _URL),
            asked=entry.get("asked", str, ""),
            path=entry.get("path", str, ""),
            index=entry.get("index", str, ""),
            compiles=entry.get("compiles", bool, False),
            replaces=entry.get("replaces", str, ""),
            forced=entry.get("forced", bool, False),
        )
        if not all(map(DIGEST.fullmatch, package.hashes)) or not (package.hashes or package.is_from_repository):
            raise entry.invalid("hashes", "a list of SHA-256 digests")
        return package

    @property
    def is_from_repository(self) -> bool:
        """Whether it comes from git, or from another version control system."""
        return "+" in self.url.partition(":")[0]


@dataclass(frozen=True)
class LockedFolder:
    """A package on disk that is installed as editable, and whose dependencies only its own files tell."""

    name: str
    path: str
    """Relative to the project."""
    metadata: str = ""
    """A hash of the files that list its dependencies."""

    @classmethod
    def read(cls, entry: JsonObject) -> LockedFolder:
        """Return the folder that an object in a lock file describes."""
        return cls(name=entry.get("name", str), path=entry.get("path", str), metadata=entry.get("metadata", str))


@dataclass(frozen=True)
class PlatformLock:
    """Exactly what an environment has on one platform."""

    inputs: str
    """A hash of what was asked for. The lock is out of date when the project gives another."""
    python: str = ""
    """The version of the Python that the packages are for, as MAJOR.MINOR."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """The version of each package that is needed and that the base supplies."""
    packages: Sequence[LockedPackage] = ()
    editable: Sequence[LockedFolder] = ()
    conda: Sequence[PinnedPackage] = ()
    cuda: str = ""
    """The CUDA version that the conda packages were solved for."""

    @classmethod
    def read(cls, entry: JsonObject) -> PlatformLock:
        """Return the lock that an object in a lock file describes."""
        kept = entry.child("kept")
        return cls(
            inputs=entry.get("inputs", str),
            python=entry.get("python", str, ""),
            kept={name: kept.get(name, str) for name in kept.fields},
            packages=tuple(map(LockedPackage.read, entry.children("packages"))),
            editable=tuple(map(LockedFolder.read, entry.children("editable"))),
            conda=tuple(map(_read_conda_package, entry.children("conda"))),
            cuda=entry.get("cuda", str, ""),
        )

    @property
    def versions(self) -> dict[str, str]:
        """The version of each package that the environment adds, keyed by its name."""
        return {
            **{package.name: package.version for package in self.conda},
            **{package.name: package.version for package in self.packages},
        }

    def fields(self) -> dict[str, Any]:
        """Return the lock as a lock file holds it, without the fields that are empty."""
        fields: dict[str, Any] = _without_empty(asdict(self))
        return fields


@dataclass(frozen=True)
class LockedBase:
    """An environment's base: an image in a registry, or one that was built into a store."""

    image: str
    """The base as the project file named it when it was locked."""
    digests: Mapping[str, str]
    entry: LockEntry | None = None
    """Where it can be pulled from. A built image has no such place."""

    @classmethod
    def of(cls, entry: LockEntry) -> LockedBase:
        """Return the base that an image's entry pins."""
        return cls(image=entry.image, digests=entry.digests, entry=entry)

    @classmethod
    def read(cls, entry: JsonObject) -> LockedBase:
        """Return the base that an object in a lock file describes."""
        if "reference" in entry.fields:
            return cls.of(LockEntry.read(entry))
        digests = entry.child("digests")
        return cls(entry.get("image", str), {name: _matching(digests, name, DIGEST) for name in digests.fields})

    def pinned(self, name: str, platform: Platform) -> str:
        """Return the IMAGE that means this very base on a platform. `name` is the environment's, for an error."""
        if self.entry:
            return str(self.entry.pinned(name, platform))
        return self.digests.get(str(platform), self.image)

    def fields(self) -> dict[str, object]:
        """Return the base as a lock file holds it."""
        return self.entry.fields() if self.entry else {"image": self.image, "digests": dict(self.digests)}


@dataclass(frozen=True)
class EnvironmentLock:
    """One environment's base, and its packages for each platform that has been locked."""

    base: LockedBase
    platforms: Mapping[str, PlatformLock] = field(default_factory=dict)

    @classmethod
    def read(cls, entry: JsonObject) -> EnvironmentLock:
        """Return the environment that an object in a lock file describes."""
        platforms = entry.child("platforms")
        return cls(
            base=LockedBase.read(entry.child("base")),
            platforms={name: PlatformLock.read(platforms.child(name)) for name in platforms.fields},
        )

    def fields(self) -> dict[str, object]:
        """Return the environment as a lock file holds it."""
        platforms = {name: self.platforms[name].fields() for name in sorted(self.platforms)}
        return {"base": self.base.fields(), "platforms": platforms}


def read_locks(project: Project) -> dict[str, EnvironmentLock]:
    """Return the entries of the project's lock file for environments, by name."""
    return project.read_lock(_SECTION, EnvironmentLock.read)


def write_lock(project: Project, name: str, lock: EnvironmentLock) -> None:
    """Put one environment's entry into the lock file, and drop those of environments that the project no longer has."""
    entries = project.read_lock(_SECTION, lambda entry: entry.fields)
    kept = {other: fields for other, fields in entries.items() if other in project.environments}
    project.write_lock(_SECTION, {**kept, name: lock.fields()})


def _read_conda_package(entry: JsonObject) -> PinnedPackage:
    return PinnedPackage(
        name=_matching(entry, "name", _WORD),
        version=_matching(entry, "version", _WORD),
        build=_matching(entry, "build", _WORD),
        channel=entry.get("channel", int, 0),
        file=_matching(entry, "file", _CONDA_FILE),
        sha256=_matching(entry, "sha256", _SHA256),
        size=entry.get("size", int, 0),
        noarch=entry.get("noarch", str, ""),
        site_packages=entry.get("site_packages", str, ""),
    )


def _matching(entry: JsonObject, key: str, pattern: re.Pattern[str]) -> str:
    """Return a text that goes into a requirements file or an address, where it must not mean anything else."""
    text = entry.get(key, str, "")
    if not pattern.fullmatch(text):
        raise entry.invalid(key, "as sifman writes it")
    return text


def _without_empty(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_empty(inner) for key, inner in value.items() if inner}
    return list(map(_without_empty, value)) if isinstance(value, (list, tuple)) else value
