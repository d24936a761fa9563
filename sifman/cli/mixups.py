"""Some verbs are for images and a similar one for a project's packages. An error of one points to the other."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from packaging.utils import canonicalize_name

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.project import find_project
from sifman.environments.lock import read_locks
from sifman.images.listing import require_stored
from sifman.images.session import Session


@contextmanager
def if_packages_are_meant(names: Sequence[str], *, suggest: str) -> Iterator[None]:
    """Make the error for a missing image suggest another verb, if the names are those of the project's packages."""
    try:
        yield
    except SifmanError as error:
        if error.code == "not-stored" and _are_locked_packages(names):
            error.hint = f"sifman {suggest} {shlex.join(names)}, for your project's packages"
        raise


@contextmanager
def if_images_are_meant(names: Sequence[str], session: Session, *, suggest: str) -> Iterator[None]:
    """Make an error about packages suggest another verb, if the names are those of stored images."""
    try:
        yield
    except SifmanError as error:
        if not _are_locked_packages(names) and _are_stored_images(names, session):
            error.hint = f"sifman {suggest} {shlex.join(names)}, for images in the store"
        raise


def _are_locked_packages(names: Sequence[str]) -> bool:
    with ignoring(SifmanError):
        if project := find_project():
            locks = [lock for environment in read_locks(project).values() for lock in environment.platforms.values()]
            packages = {canonicalize_name(package) for lock in locks for package in (*lock.versions, *lock.kept)}
            return packages.issuperset(map(canonicalize_name, names))
    return False


def _are_stored_images(names: Sequence[str], session: Session) -> bool:
    with ignoring(SifmanError):
        return all(require_stored(name, session) for name in names)
    return False
