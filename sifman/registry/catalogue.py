"""Short names for common images: `registry_index.json`, and a site's own files of that form."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import warn_once
from sifman.base.reference import Reference, parse_reference
from sifman.base.text import excerpt, nearest
from sifman.base.textfile import read_text

_INDEX = Path(__file__).parent.parent / "registry_index.json"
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
    name: str
    repository: str
    summary: str
    keywords: tuple[str, ...]
    tags: str
    """The pattern or tag that the bare name stands for."""
    commands: tuple[str, ...]
    cpu_only: tuple[str, ...]
    """The patterns of the tags that use no GPU."""
    limits: tuple[Limit, ...]
    releases: Mapping[str, Mapping[str, str]]
    """Versions of CUDA and the framework, by tag."""

    @property
    def reference(self) -> Reference:
        return parse_reference(f"{self.repository}:{self.tags}", patterns=True)


def load(site_files: Sequence[Path], needed: Container[str] | None = None) -> dict[str, CatalogueEntry]:
    """By name. A later file's entry replaces an earlier one's. Repositories that are not `needed` may be left out."""
    entries = {}
    for file in (_INDEX, *site_files):
        index = JsonObject.parse(read_text(file).encode(), str(file))
        if (found := index.get("format", int, _FORMAT)) != _FORMAT:
            raise SifmanError(
                f"{file} has format {found}, and this sifman knows only {_FORMAT}",
                "upgrade sifman",
                code="newer-format",
            )
        for name, fields in index.get("images", dict).items():
            if needed is not None and file is _INDEX and fields["repository"] not in needed:
                continue
            entries[name.lower()] = _entry(name.lower(), JsonObject(fields, f"the entry '{excerpt(name)}' of {file}"))
    return entries


def search(words: Sequence[str], entries: Mapping[str, CatalogueEntry]) -> list[CatalogueEntry]:
    """The entries that mention every word, those with one in their name first."""

    def mentions(entry: CatalogueEntry, word: str) -> bool:
        return word in " ".join([entry.name, entry.repository, entry.summary, *entry.keywords]).lower()

    words = " ".join(words).lower().split()
    found = [entry for entry in entries.values() if all(mentions(entry, word) for word in words)]
    return sorted(found, key=lambda entry: not any(word in entry.name for word in words))


def _entry(name: str, entry: JsonObject) -> CatalogueEntry:
    for key in (key for key in entry.fields if key not in _FIELDS):  # a newer sifman may know it
        match = nearest(key, _FIELDS, 1, cutoff=0)[0]
        problem = f"{entry.what} has no field '{excerpt(key)}'; the nearest is '{match}'"
        if "repository" not in entry.fields:
            raise SifmanError(problem, code="invalid-catalogue")
        warn_once(f"{problem}; it is ignored")
    repository, tags = entry.get("repository", str), entry.get("tags", str, "latest")
    try:
        repository = parse_reference(f"{repository}:{tags}", patterns=True).repository
    except SifmanError as error:
        raise SifmanError(f"{entry.what} is invalid: {error}", code="invalid-catalogue") from error
    limits = tuple(
        Limit(
            limit.get("since", str, "") or None,
            limit.get("min_capability", str, "") or None,
            limit.get("tested_capability", str, "") or None,
            limit.texts("cpu_vendors"),
            limit.texts("cpu_flags"),
        )
        for limit in entry.children("limits")
    )
    listed = entry.child("releases")
    releases = {
        tag: {key: listed.child(tag).get(key, str) for key in listed.child(tag).fields} for tag in listed.fields
    }
    summary, keywords, commands = entry.get("summary", str, ""), entry.texts("keywords"), entry.texts("commands")
    return CatalogueEntry(
        name, repository, summary, keywords, tags, commands, entry.texts("cpu_only"), limits, releases
    )
