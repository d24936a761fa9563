"""A store: immutable images, and names that point at them. Reading takes no lock and needs no write."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from sifman.base import client_cache, leases
from sifman.base.errors import SifmanError, StoreError, wrap_os_error
from sifman.base.files import discard_tree, flush_folder, replacing, set_mode, sha256_hex, sha256_of, write_json
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.oci import short_digest
from sifman.base.process_id import owner_token
from sifman.base.text import format_size
from sifman.store import layout
from sifman.store.disk import ELSEWHERE, Disk
from sifman.store.holds import Holds, alias_holder
from sifman.store.layout import FORMAT, IMAGES, INDEXES, MARKER, RECORD, SIF, USED, digest_in, folder_of, hashed
from sifman.store.names import Names
from sifman.store.records import HistoryEntry, ImageRecord, NameRecord, StoreConfig, read_index

Use = Literal["found", "started", "unnamed"]

_SAMPLE = 64 << 10


class Uses(NamedTuple):
    """When an image's path was last handed out, when it was last started, and when a name last left it."""

    found: float = 0
    started: float = 0
    unnamed: float = 0


@dataclass(frozen=True)
class StoredImage:
    path: Path
    record: ImageRecord
    store: Store = field(compare=False)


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


def sample_of(file: BinaryIO) -> str:
    """The start holds the SIF's header and the superblock; the end is what a broken copy loses first."""
    descriptor = file.fileno()
    end = max(os.fstat(descriptor).st_size - _SAMPLE, 0)
    return sha256_hex(os.pread(descriptor, _SAMPLE, 0) + os.pread(descriptor, _SAMPLE, end))


