"""Files that sifman writes among other people's.

Each ends in a seal: a comment with a hash of all that comes before it. A file that somebody has edited no longer
matches its seal, and so it counts as theirs.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import make_folder, replacing
from sifman.base.log import ignoring

# Files of earlier releases are recognised by this sentence, so it must never change.
_SEAL = b" Written by sifman, which leaves this file alone once it is edited. "
_HASH_DIGITS = 16


def write(path: Path, text: str, *, comment: str = "#", executable: bool = False) -> None:
    """Write a file with a seal, whose line starts with `comment`.

    Whoever can read the folder can read the file, whatever the umask.
    """
    body = os.fsencode(text + comment)
    mode = path.parent.stat().st_mode & (0o775 if executable else 0o664)
    with replacing(path, mode=mode, exact=True) as file:
        file.write(body + _SEAL + _hash(body) + b"\n")


def is_ours(path: Path) -> bool:
    """Return whether sifman wrote the file, and nobody has edited it since."""
    with ignoring(OSError):
        if path.is_file() and not path.is_symlink():
            body, seal, recorded_hash = path.read_bytes().rpartition(_SEAL)
            return bool(seal) and recorded_hash.strip() == _hash(body)
    return False


def require_ours_or_free(*paths: Path, remedy: str = "move it away, or use --name") -> None:
    """Refuse to go on if one of the paths is taken by somebody else's file."""
    for path in paths:
        if os.path.lexists(path) and not is_ours(path):
            raise SifmanError(f"{path} was not written by sifman, or was edited since", remedy, code="foreign-file")


def make_folders(root: Path, folder: Path) -> None:
    """Make `root`, and the folders from there down to `folder`. The new ones below `root` get its mode."""
    root.mkdir(parents=True, exist_ok=True)
    for step in [*reversed(folder.parents), folder]:
        if root in step.parents and not step.is_dir():
            make_folder(step, root.stat().st_mode & 0o775)


def remove_empty_folders(root: Path, folder: Path) -> None:
    """Remove `folder` and then its parents below `root`, for as long as they are empty."""
    with suppress(OSError):  # the first that is not empty ends it
        for step in (folder, *folder.parents):
            if root in step.parents and step.exists():
                step.rmdir()


def _hash(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest()[:_HASH_DIGITS].encode()
