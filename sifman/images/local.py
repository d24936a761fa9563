"""From IMAGE, whether a path or a name, to an opened image. One that is not stored is pulled."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.frozen import frozen
from sifman.base.hashing import small_sha256
from sifman.base.oci import Progress, short_digest
from sifman.container.compatibility import Subject, Vet, warn_if_unfit
from sifman.images.pull import obtain, settled
from sifman.images.resolve import Scene, local_path, meaning_of
from sifman.launch.container_image import Target
from sifman.sif.reader import open_image
from sifman.store.store import StoredImage, Use


@frozen
class Located:
    target: Target
    subject: Subject
    squashfs_offset: int | None = None
    stored: StoredImage | None = None


def locate(
    image: str | os.PathLike[str],
    scene: Scene,
    progress: Progress | None,
    *,
    use: Use = "found",
    share: bool = False,
    vet: Vet = warn_if_unfit,
) -> Located:
    if path := local_path(image):
        key, opened = key_of(path), open_image(path)
        target = Target(path, key, opened.contents, opened.config)
        return Located(target, Subject.of_file(opened, os.fspath(image)), opened.squashfs_offset)
    meaning = settled(meaning_of(os.fspath(image), scene), scene)
    stored = obtain(meaning, scene, progress, use=use, share=share, vet=vet)
    record, opened = stored.record, open_image(stored.path)
    target = Target(stored.path, short_digest(record.digest), opened.contents, opened.config, record.converted)
    subject = Subject.of_file(opened, meaning.name or record.digest, record.origin)
    return Located(target, subject, opened.squashfs_offset, stored)


def key_of(path: Path) -> str:
    """A file that is rebuilt under its old name is another image."""
    try:
        status = path.stat()
    except OSError as error:
        raise NotFoundError(f"cannot open the image {path}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise SifmanError(f"the image {path} is neither a file nor a folder")
    version = "" if path.is_dir() else f" {status.st_size} {status.st_mtime_ns}"
    return small_sha256(os.path.realpath(path) + version)[:12]
