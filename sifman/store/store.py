"""A store: immutable images, and names that point at them. Reading takes no lock and needs no write.

A use of an image and its removal may race, on different nodes. So a user first marks the image as used and then looks
for a removal's lease, while a remover first takes that lease and then looks at the marks. One of them sees the other.
"""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from sifman._launcher.files import refresh
from sifman.base import client_cache, leases
from sifman.base.errors import SifmanError, StoreError
from sifman.base.files import discard_tree, flush_folder, replacing, set_mode, write_json
from sifman.base.log import ignoring, logger
from sifman.base.oci import short_digest
from sifman.base.process_id import owner_token
from sifman.base.text import format_size
from sifman.store.build_cache import BuildCache
from sifman.store.contents import ContentsRecords
from sifman.store.damage import find_damage
from sifman.store.disk import Disk
from sifman.store.holds import Holds, alias_holder
from sifman.store.layout import (
    ALIASES,
    IMAGES,
    NAMES,
    RECORD,
    SIF,
    digest_in,
    folder_of,
    index_file,
    marker_file,
    record_file,
)
from sifman.store.names import Names
from sifman.store.records import HistoryEntry, ImageRecord, NameRecord, StoreConfig, read_index
from sifman.store.signatures import Signatures
from sifman.store.withdrawals import Withdrawals

Use = Literal["found", "started", "unnamed"]
"""The kinds of use that a store marks. Each is the ending of a marker's file name, and a field of `Uses`."""

_NANOSECONDS = 1e9


class Uses(NamedTuple):
    """When an image was last used in each way, as Unix times. 0 means never."""

    found: float = 0
    """When its path was last handed out."""
    started: float = 0
    """When a container was last started from it."""
    unnamed: float = 0
    """When a name last stopped pointing at it."""


@dataclass(frozen=True)
class StoredImage:
    """An image in a store: the path of its SIF, and its record."""

    path: Path
    record: ImageRecord
    store: Store = field(compare=False)

    def damage(self, *, thorough: bool = False) -> str | None:
        """Return what is wrong with the SIF, or None if it is sound. A `thorough` check reads every byte."""
        return find_damage(self.path, self.record, thorough=thorough)

    def require_sound(self) -> None:
        """Raise an error unless every byte of the SIF matches the record."""
        if damage := self.damage(thorough=True):
            raise SifmanError(f"{self.path} {damage}", "sifman verify --repair", code="damaged-image")


@dataclass(frozen=True)
class NameLookup:
    """A name or an alias, with the store that records it."""

    store: Store
    record: NameRecord
    is_alias: bool = False

    @property
    def digest(self) -> str:
        """The image that the name points at now."""
        return self.record.current.digest


