"""Opening a store to a group or to everybody, with all that is in it already."""

from __future__ import annotations

import grp
import os
import stat
from contextlib import suppress
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.text import excerpt, format_count
from sifman.store.disk import Disk
from sifman.store.layout import CONTENTS, FOLDERS, IMAGES, MARKER, SIF, STEPS, SURVEY, TMP, digest_in
from sifman.store.store import Store

_GROUP_WRITES = stat.S_ISGID | stat.S_IRWXG
_EVERYBODY_READS = stat.S_IRGRP | stat.S_IXGRP | stat.S_IROTH | stat.S_IXOTH
_LIST_GROUPS = "id -Gn, which lists your groups"


def create_with_permissions(store: Store, *, group: str | None, site: bool) -> None:
    """Make the store if need be, and let the Unix `group` read and write it. With `site`, everybody may read it."""
    root = store.root
    gid = None if group is None else _group_id(group)
    with wrap_os_error(f"set up {root}"):
        _refuse_other_files(root)
        new_parents = [path for path in root.parents if not path.exists()]
        store.disk.create()
        if gid is not None or site:
            for parent in new_parents:
                parent.chmod(parent.stat().st_mode | _EVERYBODY_READS)
            _open_root(store.disk, gid, is_public=site or store.config.site)
        _spread_permissions(store)


def warn_of_closed_parent(root: Path) -> None:
    """Warn if a folder above the store shuts out some of the users whom the store itself lets in."""
    store_status = root.stat()
    if not store_status.st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        return
    is_for_group_only = not store_status.st_mode & stat.S_IXOTH
    for parent in Path(os.path.realpath(root)).parents:
        status = parent.stat()
        if status.st_mode & stat.S_IXOTH:
            continue
        if is_for_group_only and status.st_gid == store_status.st_gid and status.st_mode & stat.S_IXGRP:
            continue
        logger.warning("others may not be able to reach the store: %s has mode %o", parent, status.st_mode & 0o777)
        return


def _group_id(name: str) -> int:
    """Return the number of a group, given by name or by number, to which this user can give files."""
    try:
        group = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, ValueError, OverflowError):
        raise SifmanError(f"there is no group '{excerpt(name)}'", _LIST_GROUPS, code="no-such-group") from None
    if os.geteuid() != 0 and group.gr_gid not in (os.getegid(), *os.getgroups()):
        raise SifmanError(f"you are not in the group {name}", _LIST_GROUPS, code="group-unusable")
    return group.gr_gid


def _refuse_other_files(root: Path) -> None:
    """Raise an error if the folder is no store yet, and holds anything that is not part of one."""
    if not root.exists() or (root / MARKER).exists():
        return
    if set(os.listdir(root)) - {*FOLDERS, "lost+found"}:
        raise SifmanError(
            f"{root} holds other files, whose access this would change",
            str(root / "sifman"),
            code="folder-not-empty",
        )


def _open_root(disk: Disk, gid: int | None, *, is_public: bool) -> None:
    """Set the group and the mode of the store's own folder, from which all that is in it takes its permissions."""
    root = disk.root
    if gid is not None:
        os.chown(root, -1, gid)
    is_for_group = gid is not None or disk.is_shared
    mode = stat.S_IRWXU | (root.stat().st_mode & stat.S_ISGID)
    if is_for_group:
        mode |= _GROUP_WRITES
    if is_public:
        mode |= _EVERYBODY_READS
    root.chmod(mode)
    new_mode = stat.S_IMODE(root.stat().st_mode)
    logger.debug("asked for mode %o on %s, and it has %o", mode, root, new_mode)
    if is_for_group and new_mode & _GROUP_WRITES != _GROUP_WRITES:
        raise SifmanError(f"the file system of {root} does not let a group write to it", code="group-unusable")


def _spread_permissions(store: Store) -> None:
    """Give what is in the store already the permissions of its folder. Private images stay private."""
    gid = store.root.stat().st_gid
    refusals = []
    for path in _paths_to_open(store):
        try:
            with suppress(FileNotFoundError):  # the survey is optional, and others may be removing files
                _match_permissions(path, store.disk, gid)
        except PermissionError as error:
            refusals.append(error)
    if refusals:
        logger.debug("the first refused change of permissions: %s", refusals[0])
        logger.warning(
            "%s of other users keep their permissions; their owners can run this too",
            format_count(len(refusals), "file"),
        )


def _paths_to_open(store: Store) -> list[Path]:
    """Return the store's folders and files, without private or unreadable images, steps and writers' own files."""
    root = store.root
    paths = [root / name for name in (*FOLDERS, SURVEY)]
    for name in FOLDERS:
        if name not in (TMP, IMAGES, CONTENTS, STEPS):
            paths.extend((root / name).iterdir())
    for folder in (root / IMAGES).iterdir():
        image = store.recorded_image(digest_in(folder.name) or "")
        if image and not image.record.private:
            paths.append(folder)
            paths.extend(folder.iterdir())
            paths.extend((root / CONTENTS).glob(f"{folder.name}.*"))
    return paths


def _match_permissions(path: Path, disk: Disk, gid: int) -> None:
    """Give one file or folder the mode, and in a group's store the group, that it would get if it were new."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return
    mode = disk.folder_mode if stat.S_ISDIR(status.st_mode) else disk.file_mode
    if path.name.endswith(Path(SIF).suffix):
        mode &= 0o444
    if status.st_gid != gid and disk.is_shared:
        os.chown(path, -1, gid, follow_symlinks=False)
    if stat.S_IMODE(path.lstat().st_mode) != mode:
        path.chmod(mode)
