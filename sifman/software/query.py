"""A question for packages, such as `openssl<3.0.7`, which works across the version schemes of all package managers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import zip_longest

from packaging.version import InvalidVersion, Version

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.software.package import Package

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}
_QUERY = re.compile(r"(?P<name>[\w.+*?-]+)\s*(?P<conditions>[<>=!].*)?", re.ASCII)
_CONDITION = re.compile(r"(?P<comparison>[<>=]=?|!=)\s*v?(?P<version>[0-9][\w.+:~^!*-]*)", re.ASCII)
_LONGEST_QUERY = 200
_WITH_REVISION = ("dpkg", "rpm", "apk")
_PRERELEASE = re.compile(r"[._-]?(?=(?:alpha|beta|pre|rc|dev)[0-9]*(?![a-z]))")
"""Matches before the words by which apk and conda mark a version that comes before the release."""


@dataclass(frozen=True)
class PackageQuery:
    """A package's name, which may have wildcards, and conditions on its version."""

    name: str
    conditions: Sequence[tuple[str, str]]
    """Each is a comparison and a version. All of them must hold."""

    @classmethod
    def parse(cls, text: str) -> PackageQuery:
        """Return the query that the user has typed, such as `openssl`, `torch==2.8.*` or `numpy>=1.20,<2`."""
        query = _QUERY.fullmatch(text.strip()) if len(text) <= _LONGEST_QUERY else None
        parts = query["conditions"].split(",") if query and query["conditions"] else []
        matches = [_CONDITION.fullmatch(part.strip()) for part in parts]
        conditions = [(match["comparison"], match["version"]) for match in matches if match]
        has_ordered_wildcard = any("*" in version and comparison[0] in "<>" for comparison, version in conditions)
        if not query or len(conditions) < len(parts) or has_ordered_wildcard:
            raise SifmanError(
                f"--package: '{excerpt(text)}' is not a name with conditions on its version",
                "--package openssl, --package 'openssl<3.0.7' or --package 'torch==2.8.*'",
                code="invalid-argument",
            )
        return cls(name=_plain_name(query["name"]), conditions=conditions)

    def matches(self, package: Package) -> bool:
        """Return whether the package, or the source package that it was built from, is one that is asked for."""
        known_as = [(package.name, package.version), (package.source, package.source_version or package.version)]
        return any(
            all(_meets_condition(package.kind, version, *condition) for condition in self.conditions)
            for name, version in known_as
            if name and fnmatchcase(_plain_name(name), self.name)
        )


def compare_versions(first: str, second: str) -> int:
    """Return -1, 0 or 1 as the first version is older, the same or newer, by Debian's rules. But 3.0 equals 3.0.0."""
    pairs = zip_longest(_sortable_parts(first), _sortable_parts(second), fillvalue=(_weights(""), (0, "")))
    return next((-1 if ours < theirs else 1 for ours, theirs in pairs if ours != theirs), 0)


def _meets_condition(kind: str, installed: str, comparison: str, wanted: str) -> bool:
    if kind in _WITH_REVISION:  # the epoch and the distribution's revision count only if the query has them
        installed = installed if ":" in wanted else installed.split(":", 1)[-1]
        installed = installed if "-" in wanted else installed.rsplit("-", 1)[0]
    if "+" not in wanted and "-" not in wanted:  # as in 2.8.0+cu128 and 1.2.13+dfsg
        installed = installed.partition("+")[0]
    if "*" in wanted:
        is_equal = fnmatchcase(installed, wanted) or installed == wanted.removesuffix(".*")
        return is_equal != (comparison == "!=")
    return _COMPARISONS[comparison](_compare_as(kind, installed, wanted), 0)


def _compare_as(kind: str, installed: str, wanted: str) -> int:
    """Return what `compare_versions` does, by the rules of this kind of package."""
    if kind == "python":
        with suppress(InvalidVersion, ValueError):
            ours, theirs = Version(installed), Version(wanted)
            return (ours > theirs) - (ours < theirs)
    if kind in ("apk", "conda"):
        installed, wanted = _PRERELEASE.sub("~", installed), _PRERELEASE.sub("~", wanted)
    return compare_versions(installed, wanted)


def _sortable_parts(version: str) -> list[tuple[tuple[int, ...], tuple[int, str]]]:
    """Return a version as pairs of other characters and the digits after them, each in a form that sorts rightly."""
    without_zeros = re.sub(r"(?:\.0+)+(?![0-9.])", "", version)
    pairs = re.findall(r"([^0-9]*)0*([0-9]*)", without_zeros)
    return [(_weights(characters), (len(digits), digits)) for characters, digits in pairs]


def _weights(characters: str) -> tuple[int, ...]:
    """Return a sort key: a tilde comes before the end of the text, that before letters, and those before the rest."""
    weights = (-1 if letter == "~" else ord(letter) + (0 if letter.isalpha() else 256) for letter in characters)
    return (*weights, 0)


def _plain_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
