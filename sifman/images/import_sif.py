"""Adopting SIF and .simg files that people have kept by hand, as copies, as hard links, or by moving them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.log import logger
from sifman.base.oci import Progress
from sifman.base.platform import Platform
from sifman.base.reference import Reference
from sifman.images.aliases import point_alias, warn_if_others_are_affected
from sifman.images.import_link import add_link, is_unchanged
from sifman.images.import_names import ImportNames, names_for
from sifman.images.ingest import add_file
from sifman.images.resolve import resolve_reference, stored_digest
from sifman.images.resolved import lookup_of
from sifman.images.session import Session
from sifman.sif.reader import open_image
from sifman.store.layout import IMAGES, is_store, name_hash
from sifman.store.records import HistoryEntry
from sifman.store.store import StoredImage


@dataclass(frozen=True)
class ImportOptions:
    """How to import a file."""

    transfer: Literal["copy", "link", "move"] = "copy"
    name: str | None = None
    """The user's choice of an alias, or of a name in a registry."""
    registry_name: bool = False
    """Whether a SIF that was pulled gets the name that it was pulled as."""
    folder: Path | None = None
    """The folder in which the file was found, if the user has named that and not the file."""


@dataclass(frozen=True)
class ImportPlan:
    """A file that is known to be an image, and what is to become of it."""

    file: Path
    names: ImportNames
    transfer: str
    platform: Platform


@dataclass(frozen=True)
class Imported:
    """An imported image, with its alias."""

    image: StoredImage
    alias: str
    name: str
    """Its name in a registry if it has got one, and otherwise the alias."""


def plan_import(file: Path, session: Session, options: ImportOptions) -> ImportPlan:
    """Return the plan for a file, or raise an error if it is no image. Nothing is changed."""
    if not os.path.isfile(file):
        problem = "is not a file" if os.path.exists(file) else "does not exist"
        raise NotFoundError(f"{file} {problem}", code="no-such-file")
    path = Path(os.path.abspath(file))
    architecture = open_image(path).architecture
    if options.transfer == "move" and _lies_in_a_store(path):
        raise SifmanError(f"{file} belongs to a store, so it cannot be moved", "leave out --move", code="image-held")
    return ImportPlan(
        file=path,
        names=names_for(file, folder=options.folder, name=options.name, from_file=options.registry_name),
        transfer=options.transfer,
        platform=Platform(architecture) if architecture else session.platform,
    )


def import_file(file: Path, session: Session, progress: Progress, options: ImportOptions | None = None) -> Imported:
    """Put an image file into the store under an alias. The alias holds it, because nothing could fetch it again.

    A moved file is removed last, so that a kill at any moment leaves it in at least one place.
    """
    plan = plan_import(file, session, options or ImportOptions())
    session, alias, reference = session.for_platform(plan.platform), plan.names.alias, plan.names.reference
    with wrap_os_error(f"read {file}"), open(file, "rb") as stream:
        hashed = os.fstat(stream.fileno())
        digest = f"sha256:{sha256_of(stream, 0, hashed.st_size)}"

    image = _store_under_alias(plan, hashed, digest, session, progress)
    has_reference = reference is not None and _point_reference(reference, plan.names, digest, session)
    if plan.transfer == "move":
        if not is_unchanged(file, hashed):
            raise _changed_meanwhile(file)
        with wrap_os_error(f"remove {file}, which is {alias} now"):
            file.unlink()
    return Imported(image=image, alias=alias, name=str(reference) if has_reference else alias)


def _store_under_alias(
    plan: ImportPlan, hashed: os.stat_result, digest: str, session: Session, progress: Progress
) -> StoredImage:
    """Return the file as a stored image that its alias points at. `hashed` is its status before `digest` was taken."""
    stores, alias = session.stores, plan.names.alias
    # Two files of one name must not both find the alias free.
    with stores.writable.disk.lease(f"importing-{name_hash(alias)}", f"importing {alias}", seconds=LONG_WORK_SECONDS):
        taken = stores.alias(alias, str(session.platform))
        if taken and not plan.names.is_alias_chosen and taken.digest != digest:
            raise SifmanError(
                f"{alias} is another image already",
                f"--name NAME; or --name {alias}, to replace it",
                code="name-taken",
            )
        image = _stored_already(plan, digest, session)
        if image and taken and taken.digest == digest and taken.store is stores.writable:
            return image
        image = image or _add(plan, hashed, digest, session, progress)
        if image.record.digest != digest or not is_unchanged(plan.file, hashed):
            raise _changed_meanwhile(plan.file)
        point_alias(alias, image, "", session, "import")
    return image


def _stored_already(plan: ImportPlan, digest: str, session: Session) -> StoredImage | None:
    """Return a stored copy of the file. One that is to be the only copy must be sound, and in the user's own store."""
    if plan.transfer != "move":
        return next(filter(None, (store.use(digest, "found") for store in session.stores.common)), None)
    image = session.stores.writable.use(digest, "found")
    return image if image and not image.damage(thorough=True) else None


def _add(plan: ImportPlan, hashed: os.stat_result, digest: str, session: Session, progress: Progress) -> StoredImage:
    store = session.stores.writable
    # Moving a symbolic link removes only that, so the file behind it must keep its mode.
    may_link = plan.transfer == "link" or (plan.transfer == "move" and not plan.file.is_symlink())
    linked = add_link(store, plan.file, hashed, digest.removeprefix("sha256:"), session) if may_link else None
    return linked or add_file(store, plan.file, session, progress)


def _point_reference(reference: Reference, names: ImportNames, digest: str, session: Session) -> bool:
    """Give an imported image its name in a registry, and return True. Return False if another image keeps that."""
    store, name, platform = session.stores.writable, str(reference), str(session.platform)
    resolved = resolve_reference(reference, session)
    if resolved.digest not in (None, digest):
        if not names.is_reference_chosen:
            logger.warning("%s is another image already, which keeps that name", name)
            return False
        warn_if_others_are_affected(store, name)
    if names.registry_digest and not stored_digest(names.registry_digest, session):
        store.record_index(names.registry_digest, platform, digest)  # so a pull that finds this digest ends here
    entry = HistoryEntry(digest=digest, resolved=names.registry_digest or digest, action="import")
    old = lookup_of(resolved)
    store.point(name, platform, entry, old.record.history if old else ())
    return True


def _lies_in_a_store(file: Path) -> bool:
    images = Path(os.path.realpath(file.parent)).parent
    return images.name == IMAGES and is_store(images.parent)


def _changed_meanwhile(file: Path) -> SifmanError:
    return SifmanError(
        f"{file} changed while it was imported", "the command again, once the file is whole", code="file-changed"
    )
