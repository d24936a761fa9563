"""Getting an image: from the store if it is there, else from its registry."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from sifman.base.errors import SifmanError, explained
from sifman.base.files import replacing
from sifman.base.platform import parse_platform
from sifman.naming import reference_for
from sifman.stored import Image, by_id, describe, digest_for, open_store


def pull(
    image: str,
    *,
    platform: str | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Image:
    """Make sure that `image` is in the store. For one that is, no request is made.

    `output` names a file for a copy. `progress` is called with the bytes downloaded and the bytes in all.
    """
    store = open_store()
    target = None if output is None else _output_path(output, store.root)
    name = None
    found = by_id(store, image)
    if not found:
        reference, wanted = reference_for(image), parse_platform(platform)
        name = str(reference)
        digest = digest_for(store, reference, wanted)
        found = store.image(digest) if digest else None
        if not found:
            from sifman.fetching import fetch

            found = fetch(store, reference, wanted, digest, progress or (lambda done, total: None))
    store.mark_use(found.record.digest, "found")

    if target:
        from sifman.image.assembly import export

        with explained(f"write {target}"), replacing(target, mode=0o777) as file:
            export(found.path, file)
    return describe(found, name)


def _output_path(output: str | os.PathLike[str], store: Path) -> Path:
    """Checked before the download, which may take minutes."""
    target = Path(os.path.realpath(output))
    if os.path.exists(target) and not os.path.isfile(target):
        kind = "a folder" if os.path.isdir(target) else "not a regular file"
        raise SifmanError(f"cannot write the copy to {output}: it is {kind}", "give a file name")
    if Path(os.path.realpath(store), "images") in target.parents:
        raise SifmanError(f"cannot write the copy to {output}: it would be inside a stored image")
    if not os.path.isdir(target.parent) or not os.access(target.parent, os.W_OK):
        cause = "is not writable" if os.path.isdir(target.parent) else "is not a folder"
        raise SifmanError(f"cannot write the copy to {output}: {target.parent} {cause}")
    return target
