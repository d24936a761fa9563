"""The public functions that get, show and remove stored images."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.api.syncing import sync_options, synced_environment
from sifman.base.oci import Progress, no_progress
from sifman.container.pull_warning import pull_with_warnings
from sifman.images.export import pull_and_export
from sifman.images.listing import Image, ImageInfo, describe, image_info, image_path, list_images
from sifman.images.pull import pull_image
from sifman.images.remove import Removal, remove_each
from sifman.images.session import Session


def pull(
    image: str,
    *,
    platform: str | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    share: bool = False,
) -> Image:
    """Make sure that `image` is in a store, and return it.

    No request is made for an image that is stored already, unless its tag is a pattern.

    `output` names a file for a copy. `progress` is called with the bytes downloaded and the bytes in all.
    `share` lets an image that needs a login into a store that others can read.
    """
    session = Session.open(os.environ, platform)
    options = pull_with_warnings(progress or no_progress, share=share)
    environment = synced_environment(image, session, options)
    if environment and output is not None:
        from sifman.environments.whole import export_environment  # noqa: PLC0415

        export_environment(environment, output, session, sync_options(options))
    if environment or output is None:
        stored, name = pull_image(image, session, options)
    else:
        stored, name = pull_and_export(image, output, session, options)
    return describe(stored, name)


def ls() -> list[Image]:
    """Return the stored images: one entry for each name and platform, and then those that have no name."""
    return list_images(Session.open(os.environ))


def info(image: str, *, platform: str | None = None) -> ImageInfo:
    """Return all that the stores know of an image. It is never pulled."""
    return image_info(image, Session.open(os.environ, platform))


def path(image: str, *, platform: str | None = None) -> Path:
    """Return the path of a stored image's SIF. It is never pulled."""
    return image_path(image, Session.open(os.environ, platform))


def rm(image: str, *, platform: str | None = None, force: bool = False) -> Removal:
    """Remove a name (for all platforms, unless one is given), and its image if that has no other name.

    An ID removes the image with all its names. An image that is held, or that a job may be reading, needs `force`.
    """
    session = Session.open(os.environ, platform)
    ((_, removal),) = remove_each([image], session, all_platforms=platform is None, force=force)
    return removal
