"""Comparing the node's libraries with an image's. What is slow to find out is remembered for each image.

Most starts need only what is remembered, so the package `libraries`, which brings the ELF parser, is imported late.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sifman.base.loader_cache import cached_libraries
from sifman.base.log import ignoring
from sifman.base.remembered import remembered
from sifman.images.local import LocalImage
from sifman.launch.runtime import Runtime

if TYPE_CHECKING:
    from sifman.libraries.image import ImageLibraries
    from sifman.libraries.library import Library
    from sifman.libraries.swap import LibrarySwap


class Unloadable(NamedTuple):
    """A library of the driver's that an image cannot load."""

    reason: str
    own_copy: str
    """The path of the image's library of that name, or "" if it has none."""


def swap_for(libraries: Sequence[Library], image: LocalImage, environ: Mapping[str, str]) -> LibrarySwap:
    """Return how these libraries of the node, and what they need, get into the image."""
    from sifman.libraries.swap import plan_swap  # noqa: PLC0415

    return plan_swap(libraries, _libraries_of(image, libraries[0].machine, environ), environ)


def unloadable_driver_libraries(
    image: LocalImage, runtime: Runtime, environ: Mapping[str, str]
) -> dict[str, Unloadable]:
    """Return, by name, those of the libraries that `--nv` brings which the image cannot load."""
    listed = _driver_library_names(runtime)
    files = [(name, path) for name, path in cached_libraries(environ) or () if name.startswith(listed)]
    if not files or not image.container.contents:
        return {}

    def compare() -> dict[str, tuple[str, str]]:
        from sifman.libraries.driver import find_unloadable  # noqa: PLC0415
        from sifman.libraries.node import library_at  # noqa: PLC0415

        libraries = {name: library for name, path in reversed(files) if (library := library_at(path))}
        own = _libraries_of(image, next(iter(libraries.values())).machine, environ) if libraries else None
        return find_unloadable(libraries, own) if own else {}

    versions = [(name, _version_of(path)) for name, path in files]
    key = _key_of(image)
    unloadable = remembered("driver-libraries", key and f"{key} {versions}", compare, environ)
    return {name: Unloadable(*fields) for name, fields in unloadable.items()}


def _driver_library_names(runtime: Runtime) -> tuple[str, ...]:
    """Return how the names of the libraries start that `--nv` looks for."""
    with ignoring(OSError):
        lines = os.fsdecode(Path(runtime.control_list_file).with_name("nvliblist.conf").read_bytes()).splitlines()
        return tuple(line.strip() for line in lines if line.startswith("lib"))
    return ()


def _version_of(path: str) -> tuple[str, int, int] | None:
    """Return what changes when a library is replaced, but is the same on all the nodes that have it."""
    with ignoring(OSError):
        status = os.stat(path)
        return os.path.realpath(path), status.st_size, status.st_mtime_ns
    return None


def _libraries_of(image: LocalImage, machine: str, environ: Mapping[str, str]) -> ImageLibraries | None:
    from sifman.libraries.image import ImageLibraries, list_library_files  # noqa: PLC0415

    if not image.container.contents:
        return None
    walk = functools.partial(list_library_files, image.container.contents)
    return ImageLibraries(
        image.container.contents,
        env=image.container.env,
        machine=machine,
        list_files=lambda: remembered("libraries", _key_of(image), walk, environ),
    )


def _key_of(image: LocalImage) -> str | None:
    """Return what tells this image from every other, or None for a folder, which may change at any time."""
    keys = [file.key for file in image.facts.files]
    return " ".join(filter(None, keys)) if keys and all(keys) else None
