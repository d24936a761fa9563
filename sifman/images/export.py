"""A pull that also leaves a copy of the SIF outside the store."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import replacing
from sifman.images.environments import refuse_package_layer
from sifman.images.local import LocalImage
from sifman.images.pull import PullOptions, pull_image
from sifman.images.session import Session
from sifman.sif.assembly import export, has_hidden_files
from sifman.store.layout import IMAGES
from sifman.store.store import StoredImage


def pull_and_export(
    image: str, output: str | os.PathLike[str], session: Session, options: PullOptions
) -> tuple[StoredImage, str | None]:
    """Do as `pull_image` does, and write a copy to `output`, without the files that upper layers hide."""
    target = writable_path(output, session)  # before the download, which may take minutes
    stored, name = pull_image(image, session, options)
    refuse_package_layer(stored, image)
    write_copy(stored, target)
    return stored, name


def write_copy(image: StoredImage, target: Path) -> None:
    """Write a stored image to a file, without the files that upper layers hide."""
    with wrap_os_error(f"write {target}"), replacing(target, mode=0o700 if image.record.private else 0o777) as copy:
        export(image.path, copy, converted=image.record.is_written_by_sifman)


def must_be_rewritten(image: LocalImage) -> bool:
    """Return whether the SIF still holds files that an upper layer deleted.

    They may be secrets, so such an image leaves the store only as a rewritten copy.
    """
    return bool(image.stored and image.stored.record.is_written_by_sifman and has_hidden_files(image.container.path))


def writable_path(output: str | os.PathLike[str], session: Session) -> Path:
    """Return the real path of a file for a copy, or raise an error if no copy can be written there."""

    def refusal(cause: str, hint: str | None = None) -> SifmanError:
        return SifmanError(f"cannot write the copy to {output}: {cause}", hint, code="unusable-output")

    target = Path(os.path.realpath(output))
    if os.path.isdir(target):
        raise refusal("it is a folder", "give a file name")
    if os.path.exists(target) and not os.path.isfile(target):
        raise refusal("it is not a regular file", "give a file name")
    if any(Path(os.path.realpath(store.root), IMAGES) in target.parents for store in session.stores.all):
        raise refusal("it would be inside a stored image")
    if not os.path.isdir(target.parent):
        raise refusal(f"{target.parent} is not a folder")
    if not os.access(target.parent, os.W_OK):
        raise refusal(f"{target.parent} is not writable")
    return target
