"""Pulling an image, with a copy if one is wanted."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base import log
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import replacing
from sifman.base.oci import Progress
from sifman.base.pasted import tidy
from sifman.base.reference import Reference
from sifman.images.listing import Image, describe
from sifman.images.pull import ensure_pulled, expand_tag_pattern
from sifman.images.resolve import Session, meaning_of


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
    session = Session.load(platform)
    target = None if output is None else _output_path(output, session)
    meaning = expand_tag_pattern(meaning_of(image, session, stored_match=False), session)
    if isinstance(meaning.source, Reference) and "/" not in image and meaning.name != tidy(image):
        log.info("%s is %s", tidy(image), meaning.name)
    found = ensure_pulled(meaning, session, progress, share=share)
    if target:
        from sifman.sif.assembly import export

        with wrap_os_error(f"write {target}"), replacing(target, mode=0o700 if found.record.private else 0o777) as file:
            export(found.path, file, converted=found.record.is_written_by_sifman)
    return describe(found, meaning.name)


def _output_path(output: str | os.PathLike[str], session: Session) -> Path:
    """Checked before the download, which may take minutes."""
    target = Path(os.path.realpath(output))
    if os.path.exists(target) and not os.path.isfile(target):
        kind = "a folder" if os.path.isdir(target) else "not a regular file"
        raise SifmanError(f"cannot write the copy to {output}: it is {kind}", "give a file name")
    if any(Path(os.path.realpath(store.root), "images") in target.parents for store in session.stores.all):
        raise SifmanError(f"cannot write the copy to {output}: it would be inside a stored image")
    if not os.path.isdir(target.parent) or not os.access(target.parent, os.W_OK):
        cause = "is not writable" if os.path.isdir(target.parent) else "is not a folder"
        raise SifmanError(f"cannot write the copy to {output}: {target.parent} {cause}")
    return target
