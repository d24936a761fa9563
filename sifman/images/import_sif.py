"""Adopting SIF and .simg files that people have kept by hand. The originals stay as they are."""

from __future__ import annotations

import os
import re
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.frozen import replace
from sifman.base.leases import LONG_WORK_SECONDS
from sifman.base.oci import Progress
from sifman.base.platform import Platform
from sifman.images.aliases import point_alias, require_alias_name
from sifman.images.ingest import add_file, file_chunks
from sifman.images.listing import Image, describe
from sifman.images.resolve import Session
from sifman.sif.reader import open_image
from sifman.store.layout import hashed

_NAMESPACE = "imported"
"""Without one, ubuntu.sif would take the name of Docker Hub's ubuntu."""


def import_file(file: str, *, name: str | None, platform: str | None, progress: Progress) -> Image:
    """It gets an alias, which also holds it: nothing could fetch it again."""
    session, path = Session.load(platform), Path(os.path.abspath(file))
    alias = require_alias_name(name or f"{_NAMESPACE}/{_stem(path)}")
    if not os.path.isfile(path):
        raise NotFoundError(f"{file} {'is not a file' if os.path.exists(path) else 'does not exist'}")
    if architecture := open_image(path).architecture:
        session = replace(session, platform=Platform(architecture))
    with wrap_os_error(f"read {file}"), open(path, "rb") as source:
        size = os.fstat(source.fileno()).st_size
        digest = f"sha256:{sha256_of(source, 0, size)}"

    store = session.stores.writable
    # Two files of one name must not both find the alias free.
    with store.disk.lease(f"importing-{hashed(alias)}", f"importing {alias}", seconds=LONG_WORK_SECONDS):
        taken = session.stores.alias(alias, str(session.platform))
        if taken and not name and taken.record.current.digest != digest:
            raise SifmanError(f"{alias} is another image already", f"--name NAME; or --name {alias}, to replace it")
        image = next(filter(None, (known.use(digest, "found") for known in session.stores.common)), None)
        image = image or add_file(store, file_chunks(path), size, str(path), session.platform, progress)
        if image.record.digest != digest:
            raise SifmanError(f"{file} changed while it was copied", "the command again, once the file is whole")
        point_alias(alias, image, "", session, "import")
    return describe(image, alias)


def _stem(path: Path) -> str:
    stem = re.sub(r"(\.(sif|simg|img|sqsh|squashfs))+$", "", path.name.lower())
    return re.sub(r"[^a-z0-9_.]+", "-", stem).strip("-._")[:100] or "image"
