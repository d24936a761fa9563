"""A sync, from top to bottom: read the project, lock if need be, build the layer, and only then write the files.

A sync that fails changes nothing in the project.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError
from sifman.base.leases import LONG_WORK_SECONDS, changing
from sifman.base.log import logger
from sifman.base.platform import host_platform
from sifman.base.project import Project, read_project
from sifman.builder.executor import BuildExecutor
from sifman.environments import locking
from sifman.environments.editables import ensure_editables
from sifman.environments.files import ProjectFiles
from sifman.environments.folder import write_commands
from sifman.environments.layer import ensure_layer, find_layer
from sifman.environments.lists.table import read_declaration
from sifman.environments.lock import EnvironmentLock, PlatformLock, read_locks, write_lock
from sifman.environments.workspace import Workspace
from sifman.images.environments import SyncRecord, save_sync_record, why_out_of_date
from sifman.images.holds import release_all
from sifman.images.local import open_local
from sifman.images.pull import PullOptions
from sifman.images.scratch import build_scratch
from sifman.images.session import Session
from sifman.store.layout import name_hash


class MayLock(Enum):
    """When a sync may resolve packages and change the lock file."""

    NEVER = auto()
    IF_MISSING = auto()
    """Only if the lock file has nothing for this environment on this platform."""
    IF_NEEDED = auto()


@dataclass(frozen=True)
class SyncOptions:
    """How to sync an environment."""

    pull: PullOptions
    echo: Callable[[str], None]
    """Is given each line that a step prints."""
    may_lock: MayLock = MayLock.IF_NEEDED
    update_all: bool = False
    """Whether to follow the base's tag again, and to take the newest version of every package."""
    updated: Collection[str] = ()
    """The packages to move to their newest versions."""
    reinstall: bool = False
    """Whether to build the editable packages again."""


@dataclass(frozen=True)
class Changes:
    """What a sync has done to an environment's lock on this platform."""

    before: PlatformLock
    after: PlatformLock


Edit = Callable[[EnvironmentSpec, ProjectFiles], None]
"""Changes the package list in memory. It is saved only if the environment can then be built."""


def sync_if_out_of_date(spec: EnvironmentSpec, session: Session, options: SyncOptions) -> None:
    """Sync an environment that is about to start. Of many ranks, one does it while the others wait."""
    with _taking_turns(spec, session, until=lambda: not why_out_of_date(spec, session)):
        if reason := why_out_of_date(spec, session):
            logger.info("syncing the environment %s, because %s", spec.name, reason)
            _sync(spec, session, options, None)


def sync_environment(
    spec: EnvironmentSpec, session: Session, options: SyncOptions, edit: Edit | None = None
) -> Changes:
    """Build an environment as its lock says, hold it, and write its folder in the checkout."""
    with _taking_turns(spec, session):
        return _sync(spec, session, options, edit)


def lock_environment(spec: EnvironmentSpec, session: Session, options: SyncOptions) -> tuple[EnvironmentLock, Changes]:
    """Bring an environment's lock up to date, and return it. Nothing is built."""
    with _taking_turns(spec, session), open_locked(spec, session, options) as locked:
        locked.save()
        return locked.lock, locked.changes


def release_environment(spec: EnvironmentSpec, session: Session) -> int:
    """Lift an environment's holds, and return how many there were."""
    return release_all(session, _holder(spec, session))


@dataclass(frozen=True)
class LockedEnvironment:
    """An environment with a lock that fits its project. The lock may be new, and is then not saved yet."""

    project: Project
    workspace: Workspace = field(repr=False)
    old_lock: EnvironmentLock | None
    lock: EnvironmentLock

    @property
    def changes(self) -> Changes:
        """The old and the new lock for this platform."""
        platform, empty = str(self.workspace.session.platform), PlatformLock(inputs="")
        before = self.old_lock.platforms.get(platform, empty) if self.old_lock else empty
        return Changes(before=before, after=self.lock.platforms[platform])

    def save(self) -> None:
        """Write the lock if it is new, and any edit of the package list.

        The list changes last, so that after a kill the same `add` or `remove` still finds its work to do.
        """
        files = self.workspace.files
        with files.saving_edits():
            if not self.old_lock or self.lock.fields() != self.old_lock.fields():
                write_lock(self.project, self.workspace.spec.name, self.lock)
                files.note_written(self.project.lock_file)


