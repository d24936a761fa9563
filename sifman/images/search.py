"""Finding an image without a browser: a repository's tags, and the catalogue."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from sifman.base.log import logger
from sifman.base.text import format_list, nearest
from sifman.images.download import list_tags
from sifman.images.resolve import reference_for, stored_tags
from sifman.images.session import Session
from sifman.registry import catalogue


@dataclass(frozen=True)
class Tag:
    """One tag of a repository. `tags --json` prints these fields."""

    tag: str
    name: str
    """The tag together with its registry and repository."""
    stored: bool


def find_tags(repository: str, session: Session, match: Sequence[str] = ()) -> list[Tag]:
    """Return a repository's tags, newest first. Each of `match` is text that a tag must hold, or a pattern to fit."""
    reference = reference_for(repository, session.settings)
    patterns = [text.lower() if re.search("[*?]", text) else f"*{text.lower()}*" for text in match]
    if reference.is_pattern and re.search("[*?]", repository):  # the user's own pattern, and not the catalogue's
        patterns.append(reference.version.lower())
    stored = set(stored_tags(reference, session))
    return [
        Tag(tag=tag, name=str(reference.tagged(tag)), stored=tag in stored)
        for tag in list_tags(reference, session)
        if all(fnmatchcase(tag.lower(), pattern) for pattern in patterns)
    ]


def search_catalogue(words: Sequence[str], session: Session) -> list[catalogue.CatalogueEntry]:
    """Return the catalogue's entries that mention every word. If there are none, a note suggests similar names."""
    entries = catalogue.load(session.settings.catalogues)
    matches = catalogue.search(words, entries)
    if not matches:
        similar = nearest(" ".join(words).lower(), entries, 3)
        suggestion = f"; the nearest names are {format_list(similar)}" if similar else ""
        logger.info("the catalogue has nothing for that%s", suggestion)
    return matches
