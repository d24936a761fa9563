"""Freezing the user's pip packages for a batch job, so that it runs with those of the moment of its submission."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import names_in
from sifman.base.folders import user_packages_of
from sifman.base.log import logger
from sifman.base.oci import ImageConfig, OciImage, digest_of
from sifman.base.text import format_list
from sifman.images.ingest import add_package_layer
from sifman.images.local import LocalImage, open_local
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.images.user_packages import installed_by_pip, site_folders
from sifman.launch.package_layer import PACKAGES_LABEL, PREFIX_LABEL, USER_SITES_LABEL
from sifman.sif.package_layer import LayerFiles
from sifman.store.store import StoredImage


def with_frozen_packages(image: LocalImage, session: Session, options: PullOptions) -> LocalImage:
    """Return the image with a package layer that holds the user's present pip packages for it, if there are any.

    Jobs that are submitted with the same packages share one layer. It is private, as the packages' own folder is.
    """
    packages = installed_by_pip(image.container.key, session.environ)
    if image.layer or not packages:
        return image
    folder, platform = user_packages_of(image.container.key, session.environ), str(session.platform)
    store = session.stores.privacy.destination_for(private=True)
    with wrap_os_error(f"read {folder}"):
        key = _key_of(folder, image)
        layer = session.stores.built_image(store, key, platform)
        if not layer:
            logger.info("freezing your pip packages for the job: %s", format_list(packages))
            layer = _store_layer(folder, packages, image, session)
            if _key_of(folder, image) != key:
                raise SifmanError(
                    f"your pip packages in {folder} changed while they were frozen for the job",
                    "the command again, once pip has finished",
                    code="file-changed",
                )
            store.record_index(key, platform, layer.record.digest)
    frozen = open_local(layer.record.digest, session, options)
    return replace(frozen, facts=image.facts)


def _key_of(folder: Path, image: LocalImage) -> str:
    """Return what changes whenever pip changes the folder. It does not look at every file, for there may be many."""
    parents = (folder / "bin", *site_folders(folder))
    times = {str(parent / name): (parent / name).lstat().st_mtime_ns for parent in parents for name in names_in(parent)}
    return digest_of(json.dumps({"kind": "user packages", "base": image.pinned_reference, "files": times}).encode())


def _store_layer(folder: Path, packages: list[str], image: LocalImage, session: Session) -> StoredImage:
    prefix = f"{image.container.unused_top_folder()}/user-packages"
    labels = {
        PREFIX_LABEL: prefix,
        PACKAGES_LABEL: " ".join(packages),
        USER_SITES_LABEL: " ".join(str(site.relative_to(folder)) for site in site_folders(folder)),
    }
    description = OciImage.built_now(
        origin=image.pinned_reference, digest="", platform=session.platform, config=ImageConfig().changed(Labels=labels)
    )
    files = LayerFiles(folder=folder, prefix=prefix, packages={})
    return add_package_layer(session, description, files, {}, base=image.pinned_reference, private=True)
