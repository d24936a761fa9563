"""Adopting SIF and .simg files that people have kept by hand. The originals stay as they are."""

from __future__ import annotations

import os
import re
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.oci import Progress
from sifman.base.platform import Platform
from sifman.images.aliases import point_alias, require_alias_name
from sifman.images.ingest import add_file
from sifman.images.listing import Image, describe
from sifman.images.session import Session
from sifman.sif.reader import open_image
from sifman.store.layout import name_hash

_NAMESPACE = "imported"
"""Without a namespace, ubuntu.sif would take the name of Docker Hub's ubuntu."""


def import_file(file: str, session: Session, progress: Progress, *, name: str | None = None) -> Image:
    """Copy an image file into the store under an alias. The alias holds it, because nothing could fetch it again."""
    path = Path(os.path.abspath(file))
    alias = require_alias_name(name or f"{_NAMESPACE}/{_name_from(path)}")
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise NotFoundError(f"{file} {problem}", code="no-such-file")
    if architecture := open_image(path).architecture:
        session = session.for_platform(Platform(architecture))
    with wrap_os_error(f"read {file}"), open(path, "rb") as stream:
        digest = f"sha256:{sha256_of(stream, 0, os.fstat(stream.fileno()).st_size)}"

    stores = session.stores
    # Two files of one name must not both find the alias free.
    with stores.writable.disk.lease(f"importing-{name_hash(alias)}", f"importing {alias}", seconds=LONG_WORK_SECONDS):
        taken = stores.alias(alias, str(session.platform))
        if taken and not name and taken.digest != digest:
            raise SifmanError(
                f"{alias} is another image already",
                f"--name NAME; or --name {alias}, to replace it",
                code="name-taken",
            )
        image = next(filter(None, (store.use(digest, "found") for store in stores.common)), None)
        image = image or add_file(stores.writable, path, session, progress)
        if image.record.digest != digest:
            raise SifmanError(
                f"{file} changed while it was copied",
                "the command again, once the file is whole",
                code="file-changed",
            )
        point_alias(alias, image, "", session, "import")
    return describe(image, alias)


def _name_from(path: Path) -> str:
    stem = re.sub(r"(\.(sif|simg|img|sqsh|squashfs))+$", "", path.name.lower())
    return re.sub(r"[^a-z0-9_.]+", "-", stem).strip("-._")[:100] or "image"
