"""Finding an image without a browser: a repository's tags, and the catalogue."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from sifman.base import log
from sifman.base.errors import NotFoundError, OfflineError
from sifman.base.frozen import frozen
from sifman.base.reference import Reference
from sifman.base.settings import load_settings
from sifman.base.text import format_list, nearest
from sifman.images.resolve import Session, reference_for, stored_tags
from sifman.registry import catalogue
from sifman.registry.faults import RetryableError
from sifman.registry.tags import matching, suggestions


@frozen
class Tag:
    tag: str
    name: str
    stored: bool


def tags(repository: str, match: Sequence[str] = (), *, platform: str | None = None) -> list[Tag]:
    """Newest first. Each of `match` is text that a tag must hold, or a pattern that it must fit."""
    session = Session.load(platform)
    reference = reference_for(repository, session.settings)
    patterns = [text.lower() if re.search("[*?]", text) else f"*{text.lower()}*" for text in match]
    if reference.is_pattern and re.search("[*?]", repository):
        patterns.append(reference.version.lower())
    stored = set(stored_tags(reference, session))
    found = (tag for tag in all_tags(reference, session) if all(fnmatchcase(tag.lower(), item) for item in patterns))
    return [Tag(tag, str(reference.tagged(tag)), tag in stored) for tag in found]


def all_tags(reference: Reference, session: Session) -> list[str]:
    from sifman.registry.access import with_repository

    return with_repository(reference, session.settings, lambda repository: repository.tags(), listing=True)


def matches(pattern: Reference, session: Session) -> list[Reference]:
    """What fits a pattern, best first, and never nothing. Without the registry, the stored tags serve."""
    try:
        known = all_tags(pattern, session)
    except (RetryableError, OfflineError) as error:
        known = matching(pattern.version, stored_tags(pattern, session))
        if not known:
            raise
        log.warning("%s; choosing among the stored tags", error)
    if found := matching(pattern.version, known):
        return [pattern.tagged(tag) for tag in found]
    close = f"; the nearest are {format_list(suggestions(pattern.version, known))}" if known else ""
    raise NotFoundError(
        f"no tag of {pattern.repository} fits {pattern.tag}{close}", f"sifman tags {pattern.repository}"
    )


def newest_match(pattern: Reference, session: Session) -> Reference:
    best = matches(pattern, session)[0]
    log.info("%s is the newest match for %s", best, pattern.version)
    return best


def search(words: Sequence[str]) -> list[catalogue.CatalogueEntry]:
    entries = catalogue.load(load_settings().catalogues)
    found = catalogue.search(words, entries)
    if not found:
        close = nearest(" ".join(words).lower(), entries, 3)
        log.info(
            "the catalogue has nothing for that%s", f"; the nearest names are {format_list(close)}" if close else ""
        )
    return found
