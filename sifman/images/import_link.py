"""Putting an image file into a store as a hard link, which takes no space.

Both names of such a file have one content, one owner and one mode. So the original loses its write permission, and a
file is linked only if that is all that has to change.
"""

from __future__ import annotations

import os
import stat
from pathlib import Path

from sifman.base.files import set_mode
from sifman.base.log import ignoring, logger
from sifman.images.contents import record_new_image
from sifman.images.ingest import record_of_file
from sifman.images.session import Session
from sifman.store.store import Store, StoredImage
from sifman.store.workspaces import workspace

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def add_link(store: Store, file: Path, hashed: os.stat_result, sha256: str, session: Session) -> StoredImage | None:
    """Commit a hard link to a file, or return None after saying why it must be copied.

    `hashed` is the status that the file had before `sha256` was taken of it.
    """
    with workspace(store.disk) as folder:
        draft = folder / "draft.sif"
        # Its links are counted anew, because the workspace has just removed any that a killed import left.
        obstacle = _obstacle(file.stat(), store) or _link(file, draft, hashed)
        if obstacle:
            logger.warning("%s is copied, because %s", file, obstacle)
            return None
        store.require_space(f"storing {file}", peak=0, final=hashed.st_size)
        record = record_of_file(draft, sha256, str(file), session.platform)
        mode = stat.S_IMODE(hashed.st_mode)
        try:
            image = store.add(draft, record, sif_mode=mode & ~_WRITE_BITS)
        except BaseException:
            with ignoring(OSError):
                set_mode(file, mode)
            raise
    return record_new_image(image, session)


def is_unchanged(path: Path, before: os.stat_result) -> bool:
    """Return whether a path still is the same file, and nobody has written to it."""
    with ignoring(OSError):
        now = path.stat()
        return os.path.samestat(now, before) and (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    return False


def _obstacle(status: os.stat_result, store: Store) -> str | None:
    """Return why a file with this status cannot be the store's SIF, if there is a reason."""
    if status.st_uid != os.geteuid():
        return "it belongs to another user, who could change it"
    if status.st_nlink > 1 and status.st_mode & _WRITE_BITS:
        return "it has other hard links, which would become read-only too"
    readers = store.disk.file_mode
    serves_group = status.st_mode & stat.S_IRGRP and status.st_gid == store.root.stat().st_gid
    shuts_out_readers = readers & stat.S_IROTH or (readers & stat.S_IRGRP and not serves_group)
    if shuts_out_readers and not status.st_mode & stat.S_IROTH:
        return "not all of the store's readers can read it"
    return None


def _link(file: Path, draft: Path, hashed: os.stat_result) -> str | None:
    """Make the link, or return why that has failed."""
    try:
        os.link(os.path.realpath(file), draft)
    except OSError as error:
        is_elsewhere = draft.parent.stat().st_dev != hashed.st_dev
        return "the store is on another file system" if is_elsewhere else f"it cannot be linked: {error.strerror}"
    return None if is_unchanged(draft, hashed) else "it has just changed"
