"""Files that sifman writes among other people's. Each ends in a seal, so that an edited one counts as theirs."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import replacing, set_mode
from sifman.base.log import ignoring

_SEAL = b" Written by sifman, which leaves this file alone once it is edited. "


def write(path: Path, text: str, *, comment: str = "#", executable: bool = False) -> None:
    """Whoever can read the folder can read the file, whatever the umask."""
    body = os.fsencode(text + comment)
    with replacing(path, mode=path.parent.stat().st_mode & (0o775 if executable else 0o664), exact=True) as file:
        file.write(body + _SEAL + _hash(body) + b"\n")


def is_ours(path: Path) -> bool:
    with ignoring(OSError):
        if path.is_file() and not path.is_symlink():
            body, seal, proof = path.read_bytes().rpartition(_SEAL)
            return bool(seal) and proof.strip() == _hash(body)
    return False


def require_ours_or_free(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path) and not is_ours(path):
            raise SifmanError(
                f"{path} was not written by sifman, or was edited since",
                "move it away, or use --name",
                code="foreign-file",
            )


def make_folders(top: Path, folder: Path) -> None:
    """Those below `top` get its mode."""
    top.mkdir(parents=True, exist_ok=True)
    for step in [*reversed(folder.parents), folder]:
        if top in step.parents and not step.is_dir():
            step.mkdir(exist_ok=True)
            set_mode(step, top.stat().st_mode & 0o2775)


def remove_empty(top: Path, folder: Path) -> None:
    with ignoring(OSError):
        for step in (folder, *folder.parents):
            if top in step.parents and step.exists():
                step.rmdir()


def _hash(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest()[:16].encode()
