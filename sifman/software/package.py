"""A package, and the list of an image's packages. The fields' names are stored, so they must stay."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sifman.base.json_object import JsonObject


@dataclass(frozen=True, order=True)
class Package:
    """A package that is installed in an image. What its package manager does not record is empty."""

    kind: str
    """The package manager: dpkg, rpm, apk, conda or python."""
    name: str
    version: str
    """The version as the package manager spells it, with any epoch and revision."""
    location: str
    """The database, the conda environment or the folder of Python packages that has it."""
    architecture: str = ""
    source: str = ""
    """The source package that it was built from, such as openssl for libssl3."""
    source_version: str = ""
    """The version of that source package, if it differs from the package's own."""
    build: str = ""
    """The build string of a conda package."""

    @classmethod
    def read(cls, record: JsonObject) -> Package:
        """Return the package that a stored record describes."""
        return cls(
            kind=record.get("kind", str),
            name=record.get("name", str),
            version=record.get("version", str),
            location=record.get("location", str),
            architecture=record.get("architecture", str, ""),
            source=record.get("source", str, ""),
            source_version=record.get("source_version", str, ""),
            build=record.get("build", str, ""),
        )


@dataclass(frozen=True)
class PackageList:
    """All the packages of an image, with its Linux distribution."""

    packages: Sequence[Package] = ()
    distribution: str = ""
    """The ID in the image's os-release, such as debian."""
    release: str = ""
    """The version of the distribution, such as 12, which os-release calls VERSION_ID."""
    unread: Sequence[str] = ()
    """The package databases that sifman cannot read, whose packages are therefore missing."""

    @classmethod
    def read(cls, record: JsonObject) -> PackageList:
        """Return the list that a stored record describes."""
        return cls(
            packages=tuple(map(Package.read, record.children("packages"))),
            distribution=record.get("distribution", str, ""),
            release=record.get("release", str, ""),
            unread=record.texts("unread"),
        )

    def with_layer(self, layer: PackageList) -> PackageList:
        """Return the list with the packages of a package layer too. Those that they replace are still in the image."""
        return PackageList(
            packages=sorted_packages([*self.packages, *layer.packages]),
            distribution=self.distribution,
            release=self.release,
            unread=(*self.unread, *layer.unread),
        )


def sorted_packages(packages: Iterable[Package]) -> tuple[Package, ...]:
    """Return each package once, sorted by kind and then by name, whatever its case."""
    return tuple(sorted(set(packages), key=lambda package: (package.kind, package.name.lower(), package)))


def parse_fields(paragraph: str) -> dict[str, str]:
    """Return the `Name: value` lines of a paragraph, as dpkg, apk and Python write them. The first of a name counts."""
    return dict(reversed(re.findall(r"(?m)^([\w-]+):[ \t]*([^\r\n]*)", paragraph)))
