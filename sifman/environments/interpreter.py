"""The Python that an environment's packages are for: the base's, or that of a conda environment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring


@dataclass(frozen=True)
class InstalledPackage:
    """A package that the Python has already."""

    name: str
    version: str
    requires: Sequence[Requirement]
    extras: Sequence[str]

    @property
    def stem(self) -> str:
        """The start of the names of its wheel and its .dist-info folder."""
        return f"{self.name.replace('-', '_')}-{self.version}"

    def metadata(self) -> str:
        """Return the text of a METADATA file that says all that a resolver needs to know of the package."""
        fields = [("Metadata-Version", "2.1"), ("Name", self.name), ("Version", self.version)]
        fields += [("Provides-Extra", extra) for extra in self.extras]
        fields += [("Requires-Dist", str(requirement)) for requirement in self.requires]
        return "".join(f"{key}: {value}\n" for key, value in fields)


@dataclass(frozen=True)
class Python:
    """What `inside/probe.py` has found out about a Python. All paths are those inside the container."""

    executable: str
    library_name: str
    """The name of its folder in lib/, such as python3.11."""
    markers: Mapping[str, str]
    glibc: str
    site_folders: Sequence[str]
    search_path: Sequence[str]
    """The entries of the image's PYTHONPATH."""
    packages: Mapping[str, InstalledPackage]
    scripts: Mapping[str, str]
    """The programs that name this Python in their first line: their paths, keyed by name."""
    jupyter_files: Mapping[str, str]
    pip_folder: str
    uv_version: str
    """The version of the host's uv, or "" if there is none that runs in the image."""

    @classmethod
    def read(cls, probed: JsonObject) -> Python:
        """Return the Python that the probe's output describes."""
        packages: dict[str, InstalledPackage] = {}
        for entry in probed.children("packages"):
            # Debian has packages with versions that no requirement could name.
            with ignoring(InvalidVersion, InvalidName):
                name = canonicalize_name(entry.get("name", str), validate=True)
                package = InstalledPackage(
                    name=name,
                    version=str(Version(entry.get("version", str))),
                    requires=list(_valid_requirements(entry.texts("requires"))),
                    extras=sorted({canonicalize_name(extra) for extra in entry.texts("extras") if extra}),
                )
                packages.setdefault(name, package)
        return cls(
            executable=probed.get("executable", str),
            library_name=probed.get("library_name", str),
            markers=probed.get("markers", dict),
            glibc=probed.get("glibc", str),
            site_folders=probed.texts("site_folders"),
            search_path=probed.texts("search_path"),
            packages=packages,
            scripts=probed.get("scripts", dict),
            jupyter_files=probed.get("jupyter_files", dict),
            pip_folder=probed.get("pip_folder", str),
            uv_version=probed.get("uv_version", str),
        )

    @property
    def version(self) -> str:
        """Its version as MAJOR.MINOR."""
        return self.markers["python_version"]

    @property
    def site_packages(self) -> str:
        """Where an environment for this Python keeps its packages, relative to the environment's folder."""
        return f"lib/{self.library_name}/site-packages"

    def on_machine(self, machine: str) -> Python:
        """Return the Python that the same image presumably has for another processor."""
        return replace(self, markers={**self.markers, "platform_machine": machine})

    def as_built(self, package: InstalledPackage) -> InstalledPackage:
        """Return a package without the requirements that its image does not meet.

        Vendors install with --no-deps, and bring libraries by other means. Their image works as it is, so a resolver
        must not set about completing it.
        """
        met = [requirement for requirement in package.requires if not requirement.url and self._meets(requirement)]
        return replace(package, requires=met)

    def broken_by(self, name: str, version: str) -> Iterator[tuple[str, Requirement]]:
        """Yield each package that would not accept this version of another, with its requirement."""
        for package in self.packages.values():
            for requirement in package.requires:
                is_needed = canonicalize_name(requirement.name) == name and self._applies(requirement)
                if is_needed and self._meets(requirement) and not _allows(requirement, version):
                    yield package.name, requirement

    def _meets(self, requirement: Requirement) -> bool:
        installed = self.packages.get(canonicalize_name(requirement.name))
        return not self._applies(requirement) or (installed is not None and _allows(requirement, installed.version))

    def _applies(self, requirement: Requirement) -> bool:
        return not requirement.marker or requirement.marker.evaluate({**self.markers, "extra": ""})


def _allows(requirement: Requirement, version: str) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


def _valid_requirements(texts: Sequence[str]) -> Iterator[Requirement]:
    for text in texts:
        with suppress(ValueError):  # old packages have faulty ones, and a marker's fault may show only when it is used
            requirement = Requirement(text)
            if requirement.marker:
                requirement.marker.evaluate({"extra": ""})
            yield requirement
