"""Making installed conda packages work at another path. py-rattler 0.25, the last for Python 3.9, cannot do it."""

from __future__ import annotations

import json
import os
import re
import stat
from pathlib import Path

from sifman.base.errors import SifmanError


def relocate(prefix: Path, new_prefix: str) -> None:
    """Change the path that the installer has written into the files under `prefix` to `new_prefix`."""
    old, new = os.fsencode(prefix), os.fsencode(new_prefix)
    if len(new) > len(old):
        raise SifmanError(
            f"conda packages cannot move from {prefix} to the longer path {new_prefix}",
            "sifman under Python 3.10 or later",
            code="conda-failed",
        )
    for listing in prefix.glob("conda-meta/*.json"):
        for entry in json.loads(listing.read_bytes())["paths_data"]["paths"]:
            file = prefix / entry["_path"]
            has_prefix = entry.get("prefix_placeholder") or entry["path_type"] == "unix_python_entry_point"
            if has_prefix and file.is_file() and not file.is_symlink():
                content, mode = file.read_bytes(), stat.S_IMODE(file.stat().st_mode)
                is_binary = entry.get("file_mode") == "binary"
                file.unlink()  # it may be read-only, or a hard link into the cache
                file.write_bytes(_in_binary(content, old, new) if is_binary else content.replace(old, new))
                file.chmod(mode)


def _in_binary(content: bytes, old: bytes, new: bytes) -> bytes:
    """Return a program with the path changed in each of its strings. They are padded, so that nothing else moves."""
    return re.sub(
        re.escape(old) + rb"[^\0]*", lambda string: string[0].replace(old, new).ljust(len(string[0]), b"\0"), content
    )
