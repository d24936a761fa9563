"""Suggesting the name that a user may have meant, when an image is not found."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sifman.base.errors import IncompatibleError, SifmanError, StoreError
from sifman.base.log import ignoring
from sifman.base.project import find_project
from sifman.base.text import nearest
from sifman.images.session import Session

_DOCKER_HUB = "docker.io/"


def suggest_own_name(error: SifmanError, name: str | None, session: Session) -> None:
    """Put a project's name or an alias at the start of an error's hint, if one resembles the name that failed.

    A slip in such a name is taken for an image on Docker Hub, so only those names are looked at.
    """
    if not name or not name.startswith(_DOCKER_HUB) or "@" in name:
        return
    typed = name.removeprefix(_DOCKER_HUB).removeprefix("library/").removesuffix(":latest")
    with ignoring(SifmanError):
        project = find_project()
        own_names = [*project.images, *project.environments] if project else []
        own_names += [lookup.record.name for lookup in session.stores.aliases()]
        if similar := nearest(typed, set(own_names) - {typed}, 1, cutoff=0.7):
            error.hint = "; or ".join(filter(None, (f"{similar[0]}, if that is the name you meant", error.hint)))


@contextmanager
def suggesting_own_names(name: str | None, session: Session) -> Iterator[None]:
    """Add that suggestion to an error of the registry. A missing image may show as a refusal, or as no network."""
    try:
        yield
    except SifmanError as error:
        if not isinstance(error, (StoreError, IncompatibleError)):
            suggest_own_name(error, name, session)
        raise
