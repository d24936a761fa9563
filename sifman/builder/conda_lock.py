"""Lists of exact conda packages, which are installed without solving: conda-lock's, conda's own, and packages.txt.

The packages.txt of a build is one of conda's @EXPLICIT lists. What conda does not know stands in its comments.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sifman.base.conda_archive import ListedPackage
from sifman.base.errors import PlatformError, SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list, without_login
from sifman.base.yaml_text import load_yaml
from sifman.builder.conda_file import invalid_recipe
from sifman.launch.envfile import require_variable_name

EXPLICIT_PATTERN = r"\A(?:[^\S\n]*(?:#.*)?\n)*[^\S\n]*@EXPLICIT\b"
"""A regular expression that matches the start of an @EXPLICIT list."""
CONDA_LOCK_PATTERN = r"(?ms:\A(?=.*^metadata:)(?=.*^package:))"
"""A regular expression that matches the text of a conda-lock file, whatever the file is called."""

CATEGORIES_ARGUMENT = "CATEGORIES"
_ARCHIVE = re.compile(r"\S*/[^/\s#]+\.(conda|tar\.bz2)")
_SUBDIR = re.compile(r"/((?:linux|osx|win)-\w+)/[^/]+$")
_HASH_LENGTHS = {"md5": 32, "sha256": 64}
_PIP_COMMENT = re.compile(r"#\s*pip(?::|(?= \S+ (?:@|==)))\s*(.+)")
"""sifman writes a colon after `pip`, and conda-lock does not."""
_VARIABLE_COMMENT = re.compile(r'# variable: ([^=]+)=(".*")')
_VERSION_BEFORE_ADDRESS = re.compile(r"==\S+(?= @ )")


@dataclass(frozen=True)
class CondaLock:
    """All the packages of an environment for one platform."""

    packages: Sequence[ListedPackage]
    pip: Sequence[str] = ()
    """A requirement for each Python package. What those depend on is among them."""
    variables: Mapping[str, str] = field(default_factory=dict)


def format_explicit(lock: CondaLock) -> str:
    """Return the text of a packages.txt."""
    lines = ["@EXPLICIT"]
    lines += ["#".join(filter(None, (package.address, package.sha256 or package.md5))) for package in lock.packages]
    lines += [f"# pip: {requirement}" for requirement in lock.pip]
    lines += [f"# variable: {name}={json.dumps(value)}" for name, value in lock.variables.items()]
    return "".join(f"{line}\n" for line in lines)


def parse_explicit(text: str, file: Path, subdir: str) -> CondaLock:
    """Return what an @EXPLICIT list says. `subdir` is conda's name for the platform that it must be for."""
    packages, pip_lines, variables = [], [], {}
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        location = f"{file}, line {number}"
        if requirement := _PIP_COMMENT.fullmatch(line):
            pip_lines.append(_VERSION_BEFORE_ADDRESS.sub("", requirement[1]))
        elif variable := _VARIABLE_COMMENT.fullmatch(line):
            require_variable_name(variable[1], f"{location}: ")
            try:
                variables[variable[1]] = json.loads(variable[2])
            except ValueError as error:
                raise invalid_recipe(f"{location}: the value of {variable[1]} is not a JSON string") from error
        elif line and line != "@EXPLICIT" and not line.startswith("#"):
            address, _, fragment = re.sub(r"\s#.*", "", line).rstrip().partition("#")
            digits = re.sub(r"^(md5|sha256)[:=]", "", fragment)
            hashes = {"md5" if len(digits) == _HASH_LENGTHS["md5"] else "sha256": digits}
            packages.append(_listed_package(address, hashes, location, subdir))
    if not packages:
        raise invalid_recipe(f"{file} lists no packages")
    return CondaLock(packages=packages, pip=pip_lines, variables=variables)


