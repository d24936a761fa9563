"""What an image holds: its GPU software and its packages. They are read once, and then kept in a store.

A start needs only the records. So `inspect`, which brings the parsers, is imported where an image must be read.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sifman.base.errors import SifmanError, StoreError
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.gpu.software import GpuSoftware
from sifman.images.paths import key_of, local_path
from sifman.images.resolve import resolve
from sifman.images.session import Session
from sifman.software.package import PackageList
from sifman.store.contents import Part
from sifman.store.layout import folder_of
from sifman.store.store import Store, StoredImage

if TYPE_CHECKING:
    from sifman.images.inspect import Inspection

T = TypeVar("T")


@dataclass(frozen=True)
class ImageFile:
    """A SIF or an unpacked folder on this node. An environment has two: its base, and then its package layer."""

    path: Path
    stored: StoredImage | None = None

    @classmethod
    def of(cls, stored: StoredImage) -> ImageFile:
        """Return the SIF of a stored image."""
        return cls(path=stored.path, stored=stored)

    @property
    def key(self) -> str | None:
        """What its records are kept under. A folder has none, because nothing tells when it changes."""
        if self.stored:
            return folder_of(self.stored.record.digest)
        return None if self.path.is_dir() else f"file-{key_of(self.path)}"


def files_of(image: StoredImage, session: Session) -> list[ImageFile]:
    """Return the files that a stored image consists of. The base of a package layer is left out if it is gone."""
    files, base = [ImageFile.of(image)], image.record.base
    if not base:
        return files
    if path := local_path(base):
        return [ImageFile(path), *files] if path.exists() else files
    digest = resolve(base, session).digest
    stored_base = session.stores.image(digest) if digest else None
    return [ImageFile.of(stored_base), *files] if stored_base else files


def recorded_software(files: Sequence[ImageFile], session: Session) -> GpuSoftware | None:
    """Return an image's GPU software if all its files have been read before. It reads none of them."""
    return _joined([_recorded(file, "gpu", GpuSoftware.read, session) for file in files])


def read_software(files: Sequence[ImageFile], session: Session) -> GpuSoftware | None:
    """Return an image's GPU software, after reading it if need be. It is None if the image cannot be looked into."""
    try:
        return _joined(
            [_recorded(file, "gpu", GpuSoftware.read, session) or _inspect(file, session).software for file in files]
        )
    except SifmanError as error:
        logger.warning("%s, so its contents are not known", error)
        return None


def read_packages(files: Sequence[ImageFile], session: Session) -> PackageList:
    """Return an image's packages, after reading them if need be."""
    lists = [
        _recorded(file, "packages", PackageList.read, session) or _inspect(file, session).packages for file in files
    ]
    return functools.reduce(PackageList.with_layer, lists)


def record_new_image(image: StoredImage, session: Session) -> StoredImage:
    """Record what a new image holds while it is still in memory, and return it. If that fails, it is read later."""
    began = time.monotonic()
    with ignoring(SifmanError):
        _inspect(ImageFile.of(image), session)
    logger.debug("recording its contents took %.3f s", time.monotonic() - began)
    return image


def _joined(parts: Sequence[GpuSoftware | None]) -> GpuSoftware | None:
    """Return the software of a base and its layer together, or None unless that of each is known."""
    known = list(filter(None, parts))
    return functools.reduce(GpuSoftware.with_layer, known) if known and len(known) == len(parts) else None


def _recorded(file: ImageFile, part: Part, read: Callable[[JsonObject], T], session: Session) -> T | None:
    key = file.key
    if not key:
        return None
    stores = dict.fromkeys([*([file.stored.store] if file.stored else []), *session.stores.all])
    return next(filter(None, (store.contents.get(key, part, read) for store in stores)), None)


def _inspect(file: ImageFile, session: Session) -> Inspection:
    """Return what an image holds, after reading it. The first store that can be written to keeps the result."""
    from sifman.images.inspect import inspect_image  # noqa: PLC0415

    key = file.key  # taken first, so that a file which is replaced meanwhile does not get the old one's record
    inspection = inspect_image(file.path)
    if not key:
        return inspection
    private = not file.stored or file.stored.record.private
    for store in _places_for_record(file, session, private=private):
        with ignoring(StoreError):
            store.contents.put(key, "packages", asdict(inspection.packages), private=private)
            store.contents.put(key, "gpu", asdict(inspection.software), private=private)
            break
    return inspection


def _places_for_record(file: ImageFile, session: Session, *, private: bool) -> list[Store]:
    """Return the image's own store unless that is a site's, then the writable one, and then the personal one."""
    stores = session.stores
    own = [file.stored.store] if file.stored and file.stored.store not in stores.sites else []
    return list(dict.fromkeys([*own, stores.privacy.destination_for(private=private), stores.privacy.personal]))
