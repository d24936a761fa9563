"""Pulling an image, with a copy if one is wanted."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base import log
from sifman.base.errors import SifmanError, explained
from sifman.base.files import replacing
from sifman.base.oci import Progress
from sifman.base.pasted import tidy
from sifman.base.reference import Reference
from sifman.images.listing import Image, describe
from sifman.images.pull import obtain, settled
from sifman.images.resolve import Scene, meaning_of


def pull(
    image: str,
    *,
    platform: str | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    share: bool = False,
) -> Image:
    """Make sure that `image` is in a store. For one that is, no request is made, unless its tag is a pattern.

    `output` names a file for a copy. `progress` is called with the bytes downloaded and the bytes in all.
    `share` lets an image that needs a login into a store that others can read.
    """
    scene = Scene.load(platform)
    target = None if output is None else _output_path(output, scene)
    meaning = settled(meaning_of(image, scene, stored_match=False), scene)
    if isinstance(meaning.source, Reference) and "/" not in image and meaning.name != tidy(image):
        log.info("%s is %s", tidy(image), meaning.name)
    found = obtain(meaning, scene, progress, share=share)
    if target:
        from sifman.sif.assembly import export

        with explained(f"write {target}"), replacing(target, mode=0o700 if found.record.private else 0o777) as file:
            export(found.path, file, converted=found.record.is_own_make)
    return describe(found, meaning.name)


def _output_path(output: str | os.PathLike[str], scene: Scene) -> Path:
    """Checked before the download, which may take minutes."""
    target = Path(os.path.realpath(output))
    if os.path.exists(target) and not os.path.isfile(target):
        kind = "a folder" if os.path.isdir(target) else "not a regular file"
        raise SifmanError(f"cannot write the copy to {output}: it is {kind}", "give a file name")
    if any(Path(os.path.realpath(store.root), "images") in target.parents for store in scene.stores.all):
        raise SifmanError(f"cannot write the copy to {output}: it would be inside a stored image")
    if not os.path.isdir(target.parent) or not os.access(target.parent, os.W_OK):
        cause = "is not writable" if os.path.isdir(target.parent) else "is not a folder"
        raise SifmanError(f"cannot write the copy to {output}: {target.parent} {cause}")
    return target
