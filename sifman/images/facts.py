"""What is known of an image, from its manifest or from its file, for judging whether it will run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sifman.base.contents import ImageContents
from sifman.base.oci import ImageConfig, OciImage, SifArtifact
from sifman.base.reference import Reference
from sifman.images.resolve import reference_in
from sifman.sif.reader import OpenedImage, open_image
from sifman.store.store import StoredImage


@dataclass(frozen=True)
class ImageFacts:
    """An image's name, and whatever else is known of it. Before the download, its contents are not."""

    name: str
    reference: Reference | None = None
    config: ImageConfig | None = None
    architecture: str | None = None
    contents: ImageContents[Any] | None = None

    @classmethod
    def of_manifest(cls, manifest: OciImage | SifArtifact, name: str) -> ImageFacts:
        """Return the facts of an image that has not been downloaded."""
        return cls(
            name=name,
            reference=_best_reference(name, manifest.origin),
            config=manifest.config,
            architecture=manifest.platform.architecture if isinstance(manifest, OciImage) else manifest.architecture,
        )

    @classmethod
    def of_file(cls, opened: OpenedImage, name: str, origin: str = "") -> ImageFacts:
        """Return the facts of an image on disk. `origin` is where a store's record says that it came from."""
        return cls(
            name=name,
            reference=_best_reference(name, origin),
            config=opened.config,
            architecture=opened.architecture,
            contents=opened.contents,
        )

    @classmethod
    def of_stored(cls, image: StoredImage, name: str | None) -> ImageFacts:
        """Return the facts of a stored image."""
        return cls.of_file(open_image(image.path), name or image.record.origin, image.record.origin)

    def with_variables(self, variables: Mapping[str, str]) -> ImageFacts:
        """Return the facts of the image with more variables set, such as the CUDA_VERSION of a conda environment."""
        return replace(self, config=(self.config or ImageConfig()).changed(env=variables)) if variables else self


def _best_reference(name: str, origin: str) -> Reference | None:
    """Return the name, which has the tag, unless it is an alias. The origin always has the repository."""
    tagged, pinned = reference_in(name), reference_in(origin)
    return tagged if tagged and pinned and tagged.repository == pinned.repository else pinned
