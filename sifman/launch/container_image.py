"""The image to start, with as much as is known about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.oci import ImageConfig
from sifman.launch.binds import Bind
from sifman.launch.package_layer import PackageLayer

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
    layer: PackageLayer | None = None
    """The packages that are mounted over it. `contents` shows them too."""

    @property
    def env(self) -> Mapping[str, str]:
        """The variables that the image is known to set."""
        own = self.config.env if self.config else {}
        return {**own, **self.layer.variables} if self.layer else own

    @property
    def search_path(self) -> list[str]:
        """The folders on PATH inside: any layer's, the image's own, and the standard ones, which the runtime adds."""
        own = [folder.rstrip("/") for folder in self.env.get("PATH", "").split(":") if folder.startswith("/")]
        layers = self.layer.search_path if self.layer else ()
        frozen = [f"{self.layer.prefix}/bin"] if self.layer and self.layer.user_sites else []
        return list(dict.fromkeys([*layers, *filter(None, own), *_STANDARD_PATH, *frozen]))

    def find(self, path: str) -> PathKind | None:
        """Return what the image has at an absolute path, or None if its contents are unknown."""
        return self.contents.find(path) if self.contents else None

    def unused_top_folder(self) -> str:
        """Return the folder for a package layer. An image that was made of an environment has the usual one already."""
        folder, number = "/sifman", 1
        while self.find(folder) not in (PathKind.NOTHING, None):
            number += 1
            folder = f"/sifman-{number}"
        return folder

    def bound_programs(self, binds: Sequence[Bind]) -> list[str]:
        """Return the names of the programs that binds put on a package layer's PATH: those of editable packages."""
        on_path = self.layer.search_path if self.layer else ()
        folders = [Path(bind.source, "bin") for bind in binds if f"{bind.destination}/bin" in on_path]
        return sorted(program.name for folder in folders for program in folder.glob("*"))

    def which(self, *names: str) -> str | None:
        """Return the name of the first of these programs in the first folder on PATH that has any of them."""
        for folder in self.search_path:
            for name in names:
                if self.find(f"{folder}/{name}") is PathKind.FILE:
                    return name
        return None
