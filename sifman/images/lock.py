"""Pinning a project's images, and fetching exactly those elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from sifman.base import log
from sifman.base.errors import NotFoundError, OfflineError, SifmanError
from sifman.base.leases import LONG_WORK_SECONDS, changing
from sifman.base.oci import Progress
from sifman.base.project import Locked, Project, require_project
from sifman.base.reference import Reference
from sifman.base.text import excerpt, format_list
from sifman.images.holds import pull_and_hold, release_all
from sifman.images.pull import expand_tag_pattern
from sifman.images.resolve import Session, of_alias, of_reference, reference_for
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.faults import UnreachableError
from sifman.registry.manifests import platforms
from sifman.store.layout import hashed


def lock(names: Sequence[str] = (), *, update: bool = False) -> dict[str, Locked]:
    """Pins stay while their line in the project file does. `update` renews those of `names`, or all."""
    project, session = require_project(), Session.load()
    if unknown := [name for name in names if name not in project.images]:
        raise SifmanError(
            f"{project.file} has no image '{excerpt(unknown[0])}'; it has {format_list(list(project.images))}"
        )
    with changing(project.lock_file):
        old, entries = project.locked(), {}
        for name, image in project.images.items():
            fresh = update and (not names or name in names)
            kept = not fresh and name in old and old[name].image == image
            entries[name] = old[name] if kept else _pin(image, session, fresh=fresh)
        if entries != old or not project.lock_file.exists():
            project.lock(entries)
    return entries


def sync(*, platform: str | None, share: bool, progress: Progress) -> Iterator[Path]:
    """Fetch and hold the locked images, and let go of those that the project held before."""
    project, session = require_project(), Session.load(platform)
    holder, reason = _holder(project, session), f"project {project.file.parent}"
    with _syncing(project, session):
        digests = set()
        for reference in _locked_references(project, session):
            image = pull_and_hold(of_reference(reference, session), session, progress, holder, reason, share=share)
            digests.add(image.record.digest)
            yield image.path
        release_all(session, holder, but=frozenset(digests))


def release(*, platform: str | None) -> int:
    session = Session.load(platform)
    return release_all(session, _holder(require_project(), session))


def _locked_references(project: Project, session: Session) -> list[Reference]:
    locked = project.locked()
    if stale := [name for name, image in project.images.items() if name not in locked or locked[name].image != image]:
        raise SifmanError(
            f"{project.lock_file} does not pin {format_list(stale)} as {project.file.name} has it", "sifman lock"
        )
    return [locked[name].pinned(name, session.platform) for name in project.images]


def _syncing(project: Project, session: Session) -> AbstractContextManager[None]:
    """Return the claim on a project's holds, so that syncs of different locks do not release each other's images."""
    key = f"syncing-{hashed(_holder(project, session))}"
    return session.stores.writable.disk.lease(key, f"syncing {project.file.parent}", seconds=LONG_WORK_SECONDS)


def _holder(project: Project, session: Session) -> str:
    return f"project {project.file} {session.platform}"


def _pin(image: str, session: Session, *, fresh: bool) -> Locked:
    """Unless `fresh`, a stored image is pinned as it is: that is the one that the project has run with."""
    meaning = of_alias(image, session) or of_reference(
        reference_for(image, session.settings), session, stored_match=not fresh
    )
    meaning = expand_tag_pattern(meaning, session)
    reference = meaning.source
    if not isinstance(reference, Reference):
        raise SifmanError(f"{image} did not come from a registry, so another cluster could not fetch it")
    stored = None if fresh or not meaning.named else meaning.named.record.current
    wanted = reference.at(stored.resolved) if stored else reference

    def ask(repository: Repository) -> dict[str, str]:
        return platforms(repository, str(reference), repository.digest(wanted.version))

    try:
        digests = with_repository(wanted, session.settings, ask)
    except (OfflineError, UnreachableError) as error:
        if not stored:
            raise
        log.warning("%s; %s is locked for %s alone", error, reference, session.platform)
        digests = {str(session.platform): stored.digest}
    except NotFoundError as error:
        raise NotFoundError(str(error), "sifman lock --update" if stored else error.hint) from error
    if not digests:
        raise NotFoundError(f"{reference} has no image for Linux")
    return Locked(image, reference, digests)
