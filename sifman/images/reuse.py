"""Finding the layers of a new image that a stored image has already.

A layer segment cannot be checked against its layer's digest, so reuse is a matter of trust in whoever made the SIF.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.sif.assembly import reusable_segments
from sifman.sif.segments import Segment
from sifman.store.privacy import may_lend_layers
from sifman.store.store import StoredImage
from sifman.store.stores import Stores


def stored_segments(
    layers: Collection[str], stores: Stores, deflate: str, *, private: bool, skip: Collection[Path]
) -> dict[str, Segment]:
    """Return the segments that a new image can copy from stored ones, keyed by their layer's digest or name.

    `private` says whether the new image is private. `skip` holds the files that have proved damaged.
    """
    wanted = set(layers)
    segments: dict[str, Segment] = {}
    for donor in chain.from_iterable(store.recorded_images() for store in stores.all):
        # Only an image that sifman wrote has layers in its record: never an imported file, nor one from oras://.
        missing = wanted.intersection(donor.record.layers) - set(segments)
        if not missing or donor.path in skip or not may_lend_layers(donor, to_private_image=private):
            continue
        with ignoring(OSError, SifmanError):
            if not _is_trusted(donor, stores):
                logger.debug("taking no layers from %s, which is another user's", donor.path)
            elif not donor.damage():
                logger.debug("%s has %d of the layers", donor.path, len(missing))
                segments |= reusable_segments(donor.path, missing, deflate)
    return segments


def _is_trusted(image: StoredImage, stores: Stores) -> bool:
    return image.store in stores.sites or image.store.config.reuse or image.path.stat().st_uid == os.getuid()
