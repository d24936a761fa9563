"""Pinning a project's images in its lock file, and fetching exactly those elsewhere."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

from sifman.base.errors import NotFoundError, OfflineError, SifmanError
from sifman.base.leases import LONG_WORK_SECONDS, changing
from sifman.base.log import logger
from sifman.base.project import LockEntry, Project
from sifman.base.reference import Reference
from sifman.base.text import format_list
from sifman.images.holds import pull_and_hold, release_all
from sifman.images.pull import PullOptions, settle_with_server
from sifman.images.resolve import resolve_base, resolve_reference
from sifman.images.resolved import lookup_of, source_of
from sifman.images.session import Session
from sifman.registry.access import with_repository
from sifman.registry.client import Repository
from sifman.registry.faults import UnreachableError
from sifman.registry.manifests import platforms
from sifman.store.layout import name_hash


def lock_images(project: Project, session: Session, *, renewed: Collection[str] = ()) -> dict[str, LockEntry]:
    """Pin the project's images in its lock file, and return their entries.

    An entry stays as long as its line in the project file does. Those named in `renewed` are made anew.
    """
    with changing(project.lock_file):
        old_entries, entries = project.locked(), {}
        for name, image in project.images.items():
            renew = name in renewed
            if not renew and name in old_entries and old_entries[name].image == image:
                entries[name] = old_entries[name]
            else:
                entries[name] = lock_image(image, session, renew=renew)
        if entries != old_entries or not project.lock_file.exists():
            project.lock(entries)
    return entries


def sync_images(project: Project, session: Session, options: PullOptions) -> Iterator[Path]:
    """Pull and hold the locked images, and yield their paths. Then release those that the project held before."""
    holder, folder = _holder(project, session), project.file.parent
    # Without the lease, syncs of two versions of the lock file would release each other's images.
    with session.stores.writable.disk.lease(
        f"syncing-{name_hash(holder)}", f"syncing {folder}", seconds=LONG_WORK_SECONDS
    ):
        digests = set()
        for reference in _locked_references(project, session):
            image = pull_and_hold(resolve_reference(reference, session), session, options, holder, f"project {folder}")
            digests.add(image.record.digest)
            yield image.path
        release_all(session, holder, keep=frozenset(digests))


def release_images(project: Project, session: Session) -> int:
    """Lift the holds on the project's images, and return how many there were."""
    return release_all(session, _holder(project, session))


def _locked_references(project: Project, session: Session) -> list[Reference]:
    locked = project.locked()
    if stale := [name for name, image in project.images.items() if name not in locked or locked[name].image != image]:
        raise SifmanError(
            f"{project.lock_file} does not pin {format_list(stale)} as {project.file.name} has it",
            "sifman lock",
            code="lock-out-of-date",
        )
    return [locked[name].pinned(name, session.platform) for name in project.images]


def _holder(project: Project, session: Session) -> str:
    return f"project {project.file} {session.platform}"


def lock_image(image: str, session: Session, *, renew: bool) -> LockEntry:
    """Return a new entry. Unless `renew`, it pins the stored image, because the project has run with that one."""
    resolved = settle_with_server(resolve_base(image, session, match_stored=not renew), session)
    reference, lookup = source_of(resolved), lookup_of(resolved)
    if not isinstance(reference, Reference):
        raise SifmanError(
            f"{image} did not come from a registry, so another cluster could not fetch it", code="not-from-a-registry"
        )
    stored = lookup.record.current if lookup and not renew else None
    if stored and stored.is_unverified_import:
        raise SifmanError(
            f"{reference} is an imported file whose digest in the registry is not known",
            f"sifman update {reference}",
            code="not-from-a-registry",
        )
    wanted = reference.at(stored.resolved) if stored else reference

    def ask(repository: Repository) -> dict[str, str]:
        return platforms(repository, str(reference), repository.digest(wanted.version))

    try:
        digests = with_repository(wanted, session.settings, session.environ, ask)
    except (OfflineError, UnreachableError) as error:
        if not stored:
            raise
        logger.warning("%s; %s is locked for %s alone", error, reference, session.platform)
        digests = {str(session.platform): stored.resolved if stored.action == "import" else stored.digest}
    except NotFoundError as error:
        if stored:  # the registry has dropped the image that the tag once had
            error.hint = "sifman lock --update"
        raise
    if not digests:
        raise NotFoundError(f"{reference} has no image for Linux", code="wrong-platform")
    return LockEntry(image=image, reference=reference, digests=digests)