@contextmanager
def open_locked(
    spec: EnvironmentSpec, session: Session, options: SyncOptions, edit: Edit | None = None
) -> Iterator[LockedEnvironment]:
    """Yield an environment with a current lock, and with a scratch folder that lasts as long as the block."""
    # 1. Read the files anew: another process may have changed them while this one waited.
    files = ProjectFiles()
    files.watch(spec.project_file)
    project = read_project(spec.project_file)
    spec = project.environment(spec.name)
    files.watch(project.lock_file)
    old_lock = read_locks(project).get(spec.name)
    if edit:
        edit(spec, files)
    declaration = read_declaration(spec, files)

    # 2. Pin the base.
    image = project.base_of(spec)
    if old_lock and old_lock.base.image == image and not options.update_all:
        base = old_lock.base
    else:
        _require_may_lock(options, project.lock_file, spec, is_missing=not old_lock)
        base = locking.lock_base(image, session, renew=options.update_all)

    # 3. Pin the packages.
    with build_scratch(session) as scratch:
        executor = BuildExecutor(session=session, pull_options=options.pull, scratch=scratch, echo=options.echo)
        workspace = Workspace(spec, declaration, files, base.pinned(spec.name, session.platform), executor)
        own = old_lock.platforms.get(str(session.platform)) if old_lock and not options.update_all else None
        is_current = own is not None and locking.is_current(own, base, session.platform, workspace)
        fits = own is not None and is_current and (find_layer(workspace, own) or locking.fits_base(own, workspace))
        if old_lock and fits and not options.updated:
            lock = old_lock
        else:
            _require_may_lock(options, project.lock_file, spec, is_missing=not own or is_current)
            earlier = None if options.update_all else old_lock
            lock = locking.lock_environment(workspace, base, earlier, options.updated)
        yield LockedEnvironment(project=project, workspace=workspace, old_lock=old_lock, lock=lock)


def _sync(spec: EnvironmentSpec, session: Session, options: SyncOptions, edit: Edit | None) -> Changes:
    with open_locked(spec, session, options, edit) as locked:
        workspace, lock = locked.workspace, locked.changes.after
        spec = workspace.spec

        # 4. Build what the stores and the checkout lack.
        layer = ensure_layer(workspace, lock)
        image = open_local(layer.record.digest, session, options.pull)
        binds = ensure_editables(workspace, lock, image, reinstall=options.reinstall)

        # 5. Write the project's files, and make the result the environment.
        holder = _holder(spec, session)
        image.hold(session, options.pull, holder, f"environment {spec.name} of {spec.root}")
        locked.save()
        record = SyncRecord(digest=layer.record.digest, inputs=workspace.files.hashes, binds=binds)
        try:
            release_all(session, holder, keep=image.digests)
            if session.platform.architecture == host_platform().architecture:
                write_commands(replace(image, environment=spec), binds, session)
        finally:  # last, so that after a kill the next start does the rest; but the environment runs without that
            save_sync_record(spec, record, session)
        return locked.changes


def _require_may_lock(options: SyncOptions, lock_file: Path, spec: EnvironmentSpec, *, is_missing: bool) -> None:
    if options.may_lock is MayLock.NEVER or (options.may_lock is MayLock.IF_MISSING and not is_missing):
        problem = "has nothing for" if is_missing else "no longer fits"
        raise SifmanError(f"{lock_file} {problem} the environment {spec.name}", "sifman lock", code="lock-out-of-date")


@contextmanager
def _taking_turns(
    spec: EnvironmentSpec, session: Session, until: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Hold the project's leases: one in the store, which works in a read-only checkout too, and its lock file's."""
    key, activity = f"syncing-{name_hash(str(spec.project_file))}", f"syncing {spec.root}"
    with session.stores.writable.disk.lease(key, activity, seconds=LONG_WORK_SECONDS, until=until):
        if until():
            yield
            return
        with changing(spec.project_file.with_suffix(".lock"), seconds=LONG_WORK_SECONDS):
            yield


def _holder(spec: EnvironmentSpec, session: Session) -> str:
    """Return the name under which an environment holds its images. Stores record its hash, so it must never change."""
    return f"environment {spec.qualified_name} {session.platform}"
