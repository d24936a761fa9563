"""What is known of an image, from its manifest or from its file, for judging whether it will run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sifman.base.contents import ImageContents
from sifman.base.oci import ImageConfig, OciImage, SifArtifact
from sifman.base.reference import Reference, reference_in
from sifman.gpu.software import GpuSoftware
from sifman.images.contents import ImageFile, read_software, recorded_software
from sifman.images.session import Session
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
    files: Sequence[ImageFile] = ()
    software: GpuSoftware | None = None
    """The GPU software in those files, once `with_software` or `with_recorded_software` has added it."""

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
    def of_file(cls, opened: OpenedImage, name: str, file: ImageFile) -> ImageFacts:
        """Return the facts of an image on disk."""
        return cls(
            name=name,
            reference=_best_reference(name, file.stored.record.origin if file.stored else ""),
            config=opened.config,
            architecture=opened.architecture,
            contents=opened.contents,
            files=[file],
        )

    @classmethod
    def of_stored(cls, image: StoredImage, name: str | None) -> ImageFacts:
        """Return the facts of a stored image."""
        return cls.of_file(open_image(image.path), name or image.record.origin, ImageFile.of(image))

    def with_layer(self, layer: ImageFile, variables: Mapping[str, str]) -> ImageFacts:
        """Return the facts of the image with a package layer, whose variables may include a CUDA_VERSION."""
        config = (self.config or ImageConfig()).changed(env=variables) if variables else self.config
        return replace(self, config=config, files=[*self.files, layer])

    def with_recorded_software(self, session: Session) -> ImageFacts:
        """Return the facts with the image's GPU software, if a store has a record of that."""
        return replace(self, software=recorded_software(self.files, session))

    def with_software(self, session: Session) -> ImageFacts:
        """Return the facts with the image's GPU software, after reading that from its files if need be."""
        return replace(self, software=read_software(self.files, session))


def _best_reference(name: str, origin: str) -> Reference | None:
    """Return the name, which has the tag, unless it is an alias. The origin always has the repository."""
    tagged, pinned = reference_in(name), reference_in(origin)
    if origin.startswith("/") and name == str(tagged):  # a file that was imported under its registry name
        return tagged
    return tagged if tagged and pinned and tagged.repository == pinned.repository else pinned
