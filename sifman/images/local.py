"""From IMAGE, whether a path or a name, to an opened image. One that is not stored is pulled."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.frozen import frozen
from sifman.base.hashing import small_sha256
from sifman.base.oci import Progress, short_digest
from sifman.container.compatibility import ImageFacts, Vet, warn_if_incompatible
from sifman.images.pull import ensure_pulled, expand_tag_pattern
from sifman.images.resolve import Session, local_path, meaning_of
from sifman.launch.container_image import ContainerImage
from sifman.sif.reader import open_image
from sifman.store.store import StoredImage, Use


@frozen
class LocalImage:
    target: ContainerImage
    facts: ImageFacts
    squashfs_offset: int | None = None
    stored: StoredImage | None = None


def open_local(
    image: str | os.PathLike[str],
    session: Session,
    progress: Progress | None,
    *,
    use: Use = "found",
    share: bool = False,
    vet: Vet = warn_if_incompatible,
) -> LocalImage:
    if path := local_path(image):
        key, opened = key_of(path), open_image(path)
        target = ContainerImage(path, key, opened.contents, opened.config)
        return LocalImage(target, ImageFacts.of_file(opened, os.fspath(image)), opened.squashfs_offset)
    meaning = expand_tag_pattern(meaning_of(os.fspath(image), session), session)
    stored = ensure_pulled(meaning, session, progress, use=use, share=share, vet=vet)
    record, opened = stored.record, open_image(stored.path)
    target = ContainerImage(stored.path, short_digest(record.digest), opened.contents, opened.config, record.converted)
    facts = ImageFacts.of_file(opened, meaning.name or record.digest, record.origin)
    return LocalImage(target, facts, opened.squashfs_offset, stored)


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
