"""What a project asks for, whichever kind of file it is written in."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.base.textfile import with_plain_spaces
from sifman.builder.conda_file import CondaEnvironment
from sifman.environments.addresses import without_secrets

_ADDRESS = re.compile(r"[a-z][a-z0-9+]*://|file:", re.IGNORECASE)
_LOCAL = re.compile(r"[./~]|[^\s@;<>=!]*(/|\.(whl|zip|tar\.gz)(\[|\s|;|$))")
_EXTRAS_AT_END = re.compile(r"\[([\w ,.-]*)\]$")


@dataclass(frozen=True)
class Dependency:
    """One package that a project asks for: from an index, from an address, or from a path."""

    name: str = ""
    """Its normalised name, or "" if only its own files can tell."""
    extras: Sequence[str] = ()
    versions: str = ""
    marker: str = ""
    url: str = ""
    """As the project spells it, so perhaps with a login or a ${VARIABLE}."""
    path: Path | None = None
    """A wheel, an archive, or a folder. A folder is always installed as editable."""
    index: str = ""
    """The name of the one index that it must come from."""
    hashes: Sequence[str] = ()
    """The hashes that the project allows, if it lists any."""

    @classmethod
    def parse(cls, text: str, folder: Path, location: str) -> Dependency:
        """Return the dependency that pip would see in a text. Paths start at `folder`; errors start with `location`."""
        text = with_plain_spaces(text).strip()
        try:
            if _ADDRESS.match(text) or _LOCAL.match(text):
                place, marker = [*re.split(r"\s;|;\s", text, maxsplit=1), ""][:2]
                dependency = cls(marker=str(Marker(marker)) if marker else "")._at(place.strip(), folder)
            else:
                requirement = Requirement(text)
                dependency = cls(
                    name=canonicalize_name(requirement.name),
                    extras=sorted(requirement.extras),
                    versions=str(requirement.specifier),
                    marker=str(requirement.marker or ""),
                )
                dependency = dependency._at(requirement.url, folder) if requirement.url else dependency
            dependency.applies_to({})  # some faults of a marker show only then
        except ValueError as error:
            raise SifmanError(
                f"{location}'{excerpt(without_secrets(text))}' is not a requirement: {str(error).splitlines()[0]}",
                "a name such as numpy, 'numpy>=2' or 'tool @ git+https://...', or a path such as ./tool",
                code="invalid-requirement",
            ) from error
        return dependency.checked(location)

    def checked(self, location: str) -> Dependency:
        """Return the dependency, unless it names a path that does not exist."""
        if self.path and not os.path.exists(self.path):
            raise SifmanError(f"{location}{self.path} does not exist", code="no-such-file")
        return self

    @property
    def is_folder(self) -> bool:
        """Whether it is a project on disk."""
        return self.path is not None and os.path.isdir(self.path)

    def applies_to(self, markers: Mapping[str, str]) -> bool:
        """Return whether it is wanted for the Python and the platform that the markers describe."""
        return not self.marker or Marker(self.marker).evaluate({**markers, "extra": ""})

    def line(self) -> str:
        """Return it as a line of a requirements file, without its marker."""
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        address = self.path.as_uri() if self.path else self.url
        if self.is_folder:
            return f"-e {address}{extras}"
        if not address:
            return f"{self.name}{extras}{self.versions}"
        return f"{self.name}{extras} @ {address}" if self.name else f"{address}{extras}"

    def fingerprint(self, root: Path) -> list[object]:
        """Return what tells it from other dependencies, and is the same in every checkout and with any login."""
        place = os.path.relpath(self.path, root) if self.path else without_secrets(self.url)
        return [self.name, list(self.extras), self.versions, self.marker, place, self.index, sorted(self.hashes)]

    def _at(self, place: str, folder: Path) -> Dependency:
        """Return the dependency with the address or path that it comes from, which may end in extras."""
        dependency = self
        if extras := _EXTRAS_AT_END.search(place):
            dependency = replace(self, extras=sorted(re.findall(r"[\w.-]+", extras[1])))
            place = place[: extras.start()]
        if not _ADDRESS.match(place):
            return replace(dependency, path=absolute_path(place, folder))
        if place.lower().startswith("file:"):
            place = re.sub(r"(?i)^file:/*\$\{PROJECT_ROOT\}/?", "file:", place)
            return replace(dependency, path=absolute_path(unquote(urlsplit(place).path), folder))
        egg = parse_qs(urlsplit(place).fragment).get("egg", [""])[0]
        return replace(dependency, url=place, name=dependency.name or canonicalize_name(egg))


@dataclass(frozen=True)
class Declaration:
    """All that an environment's package list says."""

    dependencies: Sequence[Dependency] = ()
    constraints: Sequence[Dependency] = ()
    overrides: Sequence[Dependency] = ()
    """Requirements that replace those which other packages have. Only uv can honour them."""
    project: Dependency | None = None
    """The project itself, if it is a package whose dependencies are among those above."""
    uv_pins: Sequence[Dependency] = ()
    """The versions in the project's uv.lock."""
    pip_options: Sequence[tuple[str, str]] = ()
    """The options in a requirements file that say where packages come from, by pip's names for them."""
    uv_options: Mapping[str, object] = field(default_factory=dict)
    """The project's settings for uv."""
    requires_python: str = ""
    conda: CondaEnvironment | None = None

    @property
    def paths(self) -> list[Path]:
        """The files and folders that it names."""
        return [dependency.path for dependency in (self.project, *self.dependencies) if dependency and dependency.path]

    def fingerprint(self, root: Path) -> dict[str, object]:
        """Return all in it that a lock depends on. Where the packages are fetched from is no part of that."""
        lists = {
            "dependencies": self.dependencies,
            "constraints": self.constraints,
            "overrides": self.overrides,
            "project": [self.project] if self.project else [],
            "uv.lock": self.uv_pins,
        }
        fields: dict[str, object] = {
            name: sorted((entry.fingerprint(root) for entry in entries), key=repr) for name, entries in lists.items()
        }
        if self.conda:
            fields["conda"] = [list(map(without_secrets, self.conda.channels)), sorted(self.conda.specs)]
        return fields


def absolute_path(path: str, folder: Path) -> Path:
    """Return a path from a project's file, which may start with ~ or be relative to `folder`."""
    return Path(os.path.normpath(folder / os.path.expanduser(path)))
