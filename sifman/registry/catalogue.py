"""Short names for common images: `registry_index.json`, and a site's own files of that form."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import warn_once
from sifman.base.reference import Reference, parse_reference
from sifman.base.text import excerpt, nearest
from sifman.base.textfile import read_text

_SHIPPED_FILE = Path(__file__).parent.parent / "registry_index.json"
_FORMAT = 1
_FIELDS = ("repository", "summary", "keywords", "tags", "commands", "cpu_only", "limits", "releases", "$comment")


@dataclass(frozen=True)
class Limit:
    """What the hardware must be, for all tags of a repository or for the releases from `since` on."""

    since: str | None
    min_capability: str | None
    tested_capability: str | None
    cpu_vendors: tuple[str, ...]
    cpu_flags: tuple[str, ...]


@dataclass(frozen=True)
class CatalogueEntry:
    """A short name, the repository that it stands for, and what is known about that repository's images."""

    name: str
    repository: str
    summary: str
    keywords: tuple[str, ...]
    tags: str
    """The pattern or tag that the bare name stands for."""
    commands: tuple[str, ...]
    """The programs that a module of the image offers by default."""
    cpu_only: tuple[str, ...]
    """The patterns of the tags that use no GPU."""
    limits: tuple[Limit, ...]
    releases: Mapping[str, Mapping[str, str]]
    """The versions of CUDA and of the framework in each release, keyed by its tag."""

    @property
    def reference(self) -> Reference:
        """The reference that the bare name stands for. Its tag may be a pattern."""
        return parse_reference(f"{self.repository}:{self.tags}", patterns=True)


def load(site_files: Sequence[Path], needed: Container[str] | None = None) -> dict[str, CatalogueEntry]:
    """Return the entries of sifman's own catalogue and of a site's files, keyed by short name.

    A later file's entry replaces an earlier one's. If `needed` is given, the entries of other repositories may be left
    out, which saves time.
    """
    entries = {}
    for file in (_SHIPPED_FILE, *site_files):
        for name, fields in _read_images(file).items():
            if needed is not None and file is _SHIPPED_FILE and fields["repository"] not in needed:
                continue
            entry = JsonObject(fields, f"the entry '{excerpt(name)}' of {file}")
            entries[name.lower()] = _parse_entry(name.lower(), entry)
    return entries


def search(words: Sequence[str], entries: Mapping[str, CatalogueEntry]) -> list[CatalogueEntry]:
    """Return the entries that mention every word. Those that have one of the words in their name come first."""

    def mentions(entry: CatalogueEntry, word: str) -> bool:
        return word in " ".join([entry.name, entry.repository, entry.summary, *entry.keywords]).lower()

    words = " ".join(words).lower().split()
    matches = [entry for entry in entries.values() if all(mentions(entry, word) for word in words)]
    return sorted(matches, key=lambda entry: not any(word in entry.name for word in words))


def _read_images(file: Path) -> dict[str, Any]:
    """Return the unchecked entries of a catalogue file, keyed by short name."""
    content = JsonObject.parse(read_text(file).encode(), str(file))
    file_format = content.get("format", int, _FORMAT)
    if file_format != _FORMAT:
        raise SifmanError(
            f"{file} has format {file_format}, and this sifman knows only {_FORMAT}",
            "upgrade sifman",
            code="newer-format",
        )
    return content.get("images", dict)


def _parse_entry(name: str, entry: JsonObject) -> CatalogueEntry:
    _report_unknown_fields(entry)
    repository, tags = entry.get("repository", str), entry.get("tags", str, "latest")
    try:
        reference = parse_reference(f"{repository}:{tags}", patterns=True)
    except SifmanError as error:
        raise SifmanError(f"{entry.label} is invalid: {error}", code="invalid-catalogue") from error
    return CatalogueEntry(
        name=name,
        repository=reference.repository,
        summary=entry.get("summary", str, ""),
        keywords=entry.texts("keywords"),
        tags=tags,
        commands=entry.texts("commands"),
        cpu_only=entry.texts("cpu_only"),
        limits=tuple(map(_parse_limit, entry.children("limits"))),
        releases=_parse_releases(entry.child("releases")),
    )


def _report_unknown_fields(entry: JsonObject) -> None:
    """Warn of each unknown field, since a newer sifman may know it. It is an error only if "repository" is missing."""
    for key in entry.fields:
        if key in _FIELDS:
            continue
        nearest_field = nearest(key, _FIELDS, 1, cutoff=0)[0]
        problem = f"{entry.label} has no field '{excerpt(key)}'; the nearest is '{nearest_field}'"
        if "repository" not in entry.fields:
            raise SifmanError(problem, code="invalid-catalogue")
        warn_once(f"{problem}; it is ignored")


def _parse_limit(limit: JsonObject) -> Limit:
    return Limit(
        since=limit.get("since", str, "") or None,
        min_capability=limit.get("min_capability", str, "") or None,
        tested_capability=limit.get("tested_capability", str, "") or None,
        cpu_vendors=limit.texts("cpu_vendors"),
        cpu_flags=limit.texts("cpu_flags"),
    )


def _parse_releases(releases: JsonObject) -> dict[str, dict[str, str]]:
    versions_by_tag = {}
    for tag in releases.fields:
        release = releases.child(tag)
        versions_by_tag[tag] = {software: release.get(software, str) for software in release.fields}
    return versions_by_tag
