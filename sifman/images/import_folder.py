"""Finding the image files in a folder that is to be imported."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from sifman.base.errors import SifmanError, code_of_os_error
from sifman.base.log import ignoring, logger
from sifman.sif.sif_format import is_sif
from sifman.store.layout import is_store

_SUFFIXES = (".sif", ".simg")
"""A file with another ending must be a SIF by its content. A bare .img or .sqsh may be an overlay or a data set."""


def image_files_in(folder: Path, on_error: Callable[[SifmanError], None]) -> Iterator[Path]:
    """Yield the image files in a folder and below it, in the order of their names.

    Hidden entries, links to folders, sandboxes and stores are passed over. A folder that cannot be read is shown to
    `on_error`, and does not stop the search.
    """

    def report(error: OSError) -> None:
        on_error(SifmanError(f"cannot read {error.filename}: {error.strerror}", code=code_of_os_error(error)))

    for parent, folders, files in os.walk(folder, onerror=report):
        if ".singularity.d" in folders or is_store(Path(parent)):
            logger.info("passed over %s, which is a sandbox or a store", parent)
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(_is_meant_as_image, paths)


def _is_meant_as_image(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not os.path.isfile(path):
        return False
    with ignoring(OSError), open(path, "rb") as file:
        return is_sif(file)
    return False
