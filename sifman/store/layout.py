"""Where things lie in a store of format 1.

store.json                       {"format": 1}
images/sha256-HEX/image.sif      the folder appears and disappears by one rename
images/sha256-HEX/record.json
names/NAME.HASH.json             one for each name and platform
used/sha256-HEX.{found,started}  empty; the modification time counts
tmp/                             writers' private files and folders
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1
SIF = "image.sif"
RECORD = "record.json"


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def marker(self) -> Path:
        return self.root / "store.json"

    @property
    def images(self) -> Path:
        return self.root / "images"

    @property
    def names(self) -> Path:
        return self.root / "names"

    @property
    def used(self) -> Path:
        return self.root / "used"

    @property
    def tmp(self) -> Path:
        return self.root / "tmp"

    def image(self, digest: str) -> Path:
        return self.images / _safe(digest)

    def name(self, name: str, platform: str) -> Path:
        # The readable part is for people. The hash keeps apart what it confuses, letter case included.
        unique = hashlib.sha256(f"{name}\n{platform}".encode()).hexdigest()[:32]
        return self.names / f"{_safe(name)[:120]}.{unique}.json"

    def use_marker(self, digest: str, use: str) -> Path:
        return self.used / f"{_safe(digest)}.{use}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]", "-", text)