def parse_conda_lock(text: str, file: Path, subdir: str, categories: Collection[str]) -> CondaLock:
    """Return the packages that a conda-lock file has for a platform, in any of these categories."""
    entries = _entries_of(text, file)
    platforms = sorted({entry["platform"] for entry in entries})
    if subdir not in platforms:
        raise PlatformError(
            f"{file} has packages for {excerpt(format_list(platforms))}, and none for {subdir}",
            f"conda-lock --platform {subdir}",
        )
    chosen = {
        (entry["manager"], entry["name"]): entry
        for entry in _in_categories([entry for entry in entries if entry["platform"] == subdir], categories, file)
    }
    packages = [
        _listed_package(entry["url"], _hashes_of(entry), f"{file}, package {excerpt(name)}", subdir)
        for (manager, name), entry in chosen.items()
        if manager == "conda" and not name.startswith("__")  # those stand for the machine
    ]
    if not packages:
        raise invalid_recipe(f"{file} lists no conda packages in {format_list(sorted(categories))}")
    pip_lines = [_requirement_of(entry) for (manager, _), entry in chosen.items() if manager == "pip"]
    return CondaLock(packages=packages, pip=pip_lines)


def _entries_of(text: str, file: Path) -> list[dict[str, Any]]:
    """Return the entries under `package:`, each of which has the fields that sifman needs."""
    fields = load_yaml(text, file)
    entries = fields.get("package") if isinstance(fields, dict) else None
    if not entries or not isinstance(entries, list):
        raise invalid_recipe(f"{file} is not a conda-lock file: it has no list under 'package:'")
    if (version := fields.get("version", "1")) != "1":
        raise SifmanError(
            f"{file} has version {excerpt(str(version))} of conda-lock's format, and sifman reads version 1",
            "conda-lock render --kind explicit, and build from the file that it writes",
            code="unsupported-recipe",
        )
    for number, entry in enumerate(entries, start=1):
        for key in ("name", "manager", "platform", "url"):
            if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
                raise invalid_recipe(f"{file}: package number {number} has no '{key}'")
        if entry["manager"] not in ("conda", "pip"):
            raise invalid_recipe(
                f"{file}: package number {number} is for '{excerpt(entry['manager'])}', not conda or pip"
            )
    return entries


def _in_categories(entries: Sequence[dict[str, Any]], categories: Collection[str], file: Path) -> list[dict[str, Any]]:
    """Return the entries in these categories, with a note that names the other categories."""

    def category_of(entry: Mapping[str, Any]) -> str:
        return str(entry.get("category", "main"))

    known = sorted(set(map(category_of, entries)))
    if unknown := [category for category in categories if category not in known]:
        raise invalid_recipe(f"{file} has no category '{excerpt(unknown[0])}', only {excerpt(format_list(known))}")
    if others := [category for category in known if category not in categories]:
        logger.info(
            "left out the packages in %s; --build-arg %s=%s installs them",
            excerpt(format_list(others)),
            CATEGORIES_ARGUMENT,
            excerpt(",".join([*categories, *others])),
        )
    return [entry for entry in entries if category_of(entry) in categories]


def _hashes_of(entry: Mapping[str, Any]) -> dict[str, str]:
    hashes = entry.get("hash")
    if not isinstance(hashes, dict):
        return {}
    return {kind: str(hashes[kind]) for kind in _HASH_LENGTHS if hashes.get(kind, "null") != "null"}


def _requirement_of(entry: Mapping[str, Any]) -> str:
    """Return the line for pip. For a repository, conda-lock puts the commit in the address and in place of a hash."""
    address, sha256 = entry["url"].strip(), _hashes_of(entry).get("sha256")
    if sha256 and not re.match(r"\w+\+|git@", address) and "sha256=" not in address:
        address += f"{'&' if '#' in address else '#'}sha256={sha256}"
    return f"{entry['name']} @ {address}"


def _listed_package(address: str, hashes: Mapping[str, str], location: str, subdir: str) -> ListedPackage:
    if not _ARCHIVE.fullmatch(address):
        shown = excerpt(without_login(address))
        raise invalid_recipe(f"{location}: '{shown}' is not the address of a .conda or .tar.bz2 file")
    if (platform := _SUBDIR.search(address)) and platform[1] != subdir:
        raise PlatformError(
            f"{location}: the package is for {platform[1]}, not for {subdir}",
            "the environment.yml that the list was made from",
        )
    for kind, digits in hashes.items():
        if digits and not re.fullmatch(f"[0-9a-fA-F]{{{_HASH_LENGTHS[kind]}}}", digits):
            raise invalid_recipe(f"{location}: '{excerpt(digits)}' is not an MD5 or SHA-256 hash")
    return ListedPackage(address=address, sha256=hashes.get("sha256", "").lower(), md5=hashes.get("md5", "").lower())
