"""Setting up a store for a group or a site, and showing the stores in use."""

from __future__ import annotations

import grp
import os
import stat
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.text import excerpt, format_count
from sifman.images.session import Session
from sifman.store.layout import FOLDERS, FORMAT, IMAGES, MARKER, SIF, SURVEY, TMP, digest_in
from sifman.store.store import Store


@dataclass(frozen=True)
class Summary:
    path: Path
    kind: str
    writable: bool
    images: int
    size: int
    quota: int | None
    grace: int


def summaries(session: Session) -> list[Summary]:
    stores = session.stores
    return [_summary(store, store not in stores.sites) for store in stores.all]


def init_store(
    folder: str, *, group: str | None, site: bool, quota: int | None, grace: int | None, reuse: bool | None
) -> Summary:
    """Make a store, or change one. What is not given stays as it is."""
    root = Path(os.path.abspath(folder))
    store, gid = Store(root), None if group is None else _group(group)
    with wrap_os_error(f"set up {root}"):
        if root.exists() and not (root / MARKER).exists() and set(os.listdir(root)) - {*FOLDERS, "lost+found"}:
            raise SifmanError(
                f"{root} holds other files, whose access this would change",
                f"{root / 'sifman'}",
                code="folder-not-empty",
            )
        missing = [path for path in root.parents if not path.exists()]
        store.disk.create()
        if gid is not None or site:
            for parent in missing:
                parent.chmod(parent.stat().st_mode | 0o055)
            public = site or store.config.site
            if gid is not None:
                os.chown(root, -1, gid)
            writers = 0o2070 if gid is not None or store.disk.is_shared else 0
            root.chmod(root.stat().st_mode & stat.S_ISGID | 0o700 | writers | (0o055 if public else 0))
            if root.stat().st_mode & writers != writers:
                raise SifmanError(f"the file system of {root} does not let a group write to it", code="group-unusable")
        _spread_permissions(store)
    changes: dict[str, Any] = {"site": site or None, "quota": quota, "grace": grace, "reuse": reuse}
    with store.disk.changing(MARKER, "rules", "changing the store's rules"):
        rules = replace(Store(root).config, **{key: value for key, value in changes.items() if value is not None})
        store.disk.write(MARKER, {"format": FORMAT, **asdict(rules)})
    _note_closed_parents(root)
    return _summary(Store(root), writable=True)


def _group(name: str) -> int:
    try:
        gid = grp.getgrgid(int(name)).gr_gid if name.isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError, OverflowError):
        raise SifmanError(
            f"there is no group '{excerpt(name)}'", "id -Gn, which lists your groups", code="no-such-group"
        ) from None
    if os.geteuid() != 0 and gid not in (os.getegid(), *os.getgroups()):
        raise SifmanError(f"you are not in the group {name}", "id -Gn, which lists your groups", code="group-unusable")
    return gid


def _spread_permissions(store: Store) -> None:
    """Give what is in the store already the permissions of its folder. Private images stay private."""
    root, disk = store.root, store.disk
    gid, closed = root.stat().st_gid, 0
    paths = [root / name for name in (*FOLDERS, SURVEY)]
    paths += [path for name in FOLDERS if name != TMP for path in (root / name).iterdir()]
    for folder in (root / IMAGES).iterdir():
        image = store.recorded_image(digest_in(folder.name) or "")
        if image and not image.record.private:
            paths += folder.iterdir()
        else:
            paths.remove(folder)
    for path in paths:
        with suppress(FileNotFoundError):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                continue
            mode = disk.folder_mode if stat.S_ISDIR(status.st_mode) else disk.file_mode
            mode &= 0o444 if path.name == SIF else 0o7777
            try:
                if status.st_gid != gid and disk.is_shared:
                    os.chown(path, -1, gid, follow_symlinks=False)
                if stat.S_IMODE(path.lstat().st_mode) != mode:
                    path.chmod(mode)
            except PermissionError:
                closed += 1
    if closed:
        logger.warning(
            "%s of other users keep their permissions; their owners can run this too", format_count(closed, "file")
        )


def _note_closed_parents(root: Path) -> None:
    own = root.stat()
    for parent in Path(os.path.realpath(root)).parents:
        status = parent.stat()
        for_group = status.st_gid == own.st_gid and status.st_mode & 0o010 and not own.st_mode & 0o001
        if own.st_mode & 0o011 and not status.st_mode & 0o001 and not for_group:
            logger.warning("others may not be able to reach the store: %s has mode %o", parent, status.st_mode & 0o777)
            return


def _summary(store: Store, writable: bool) -> Summary:
    kind = "site" if store.config.site else "group" if store.disk.is_shared else "personal"
    rules = store.config
    return Summary(store.root, kind, writable, len(store.digests()), store.size(), rules.quota or None, rules.grace)
