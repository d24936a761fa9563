"""Holding an image for as long as a link in some folder points to it, under whatever name.

A workflow engine renames the link that it gets, and never says when it is done with it. So a clean-up looks.
"""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.images.session import Session
from sifman.store.layout import digest_of_sif
from sifman.store.store import StoredImage


def hold_while_linked(image: StoredImage, folder: str, session: Session) -> None:
    """Hold an image until no link in the folder points to it. An image in a site's store cannot be held."""
    if image.store not in session.stores.sites:
        folder = os.path.realpath(folder)
        image.store.holds.add(image.record.digest, f"links {folder}", f"a link in {folder}", links_in=folder)


def release_unlinked(session: Session) -> None:
    """Release the holds whose folders are gone, or have no link to their image any more."""
    for store in session.stores.own:
        for digest, holds_by_file in store.holds.all().items():
            for file, hold in holds_by_file.items():
                if hold.links_in and not _may_link_to(hold.links_in, digest):
                    logger.debug("no link in %s points to %s any more", hold.links_in, digest)
                    with ignoring(SifmanError):
                        store.disk.remove(file)


def linked_digest(path: Path) -> str | None:
    """Return the digest of the image that a link into a store points to, even if that is gone, or else None."""
    return digest_of_sif(path.readlink()) if path.is_symlink() else None


def _may_link_to(folder: str, digest: str) -> bool:
    """Return False only if the folder surely has no link to the image. A listing can miss a link that is renamed."""
    try:
        changed = os.stat(folder).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        logger.debug("the links in %s cannot be looked at: %s", folder, error)
        return True
    with ignoring(OSError):
        has_link = any(linked_digest(path) == digest for path in Path(folder).iterdir())
        return has_link or os.stat(folder).st_mtime_ns != changed
    return True
