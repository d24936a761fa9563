"""Finding the layers of a new image that a stored one has already.

A run cannot be checked against its layer's digest, so reuse is a matter of trust in whoever made the SIF.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from sifman.base.errors import SifmanError
from sifman.base.oci import OciImage
from sifman.sif.assembly import reusable_segments
from sifman.sif.segments import Segment
from sifman.store.store import StoredImage
from sifman.store.stores import Stores


def stored_segments(
    source: OciImage, stores: Stores, deflate: str, *, private: bool, but: Collection[object]
) -> dict[str, Segment]:
    """By layer. `private` says whether the new image is; `but` are files that have proved damaged."""
    wanted = {layer.digest for layer in source.layers}
    found: dict[str, Segment] = {}
    for image in _candidates(stores):
        missing = wanted.intersection(image.record.layers) - set(found)
        if missing and image.path not in but and (private or not image.record.private):
            with suppress(OSError, SifmanError):
                if _is_trusted(image, stores) and not image.store.damage(image):
                    found |= reusable_segments(image.path, missing, deflate)
    return found


def _candidates(stores: Stores) -> Iterator[StoredImage]:
    """Only an image that sifman converted has layers in its record: never an imported file, nor one from oras://."""
    return filter(None, (store.recorded_image(digest) for store in stores.all for digest in store.digests()))


def _is_trusted(image: StoredImage, stores: Stores) -> bool:
    return image.store in stores.sites or image.store.config.reuse or image.path.stat().st_uid == os.getuid()
