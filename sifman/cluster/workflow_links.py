"""Links in the image folders of workflow managers, under the names that they look for."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.leases import LONG_WORK_SECONDS, changing
from sifman.base.log import logger
from sifman.base.oci import Progress
from sifman.base.pasted import tidy
from sifman.base.process_id import owner_token
from sifman.container.compatibility import warn_if_incompatible
from sifman.images.holds import pull_and_hold, release_all
from sifman.images.pull import PullOptions, expand_tag_pattern
from sifman.images.resolve import resolve
from sifman.images.session import Session
from sifman.store.layout import SIF, digest_in

FILE_NAMES: dict[str, Callable[[str], str]] = {
    "nextflow": lambda image: re.sub("[:/]", "-", image.rpartition("://")[2]) + ".img",
    "snakemake": lambda image: hashlib.md5(os.fsencode(image), usedforsecurity=False).hexdigest() + ".simg",
}


def link(tool: str, folder: str, image: str, *, platform: str | None, progress: Progress) -> Path:
    """The link holds its image, because those tools do not tell the store when they use it."""
    session, image = Session.open(os.environ, platform), tidy(image)
    if tool == "snakemake" and "://" not in image:
        logger.warning("Snakemake goes by the text in the Snakefile, which is probably docker://%s", image)
    path = Path(os.path.abspath(folder), FILE_NAMES[tool](image))
    meaning = expand_tag_pattern(resolve(image, session), session)
    with wrap_os_error(f"write {path}"):
        if os.path.lexists(path) and not _is_ours(path):
            raise SifmanError(
                f"{path} is there already, and is not a link into a store",
                "remove it, if it may go",
                code="foreign-file",
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        holder = f"link {os.path.realpath(path.parent)}/{path.name}"
        with changing(path, seconds=LONG_WORK_SECONDS):
            found = pull_and_hold(
                meaning, session, PullOptions(warn_if_incompatible, progress), holder, f"{tool} link in {path.parent}"
            )
            draft = path.with_name(owner_token(".sifman-"))
            try:
                draft.symlink_to(found.path)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            release_all(session, holder, keep=frozenset([found.record.digest]))
    return path


def _is_ours(path: Path) -> bool:
    target = Path(os.readlink(path)) if path.is_symlink() else path
    return path.is_symlink() and target.name == SIF and bool(digest_in(target.parent.name))
