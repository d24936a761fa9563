"""Who may see an image that needs a login. Every such decision is made here.

An image is *private* if its registry asked for a login and nobody has chosen to share it. A private image goes to
the user's personal store, where only its owner can read it. It reaches a store that others can read only with
`--share`, or when the same image turns out to be available without a login.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import SifmanError
from sifman.base.files import append_range, flush
from sifman.base.log import ignoring, logger
from sifman.store.records import NameRecord
from sifman.store.store import NameLookup, Store, StoredImage
from sifman.store.workspaces import workspace


def can_hold_private_images(root: str) -> bool:
    """Return whether only this user can enter a store, which makes it as good as the personal one."""
    with ignoring(OSError):
        status = os.stat(root)
        return status.st_uid == os.getuid() and not status.st_mode & 0o077
    return False


def may_lend_layers(image: StoredImage, *, to_private_image: bool) -> bool:
    """Return whether a new image may take layers from this one without giving away a private image's content."""
    return to_private_image or not image.record.private


@dataclass(frozen=True)
class Privacy:
    """The rules for private images, among the stores of one user."""

    writable: Store
    """Where images go that are not private."""
    personal: Store
    """Where private images go. It is the writable store if nobody else uses that."""
    common: Sequence[Store]
    """The stores that every user of the writable store can read: that store and the site's."""

    # Where a new image goes.

    def is_private_pull(self, *, needs_login: bool, share: bool) -> bool:
        """Return whether a pulled image is private."""
        return needs_login and not share

    def is_private_build(self, name: str, bases: Iterable[StoredImage], *, share: bool) -> bool:
        """Return whether a built image is private. Its alias belongs in the writable store, so that may refuse it."""
        private = not share and any(base.record.private for base in bases)
        if private and self.personal is not self.writable:
            raise SifmanError(
                f"{name} would put a private image into a shared store",
                "add --share, or use your own store",
                code="private-image",
            )
        return private

    def is_private_repair(self, store: Store, image: StoredImage | None, name: NameRecord | None) -> bool:
        """Return whether a damaged image was private. Its name tells, if its own record is lost."""
        if image:
            return image.record.private
        return store is self.personal and name is not None and name.current.private

    def destination_for(self, *, private: bool) -> Store:
        """Return the store for a new image, and for its name."""
        return self.personal if private else self.writable

    def was_shared(self, name: NameLookup | None) -> bool:
        """Return whether somebody has chosen to share this name although it needs a login. The choice lasts."""
        if not name or not (name.is_alias or name.record.current.private):
            return False
        if self.personal is not self.writable:
            return name.store is self.writable
        images = (store.recorded_image(name.digest) for store in self.common)
        image = next(filter(None, images), None)
        return image is not None and not image.record.private

    def require_same_readers(self, name: NameLookup, new_store: Store) -> None:
        """Refuse to move a shared name to an image that has gone to the personal store."""
        if name.store is self.writable and new_store is not self.writable:
            raise SifmanError(
                f"the new {name.record.name} needs a login, and its name is in a shared store",
                "sifman update --share",
                code="private-image",
            )

    # What shows. Beside another store, the personal one counts only for what could not go there.

    def is_name_visible(self, store: Store, name: NameRecord) -> bool:
        """Return whether a name in this store counts in lookups, in lists and for `rm`."""
        return store in self.common or name.current.private

    def is_image_visible(self, image: StoredImage) -> bool:
        """Return whether an image that has no name is listed."""
        return image.store in self.common or image.record.private

    # Sharing.

    def share(self, image: StoredImage, name: NameLookup | None = None) -> StoredImage:
        """Make an image, and its name if one is given, usable by all readers of the writable store."""
        if image.store is self.writable and image.record.private:
            logger.debug("opening %s to the readers of %s", image.record.digest, self.writable.root)
            image = self.writable.make_shared(image)
        elif image.store is not self.writable and image.store not in self.common:
            image = self._copy_to_writable(image)
        if name and name.store not in self.common:
            self.writable.point(name.record.name, name.record.platform, name.record.current)
        return image

    def for_alias(self, image: StoredImage, name: str) -> StoredImage:
        """Return the image in a store where all who see an alias can read it. A private one is refused."""
        if image.store in self.common:
            return image
        if image.record.private:
            raise SifmanError(
                f"{name} is private, so others could not use the alias", "add --share", code="private-image"
            )
        return self.share(image)

    def _copy_to_writable(self, image: StoredImage) -> StoredImage:
        store = self.writable
        record = replace(image.record, private=False, stored=int(time.time()))
        logger.info("copying %s from %s to %s", record.origin, image.store.root, store.root)
        image.require_sound()
        with workspace(store.disk) as folder:
            store.require_space(f"storing {record.origin}", peak=record.size, final=record.size)
            draft = folder / "draft.sif"
            with open(image.path, "rb") as original, open(draft, "xb") as copy:
                append_range(copy, original, 0, os.fstat(original.fileno()).st_size)
                flush(copy)
            return store.add(draft, record)
