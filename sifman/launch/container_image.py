"""The image to start, with as much as is known about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.oci import Config

_STANDARD_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


@dataclass(frozen=True)
class ContainerImage:
    path: Path
    key: str
    """Tells this image from every other, and is fit for a file name."""
    contents: ImageContents[Any] | None = None
    config: Config | None = None
    converted: bool = False
    """Whether sifman made it, so that `config` says all that its runscript does."""

    @property
    def env(self) -> Mapping[str, str]:
        return self.config.env if self.config else {}

    @property
    def search_path(self) -> list[str]:
        """The runtime adds the standard folders that the image's PATH lacks."""
        own = [folder.rstrip("/") for folder in self.env.get("PATH", "").split(":") if folder.startswith("/")]
        return list(dict.fromkeys([*filter(None, own), *_STANDARD_PATH]))

    def find(self, path: str) -> PathKind | None:
        """None if the contents are unknown."""
        return self.contents.find(path) if self.contents else None

    def which(self, *names: str) -> str | None:
        """The first of these programs in the first folder of PATH that has one."""
        found = (
            name for folder in self.search_path for name in names if self.find(f"{folder}/{name}") is PathKind.FILE
        )
        return next(found, None)
