"""Images outside the stores: the file or folder that an IMAGE names, and the key that stands for it."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from sifman.base import project
from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.files import sha256_hex
from sifman.base.pasted import strip_pasted
from sifman.base.reference import (
    parse_archive,
)


def local_path(image: str | os.PathLike[str]) -> Path | None:
    """Return the file or folder that IMAGE names, if it has the form of a path."""
    if not isinstance(image, str):
        return Path(image).absolute()
    text = image if os.path.lexists(image) else strip_pasted(image)
    has_scheme = "://" in text or parse_archive(text)
    is_path = text.startswith(("/", "./", "../")) or (text.endswith((".sif", ".simg")) and not has_scheme)
    return Path(text).absolute() if is_path and not project.split_qualified_name(text) else None


def key_of(path: Path) -> str:
    """Return the key of an image outside the stores. A file that is rebuilt under its old name gets another.

    Users' pip packages lie in a folder of this name, so it must stay the same in later releases.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise NotFoundError(f"cannot open the image {path}: {error.strerror}", code="no-such-file") from error
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise SifmanError(f"the image {path} is neither a file nor a folder", code="not-an-image")
    version = "" if path.is_dir() else f" {status.st_size} {status.st_mtime_ns}"
    return sha256_hex(os.path.realpath(path) + version)[:12]
