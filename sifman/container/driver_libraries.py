"""Checking the libraries that `--nv` brings against an image's C library, before the start."""

from __future__ import annotations

from collections.abc import Mapping

from sifman.base.errors import IncompatibleError
from sifman.container.image_libraries import unloadable_driver_libraries
from sifman.images.local import LocalImage
from sifman.launch.node_libraries import LibraryMounts, prefer_own_libraries
from sifman.launch.runtime import Runtime

CUDA_LIBRARY = "libcuda.so.1"
"""The one without which no program can use a GPU."""


def fit_driver_libraries(
    image: LocalImage, runtime: Runtime, environ: Mapping[str, str], *, must_compute: bool
) -> LibraryMounts:
    """Return the mounts that leave out what the image cannot load. With `must_compute`, CUDA's library must load."""
    unloadable = unloadable_driver_libraries(image, runtime, environ)
    if must_compute and CUDA_LIBRARY in unloadable:
        raise IncompatibleError(
            f"{image.name} cannot use this node's GPUs: {unloadable[CUDA_LIBRARY].reason}",
            "an image with a newer distribution; or --no-gpu",
        )
    own_copies = {name: library.own_copy for name, library in unloadable.items() if library.own_copy}
    return prefer_own_libraries({name: path for name, path in own_copies.items() if not name.startswith("libcuda.so")})
