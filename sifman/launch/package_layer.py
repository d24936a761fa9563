"""A package layer: a small image with one folder, which is mounted over a base at launch.

It holds a project's environment, or the pip packages that a user had when they submitted a job.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.oci import ImageConfig
from sifman.launch.binds import Bind

PREFIX_LABEL = "sifman.environment.prefix"
"""The label that names the layer's one folder."""
PACKAGES_LABEL = "sifman.environment.packages"
"""The label that lists its packages as NAME==VERSION, with spaces between them."""
COMMANDS_LABEL = "sifman.environment.commands"
"""The label that lists the programs which it offers to users, with spaces between them."""
USER_SITES_LABEL = "sifman.environment.user-sites"
"""The label of a job's frozen pip packages. It lists their site-packages, relative to the layer's folder."""

_REASON = "the packages over the image"


@dataclass(frozen=True)
class PackageLayer:
    """A package layer's file or sandbox on this node."""

    path: Path
    key: str
    """Tells this layer from every other image, and is fit for a file name."""
    config: ImageConfig
    """Its labels and variables. Its PATH holds only the folders that go before the base's."""
    partition: int
    """The number by which the runtime knows the file system in the SIF."""

    @property
    def prefix(self) -> str:
        """The folder that holds the packages, which has the same path in the layer and in the container."""
        return self.config.labels[PREFIX_LABEL]

    @property
    def search_path(self) -> Sequence[str]:
        """The folders that go before the base's on PATH."""
        return list(filter(None, self.config.env.get("PATH", "").split(":")))

    @property
    def user_sites(self) -> Sequence[str]:
        """The folders with a user's frozen pip packages, relative to `prefix`. An environment's layer has none."""
        return self.config.labels.get(USER_SITES_LABEL, "").split()

    @property
    def variables(self) -> Mapping[str, str]:
        """The variables, other than PATH, that are set over the base's."""
        return {name: value for name, value in self.config.env.items() if name != "PATH"}

    def bind(self, mounted_at: str | None = None) -> Bind:
        """Return the bind that shows the packages. `mounted_at` is where the layer is mounted already, if anywhere."""
        if mounted_at or self.path.is_dir():
            source = f"{mounted_at or self.path}{self.prefix}"
            return Bind(source=source, destination=self.prefix, reason=_REASON, options=("ro",))
        options = (f"image-src={self.prefix}", f"id={self.partition}", "ro")
        return Bind(source=str(self.path), destination=self.prefix, reason=_REASON, options=options)
