"""The image to start, with as much as is known about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.oci import ImageConfig

_STANDARD_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


@dataclass(frozen=True)
class ContainerImage:
    """An image file or a sandbox on this node, which the runtime can be given."""

    path: Path
    key: str
    """Tells this image from every other, and is fit for a file name."""
    contents: ImageContents[Any] | None = None
    """Its files. None if sifman cannot read its file system."""
    config: ImageConfig | None = None
    """Its variables, entrypoint and command, if they are known."""
    converted: bool = False
    """Whether sifman made it, so that `config` says all that its runscript does."""

    @property
    def env(self) -> Mapping[str, str]:
        """The variables that the image is known to set."""
        return self.config.env if self.config else {}

    @property
    def search_path(self) -> list[str]:
        """The folders on PATH inside: the image's own, and then the standard ones, which the runtime adds."""
        own = [folder.rstrip("/") for folder in self.env.get("PATH", "").split(":") if folder.startswith("/")]
        return list(dict.fromkeys([*filter(None, own), *_STANDARD_PATH]))

    def find(self, path: str) -> PathKind | None:
        """Return what the image has at an absolute path, or None if its contents are unknown."""
        return self.contents.find(path) if self.contents else None

    def which(self, *names: str) -> str | None:
        """Return the name of the first of these programs in the first folder on PATH that has any of them."""
        for folder in self.search_path:
            for name in names:
                if self.find(f"{folder}/{name}") is PathKind.FILE:
                    return name
        return None
