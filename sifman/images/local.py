"""From IMAGE, whether a path or a name, to an image on disk that can be started. One that is not stored is pulled."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.contents import LayeredContents
from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.oci import ImageConfig, short_digest
from sifman.base.project import DEFAULT_ENVIRONMENT
from sifman.base.reference import reference_in
from sifman.images.admission import admit_file
from sifman.images.contents import ImageFile
from sifman.images.environments import defaults_of, refuse_package_layer
from sifman.images.facts import ImageFacts
from sifman.images.holds import pull_and_hold
from sifman.images.paths import key_of, local_path
from sifman.images.pull import PullOptions, ensure_pulled, settle_with_server
from sifman.images.resolve import resolve
from sifman.images.resolved import ByEnvironment
from sifman.images.session import Session
from sifman.launch.container_image import ContainerImage
from sifman.launch.package_layer import PackageLayer
from sifman.launch.request import WrapperDefaults
from sifman.sif.reader import OpenedImage, open_image
from sifman.store.store import StoredImage, Use


@dataclass(frozen=True)
class LocalImage:
    """A stored image, an image file or an unpacked folder, opened for planning a start.

    For a project's environment, the first four fields are its base's, with the packages added to what they show.
    """

    container: ContainerImage
    facts: ImageFacts
    squashfs_offset: int | None = None
    """Where the file system starts in the file. None for a folder, and for a file system of another kind."""
    stored: StoredImage | None = None
    """None for a file or a folder outside the stores."""
    layer: LocalImage | None = None
    """The stored package layer that is mounted over the image, as an image of its own."""
    environment: EnvironmentSpec | None = None
    """The project's environment, if IMAGE named one."""
    defaults: WrapperDefaults = field(default_factory=WrapperDefaults)
    """That environment's binds and variables. `pinned_reference` does not bring them along."""

    @property
    def name(self) -> str:
        """What messages call the image."""
        return self.facts.name

    @property
    def pinned_reference(self) -> str:
        """An IMAGE that means this image tomorrow, and to another user: a reference with a digest, an ID or a path."""
        if self.layer:
            return self.layer.pinned_reference
        if not self.stored:
            return str(self.container.path)
        digest, origin = self.stored.record.digest, reference_in(self.stored.record.origin)
        return str(origin.at(digest)) if origin else digest

    @property
    def identity(self) -> str:
        """What stands for the image in a build key: its digest, or the key of a file outside the stores."""
        return self.stored.record.digest if self.stored else self.container.key

    @property
    def stored_files(self) -> list[StoredImage]:
        """The stored images that a start reads: the image itself if it is stored, and any package layer."""
        return [image.stored for image in (self, self.layer) if image and image.stored]

    @property
    def top_digest(self) -> str:
        """The digest of its package layer if it has one, and otherwise its own. A file outside the stores has ""."""
        return self.stored_files[-1].record.digest if self.stored_files else ""

    @property
    def digests(self) -> frozenset[str]:
        """The digests of those images. These are the holds that the image's user must keep."""
        return frozenset(stored.record.digest for stored in self.stored_files)

    def require_one_file(self, name: str) -> None:
        """Raise an error if the image has a package layer, for a use that mounts none. The error calls it `name`."""
        if self.layer and self.layer.stored:
            refuse_package_layer(self.layer.stored, name)

    def hold(self, session: Session, options: PullOptions, holder: str, reason: str) -> list[StoredImage]:
        """Keep the stored files from the clean-up, and return them. One that has just been removed is pulled again."""
        if not self.stored_files:
            return []
        held = pull_and_hold(resolve(self.pinned_reference, session), session, options, holder, reason)
        return [*self.stored_files[:-1], held]

    def name_and_version(self) -> tuple[str, str]:
        """Return a short name and a version for the image, each fit to be a file's name."""
        if self.environment:
            # To a module system, the version "default" means something else.
            is_default = self.environment.name == DEFAULT_ENVIRONMENT
            name, version = self.environment.root.name, "env" if is_default else self.environment.name
        elif not self.stored:
            name, _, version = re.sub(r"\.(sif|simg)$", "", self.container.path.name).partition(":")
        elif "-archive:" in self.name:
            name, version = Path(self.name).name.partition(".")[0], ""
        else:
            reference = self.facts.reference if self.name.startswith("sha256:") else None
            last_part = (reference.path if reference else self.name).partition("@")[0].rpartition("/")[2]
            name, _, version = last_part.partition(":")
            if name == "sha256":
                version = ""
        return _file_name_from(name) or "image", _file_name_from(version) or self.container.key


def open_local(
    image: str | os.PathLike[str], session: Session, options: PullOptions, *, use: Use = "found"
) -> LocalImage:
    """Return the image that IMAGE names, after pulling it if need be. A stored image's `use` is recorded."""
    if path := local_path(image):
        file = open_file(path, os.fspath(image))
        admit_file(path, file.name, session)
        return file
    resolved = settle_with_server(resolve(os.fspath(image), session), session)
    stored = ensure_pulled(resolved, session, options, use=use)
    name = resolved.name or stored.record.digest
    if not stored.record.base:
        return _of_stored(stored, open_image(stored.path), name)

    base = open_local(stored.record.base, session, options, use=use)
    layered = _with_layer(replace(base, facts=replace(base.facts, name=name)), stored)
    if not isinstance(resolved, ByEnvironment):
        return layered
    defaults = defaults_of(resolved.spec, resolved.record, session.environ)
    return replace(layered, environment=resolved.spec, defaults=defaults)


def open_pinned(image: str, session: Session, options: PullOptions) -> LocalImage:
    """Return what `open_local` does, for a module, a kernel or a job: a file goes by its absolute path."""
    path = local_path(image)
    return open_local(Path(os.path.abspath(path)) if path else image, session, options)


def open_file(path: Path, name: str) -> LocalImage:
    """Return an image file or folder, whatever the site's rules say about it. It is for looking, and not for starts."""
    key, opened = key_of(path), open_image(path)
    return LocalImage(
        container=ContainerImage(path=path, key=key, contents=opened.contents, config=opened.config),
        facts=ImageFacts.of_file(opened, name, ImageFile(path)),
        squashfs_offset=opened.squashfs_offset,
    )


def _with_layer(base: LocalImage, stored_layer: StoredImage) -> LocalImage:
    opened = open_image(stored_layer.path)
    layer = _of_stored(stored_layer, opened, base.name)
    contents = base.container.contents
    if contents and layer.container.contents:
        contents = LayeredContents(contents, layer.container.contents)
    package_layer = PackageLayer(
        path=stored_layer.path,
        key=layer.container.key,
        config=layer.container.config or ImageConfig(),
        partition=opened.partition,
    )
    return replace(
        base,
        container=replace(base.container, contents=contents, layer=package_layer),
        facts=base.facts.with_layer(ImageFile.of(stored_layer), package_layer.variables),
        layer=layer,
    )


def _of_stored(stored: StoredImage, opened: OpenedImage, name: str) -> LocalImage:
    record = stored.record
    return LocalImage(
        container=ContainerImage(
            path=stored.path,
            key=short_digest(record.digest),
            contents=opened.contents,
            config=opened.config,
            converted=record.converted,
        ),
        facts=ImageFacts.of_file(opened, name, ImageFile.of(stored)),
        squashfs_offset=opened.squashfs_offset,
        stored=stored,
    )


def _file_name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-.")[:100]