class Store:
    def __init__(self, root: Path, *, site: bool = False, is_reachable: bool = True) -> None:
        """Open the store. Unless it `is_reachable`, its rules are not read, and a write fails with the cause."""
        self.root = root
        self.disk = Disk(root)
        rules = self._read_rules() if is_reachable else StoreConfig()
        self.config = replace(rules, site=rules.site or site)
        self.holds = Holds(self.disk)
        self.names, self.aliases = (
            Names(self.disk, folder, lambda digest: self.mark_use(digest, "unnamed"))
            for folder in (layout.NAMES, layout.ALIASES)
        )

    def point(
        self,
        name: str,
        platform: str,
        pointer: HistoryEntry,
        earlier: Sequence[HistoryEntry] = (),
        *,
        alias: bool = False,
    ) -> None:
        """Move a name. An alias holds its new image first, so that a kill leaves a hold too many, never too few."""
        names, holder = self.aliases if alias else self.names, alias_holder(name, platform)
        with names.changing(name, platform):
            if alias:
                self.holds.add(pointer.digest, holder, f"alias {name}")
            names.point(name, platform, pointer, earlier)
            for digest in self.holds.held_by(holder) - {pointer.digest} if alias else ():
                self.holds.release(digest, holder)

    def remove_name(self, record: NameRecord, *, alias: bool = False) -> None:
        """Remove a name, unless somebody has pointed it at another image since `record` was read."""
        names, holder = self.aliases if alias else self.names, alias_holder(record.name, record.platform)
        with names.changing(record.name, record.platform):
            current = names.get(record.name, record.platform)
            if current and current.current.digest != record.current.digest:
                return
            names.remove(record)
            for digest in self.holds.held_by(holder) if alias else ():
                self.holds.release(digest, holder)

    def digests(self, start: str = "") -> list[str]:
        return [digest for entry in self.disk.entries(IMAGES, f"sha256-{start}") if (digest := digest_in(entry))]

    def path(self, digest: str) -> Path:
        return Path(f"{self.root}/{IMAGES}/{folder_of(digest)}/{SIF}")

    def has_folder(self, digest: str) -> bool:
        """Return whether the image's folder is there, whatever the state of its files."""
        return client_cache.exists(self.path(digest).parent)

    def recorded_image(self, digest: str) -> StoredImage | None:
        """The image as its record has it, whatever the state of its file."""
        record = self.disk.record(f"{IMAGES}/{folder_of(digest)}/{RECORD}", ImageRecord.read)
        return StoredImage(self.path(digest), record, self) if record and record.digest == digest else None

    def image(self, digest: str) -> StoredImage | None:
        """The image, if it passes the cheap check."""
        image = self.recorded_image(digest)
        if image and (damage := self.damage(image)):
            if image.path.parent.exists() and str(image.path) not in self.disk.damaged:
                logger.warning("%s %s", image.path, damage)
                self.disk.damaged[str(image.path)] = damage
            return None
        return image

    def damage(self, image: StoredImage, *, thorough: bool = False) -> str | None:
        """What is wrong with an image's file, as the end of a sentence."""
        record = image.record
        try:
            with client_cache.confirming_absence(FileIO, image.path) as file:
                size = os.fstat(file.fileno()).st_size
                if size != record.size:
                    return f"is {'cut short' if size < record.size else 'too long'}: {size} bytes, not {record.size}"
                if sample_of(file) != record.sample:
                    return "is damaged at its start or its end"
                offset = 0
                for size, sha256 in record.checksums if thorough else ():
                    if sha256_of(file, offset, size) != sha256:
                        return f"is damaged between bytes {offset} and {offset + size}"
                    offset += size
        except OSError as error:
            return "is missing" if error.errno == errno.ENOENT else f"cannot be read: {error.strerror}"
        return None

    def use(self, digest: str, use: Use) -> StoredImage | None:
        """We mark and then look for a removal; a removal announces itself and then looks at the marks."""
        if not self.has_folder(digest):
            return None
        self.mark_use(digest, use)
        self.await_removal(digest)
        return self.image(digest)

    def mark_use(self, digest: str, use: Use) -> None:
        marker = self._marker(digest, use)
        with ignoring(OSError):  # a read-only or full store still serves
            try:
                os.utime(marker)
            except (FileNotFoundError, PermissionError):
                self.disk.create()
                with replacing(marker, via=self.disk.tmp, mode=self.disk.file_mode, exact=True):
                    pass

    def uses(self, digest: str, *, fresh: bool = False) -> Uses:
        """Return the image's use marks. Unless `fresh`, a network file system may give those of a minute ago."""

        def when(use: str) -> float:
            if fresh and (nanoseconds := client_cache.modified_ns(self._marker(digest, use))):
                return nanoseconds / 1e9
            try:
                return os.stat(f"{self.root}/{USED}/{folder_of(digest)}.{use}").st_mtime_ns / 1e9
            except OSError:
                return 0

        return Uses(*map(when, Uses._fields))

    def indexed_digest(self, index: str, platform: str) -> str | None:
        return self.disk.record(f"{INDEXES}/{hashed(index, platform)}.json", read_index)

    def record_index(self, index: str, platform: str, digest: str) -> None:
        if index != digest and self.indexed_digest(index, platform) != digest:
            self.disk.write(f"{INDEXES}/{hashed(index, platform)}.json", {"digest": digest})

    def size(self) -> int:
        return sum(image.record.size for digest in self.digests() if (image := self.recorded_image(digest)))

    def require_space(self, purpose: str, *, peak: int, final: int) -> None:
        if (quota := self.config.quota) and (used := self.size()) + final > quota:
            raise StoreError(
                f"{purpose} needs about {format_size(final)}, but {self.root} holds {format_size(used)} "
                f"of its quota of {format_size(quota)}",
                f"sifman gc --max-size {format_size(max(quota - final, 0)).replace(' ', '')}",
                code="over-quota",
            )
        with self.disk.writing():
            usage = os.statvfs(self.root)
        if (
            usage.f_blocks and (free := usage.f_bavail * usage.f_frsize) < peak
        ):  # some FUSE file systems report no figures
            raise StoreError(
                f"{purpose} needs about {format_size(peak)}, but {self.root} has {format_size(free)} free",
                ELSEWHERE,
                code="no-space",
            )

    def add(self, sif: Path, record: ImageRecord) -> StoredImage:
        """Take a flushed SIF from a workspace. An image that is there already stands, unless it is damaged."""
        draft, target = self.disk.new_folder(sif.parent / "image"), self.path(record.digest).parent
        sif.rename(draft / SIF)
        self._describe(draft, record)
        self.await_removal(record.digest)
        while True:
            try:
                draft.rename(target)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                client_cache.refresh(target)
                winner = self.recorded_image(record.digest)
                if winner and not self.damage(winner, thorough=True):
                    return winner
                with suppress(FileNotFoundError):
                    target.rename(sif.parent / owner_token("damaged-"))
            else:
                flush_folder(target.parent)
                return StoredImage(target / SIF, record, self)

    def open_up(self, image: StoredImage) -> StoredImage:
        """Make a private image as readable as the store."""
        record = replace(image.record, private=False)
        with self.disk.writing():
            self._describe(image.path.parent, record)
        return replace(image, record=record)

    def removing(self, digest: str) -> AbstractContextManager[None]:
        """To be around the last look at an image's marks and holds, and its removal."""
        return self.disk.lease(f"removing-{folder_of(digest)}", f"removing {short_digest(digest)}")

    def sparing(self, digest: str) -> AbstractContextManager[None]:
        """Meanwhile a clean-up leaves the image alone, even one that is stored only now."""
        work = f"pulling {short_digest(digest)} again"
        return self.disk.lease(f"sparing-{folder_of(digest)}", work, seconds=leases.LONG_WORK_SECONDS)

    def is_spared(self, digest: str) -> bool:
        return leases.is_leased(self.disk.lease_folder(f"sparing-{folder_of(digest)}"))

    def remove_image(self, digest: str) -> None:
        # One rename and no new folder, so that it works on a full disk.
        doomed = self.disk.tmp / owner_token()
        with self.disk.writing():
            self.disk.tmp.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                self.path(digest).parent.rename(doomed)
            discard_tree(doomed)
        for use in Uses._fields:  # now, because after the removal's claim they may be those of a new copy
            with ignoring(OSError):
                self._marker(digest, use).unlink()

    def await_removal(self, digest: str) -> None:
        """Wait for anybody who is removing the image, or deciding whether to."""
        leases.await_release(
            self.disk.lease_folder(f"removing-{folder_of(digest)}"), f"removing {short_digest(digest)}"
        )

    def _marker(self, digest: str, use: str) -> Path:
        return self.root / USED / f"{folder_of(digest)}.{use}"

    def _describe(self, folder: Path, record: ImageRecord) -> None:
        mask = 0o700 if record.private else 0o7777
        set_mode(folder, self.disk.folder_mode & mask)
        set_mode(folder / SIF, self.disk.file_mode & mask & 0o444)
        write_json(folder / RECORD, record.fields(), via=self.disk.tmp, mode=self.disk.file_mode & mask)

    def _read_rules(self) -> StoreConfig:
        hint = "set SIFMAN_STORE to a folder that you can use"
        with wrap_os_error(f"read {self.root / MARKER}", when_unusable=hint, kind=StoreError):
            data = self.disk.read(MARKER)
        if data is None:
            return StoreConfig()
        try:
            marker = JsonObject.parse(data, str(self.root / MARKER))
            if (found := marker.fields.get("format")) == FORMAT:
                return StoreConfig.read(marker)
        except SifmanError as error:
            logger.warning("%s; sifman store init %s writes it again", error, self.root)
            return StoreConfig(site=True)  # the most cautious ones
        raise StoreError(
            f"the store {self.root} has format {found}, and this sifman knows only format {FORMAT}",
            "upgrade sifman, or set SIFMAN_STORE to another folder",
            code="newer-format",
        )