class Store:
    """One folder of images, with their names, aliases, holds and use markers. It is made by the first write."""

    def __init__(self, root: Path, *, site: bool = False, is_reachable: bool = True) -> None:
        """Open the store. With `site`, it counts as a site's store whatever its configuration says.

        Unless it `is_reachable`, its configuration is not read, and a write fails with the cause.
        """
        self.root = root
        self.disk = Disk(root)
        config = self.disk.read_config() if is_reachable else StoreConfig()
        self.config = replace(config, site=config.site or site)
        self.holds = Holds(self.disk)
        self.signatures = Signatures(self.disk)
        self.withdrawals = Withdrawals(self.disk)
        self.contents = ContentsRecords(self.disk)
        self.build_cache = BuildCache(self.disk)
        self.names = Names(self.disk, NAMES, on_unname=self._mark_unnamed)
        self.aliases = Names(self.disk, ALIASES, on_unname=self._mark_unnamed)
        if logger.isEnabledFor(logging.DEBUG):  # or every start would pay for the stat
            access = _describe_access(root) if is_reachable else "out of reach"
            logger.debug("looking at the store %s (%s), with %s", root, access, self.config)

    # Names.

    def names_and_aliases(self) -> list[NameLookup]:
        """Return all of the store's names, and then its aliases, for every platform."""
        names = [NameLookup(self, record) for record in self.names.all()]
        return names + [NameLookup(self, record, is_alias=True) for record in self.aliases.all()]

    def point(
        self,
        name: str,
        platform: str,
        entry: HistoryEntry,
        earlier: Sequence[HistoryEntry] = (),
        *,
        alias: bool = False,
    ) -> None:
        """Point a name or an alias at the image of `entry`, under the name's lease.

        `earlier` is the history that the name has in another store.
        """
        if not alias:
            with self.names.changing(name, platform):
                self.names.point(name, platform, entry, earlier)
            return
        holder = alias_holder(name, platform)
        with self.aliases.changing(name, platform):
            # The new image is held first, so that a kill leaves one hold too many, and never one too few.
            self.holds.add(entry.digest, holder, f"alias {name}")
            self.aliases.point(name, platform, entry, earlier)
            self.holds.release_all(holder, keep={entry.digest})

    def remove_name(self, record: NameRecord, *, alias: bool = False) -> None:
        """Remove a name or an alias, unless somebody has pointed it at another image since `record` was read."""
        names = self.aliases if alias else self.names
        with names.changing(record.name, record.platform):
            latest = names.get(record.name, record.platform)
            if latest and latest.current.digest != record.current.digest:
                logger.debug("%s stays, because it has just been pointed at %s", record.name, latest.current.digest)
                return
            names.remove(record)
            if alias:
                self.holds.release_all(alias_holder(record.name, record.platform))

    def indexed_digest(self, index: str, platform: str) -> str | None:
        """Return the digest of the image that `index` stands for on a platform, if that is recorded.

        `index` is the digest of a registry's index, a build key, an archive's stamp, or the hash of a pushed SIF.
        """
        return self.disk.record(index_file(index, platform), read_index)

    def record_index(self, index: str, platform: str, digest: str) -> None:
        """Record which image `index` stands for on a platform, unless that is known already."""
        if index != digest and self.indexed_digest(index, platform) != digest:
            self.disk.write(index_file(index, platform), {"digest": digest})

    # Finding images.

    def digests(self, start: str = "") -> list[str]:
        """Return the sorted digests of the images whose hex digits begin with `start`."""
        return [digest for entry in self.disk.entries(IMAGES, f"sha256-{start}") if (digest := digest_in(entry))]

    def path(self, digest: str) -> Path:
        """Return the path of an image's SIF, which need not exist."""
        return Path(f"{self.root}/{IMAGES}/{folder_of(digest)}/{SIF}")

    def file_identity(self, digest: str) -> int | str:
        """Return what two images have in common if the SIF of one is a hard link to that of the other."""
        with ignoring(OSError):
            return self.path(digest).stat().st_ino
        return digest

    def has_folder(self, digest: str) -> bool:
        """Return whether the image's folder is there, whatever the state of its files."""
        return client_cache.exists(self.path(digest).parent)

    def recorded_image(self, digest: str) -> StoredImage | None:
        """Return the image if it has a sound record, whatever the state of its SIF."""
        record = self.disk.record(record_file(digest), ImageRecord.read)
        if not record or record.digest != digest:
            return None
        return StoredImage(path=self.path(digest), record=record, store=self)

    def recorded_images(self) -> list[StoredImage]:
        """Return all images that have a sound record, in the order of their digests."""
        return list(filter(None, map(self.recorded_image, self.digests())))

    def image(self, digest: str) -> StoredImage | None:
        """Return the image if it is there and passes the cheap check. A damaged one gets one warning."""
        image = self.recorded_image(digest)
        if not image:
            return None
        damage = image.damage()
        if not damage:
            return image
        if (latest := self.recorded_image(digest)) and latest != image:  # it has been signed since its record was read
            return self.image(digest)
        # Without its folder, the image has only been removed since its record was read.
        if image.path.parent.exists() and str(image.path) not in self.disk.damaged:
            logger.warning("%s %s", image.path, damage)
            self.disk.damaged[str(image.path)] = damage
        return None

    # Uses.

    def use(self, digest: str, use: Use) -> StoredImage | None:
        """Mark an image as used, and return it if it is sound and no removal has just taken it."""
        if not self.has_folder(digest):
            return None
        self.mark_use(digest, use)
        self.await_removal(digest)
        return self.image(digest)

    def mark_use(self, digest: str, use: Use) -> None:
        """Set one of an image's use markers to the present time, if the store can be written to."""
        marker = self.marker(digest, use)
        with ignoring(OSError):  # a read-only or full store still serves
            try:
                os.utime(marker)
            except (FileNotFoundError, PermissionError):  # it is the first use, or the marker is closed to this user
                self.disk.create()
                with replacing(marker, via=self.disk.tmp, mode=self.disk.file_mode, exact=True):
                    pass

    def marker(self, digest: str, use: str) -> Path:
        """Return the path of one of an image's use markers, which need not exist."""
        return self.root / marker_file(digest, use)

    def uses(self, digest: str, *, fresh: bool = False) -> Uses:
        """Return when the image was last used. Unless `fresh`, a network file system may be a minute out of date."""
        return Uses(
            found=self._marker_time(digest, "found", fresh=fresh),
            started=self._marker_time(digest, "started", fresh=fresh),
            unnamed=self._marker_time(digest, "unnamed", fresh=fresh),
        )

    # Adding images.

    def size(self) -> int:
        """Return the bytes that all images take together, according to their records. A shared file counts once."""
        sizes = {self.file_identity(image.record.digest): image.record.size for image in self.recorded_images()}
        return sum(sizes.values())

    def require_space(self, purpose: str, *, peak: int, final: int) -> None:
        """Raise an error unless the quota allows `final` more bytes, and the file system has `peak` bytes free.

        `purpose` starts the error's message, as in "pulling IMAGE".
        """
        self._require_quota(purpose, final)
        self.disk.require_free_space(purpose, peak)

    def add(self, sif: Path, record: ImageRecord, *, sif_mode: int | None = None) -> StoredImage:
        """Commit a flushed SIF from a workspace by one rename, and return the stored image.

        If the store has that image already, its copy stands, unless it is damaged. A `sif_mode` takes the place of
        the store's own, for a file that has another name outside.
        """
        workspace = sif.parent
        draft = self.disk.new_folder(workspace / "image")
        target = self.path(record.digest).parent
        sif.rename(draft / SIF)
        self._write_record_and_modes(draft, record, sif_mode)
        self.await_removal(record.digest)
        while not _rename_unless_taken(draft, target):
            refresh(target)
            rival = self.recorded_image(record.digest)
            damage = rival.damage(thorough=True) if rival else "has no sound record"
            if rival and not damage:
                logger.debug("another writer has committed %s first, and that copy stands", target)
                return rival
            logger.debug("replacing %s, which %s", target, damage)
            with suppress(FileNotFoundError):  # another writer may have moved it away first
                target.rename(workspace / owner_token("damaged-"))
        flush_folder(target.parent)
        logger.debug("committed %s: %d bytes, private: %s", target, record.size, record.private)
        return StoredImage(path=target / SIF, record=record, store=self)

    def make_shared(self, image: StoredImage) -> StoredImage:
        """Make a private image as readable as the store, and return it with its new record."""
        record = replace(image.record, private=False)
        with self.disk.writing():
            self._write_record_and_modes(image.path.parent, record)
        self.contents.remove(folder_of(record.digest))  # they are private too, and the next reader makes them anew
        return replace(image, record=record)

    # Removing images.

    def removing(self, digest: str) -> AbstractContextManager[None]:
        """Return the lease under which to take a last look at an image's uses and holds, and to remove it."""
        return self.disk.lease(_removing_key(digest), f"removing {short_digest(digest)}")

    def await_removal(self, digest: str) -> None:
        """Wait for anybody who is removing the image, or deciding whether to."""
        leases.await_release(self.removal_lease_folder(digest), f"removing {short_digest(digest)}")

    def removal_lease_folder(self, digest: str) -> Path:
        """Return the folder that exists while somebody holds the image's `removing` lease."""
        return self.disk.lease_folder(_removing_key(digest))

    def sparing(self, digest: str) -> AbstractContextManager[None]:
        """Return the lease during which a clean-up leaves the image alone, even if it is stored only meanwhile."""
        activity = f"pulling {short_digest(digest)} again"
        return self.disk.lease(_sparing_key(digest), activity, seconds=leases.LONG_WORK_SECONDS)

    def is_spared(self, digest: str) -> bool:
        """Return whether somebody holds the image's `sparing` lease."""
        return leases.is_leased(self.disk.lease_folder(_sparing_key(digest)))

    def remove_image(self, digest: str) -> None:
        """Remove an image's folder, contents and use markers, but not its names. The caller holds `removing`."""
        # It takes one rename and no new folder, so that it works on a full disk.
        trash = self.disk.tmp / owner_token()
        with self.disk.writing():
            self.disk.tmp.mkdir(exist_ok=True)
            with ignoring(FileNotFoundError):
                self.path(digest).parent.rename(trash)
                logger.debug("removed the image %s from %s", digest, self.root)
            discard_tree(trash)
        self.contents.remove(folder_of(digest))
        # The markers go now, because once the lease is released they may be those of a new copy.
        for use in Uses._fields:
            with ignoring(OSError):
                self.marker(digest, use).unlink(missing_ok=True)

    def _mark_unnamed(self, digest: str) -> None:
        self.mark_use(digest, "unnamed")

    def _marker_time(self, digest: str, use: Use, *, fresh: bool) -> float:
        marker = f"{self.root}/{marker_file(digest, use)}"  # a Path would slow the listing of a large store
        if fresh and (nanoseconds := client_cache.modified_ns(marker)):
            return nanoseconds / _NANOSECONDS
        try:
            return os.stat(marker).st_mtime_ns / _NANOSECONDS
        except FileNotFoundError:  # the image has never been used in this way
            return 0
        except OSError as error:
            logger.debug("taking the image as unused, because its marker cannot be read: %s", error)
            return 0

    def _require_quota(self, purpose: str, size: int) -> None:
        quota = self.config.quota
        if not quota:
            return
        used = self.size()
        if used + size > quota:
            target_size = format_size(max(quota - size, 0)).replace(" ", "")
            raise StoreError(
                f"{purpose} needs about {format_size(size)}, but {self.root} holds {format_size(used)} "
                f"of its quota of {format_size(quota)}",
                f"sifman gc --max-size {target_size}",
                code="over-quota",
            )

    def _write_record_and_modes(self, folder: Path, record: ImageRecord, sif_mode: int | None = None) -> None:
        """Write an image's record into its folder, make the SIF read-only, and close a private image to others."""
        allowed_bits = 0o700 if record.private else 0o7777
        set_mode(folder, self.disk.folder_mode & allowed_bits)
        set_mode(folder / SIF, sif_mode or self.disk.file_mode & allowed_bits & 0o444)
        write_json(folder / RECORD, record.fields(), via=self.disk.tmp, mode=self.disk.file_mode & allowed_bits)


def _removing_key(digest: str) -> str:
    return f"removing-{folder_of(digest)}"


def _sparing_key(digest: str) -> str:
    return f"sparing-{folder_of(digest)}"


def _rename_unless_taken(draft: Path, target: Path) -> bool:
    """Rename a folder, and return True. Return False if another folder has that name already."""
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        logger.debug("the image's place is taken: %s", error)
        return False
    return True


def _describe_access(root: Path) -> str:
    """Return a store's mode, owner and group, for the debug log."""
    try:
        status = root.stat()
    except OSError as error:
        return str(error.strerror)
    return f"mode {status.st_mode & 0o7777:o}, user {status.st_uid}, group {status.st_gid}"
