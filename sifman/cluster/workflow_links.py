"""Links in the image folders of workflow managers, under the names that they look for."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.leases import LONG_WORK_SECONDS, changing
from sifman.base.log import logger
from sifman.base.pasted import strip_pasted
from sifman.base.process_id import owner_token
from sifman.cluster.engine_files import FILE_NAMES
from sifman.images.environments import refuse_package_layer
from sifman.images.holds import pull_and_hold, release_all
from sifman.images.link_holds import hold_while_linked, linked_digest
from sifman.images.pull import PullOptions, ensure_pulled, settle_with_server
from sifman.images.resolve import resolve
from sifman.images.resolved import ById, ResolvedImage
from sifman.images.session import Session


def link_image(image: str, session: Session, options: PullOptions, *, tool: str, folder: str) -> Path:
    """Pull an image, link to it from a workflow manager's folder, and return the link's path.

    The link holds its image, because these tools do not tell the store when they use it.
    """
    image = strip_pasted(image)
    if tool == "snakemake" and "://" not in image:
        logger.warning("Snakemake goes by the text in the Snakefile, which is probably docker://%s", image)
    link = Path(os.path.abspath(folder), FILE_NAMES[tool](image))
    resolved = settle_with_server(resolve(image, session), session)
    if isinstance(resolved, ById):
        refuse_package_layer(ensure_pulled(resolved, session, options), image)
    with wrap_os_error(f"write {link}"):
        if os.path.lexists(link) and not linked_digest(link):
            raise SifmanError(
                f"{link} is there already, and is not a link into a store",
                "remove it, if it may go",
                code="foreign-file",
            )
        link.parent.mkdir(parents=True, exist_ok=True)
        holder = f"link {os.path.realpath(link.parent)}/{link.name}"
        with changing(link, seconds=LONG_WORK_SECONDS):
            stored = pull_and_hold(resolved, session, options, holder, f"{tool} link in {link.parent}")
            _replace_link(link, stored.path)
            release_all(session, holder, keep=frozenset([stored.record.digest]))
    return link


def pull_as_link(image: ResolvedImage, link: Path, session: Session, options: PullOptions) -> None:
    """Pull an image, and put a link to it where an engine expects the SIF. The engine may rename it in that folder."""
    image = settle_with_server(image, session)
    stored = ensure_pulled(image, session, options)
    with wrap_os_error(f"write {link}"):
        _replace_link(link, stored.path)  # before the hold, which a clean-up would release if it found no link
    hold_while_linked(stored, os.fspath(link.parent), session)
    ensure_pulled(image, session, options, digest=stored.record.digest)  # a clean-up may have come before the hold


def _replace_link(link: Path, destination: Path) -> None:
    """Point a link at a file in one step, so that a running workflow never finds it missing."""
    logger.debug("linking %s to %s", link, destination)
    new_link = link.with_name(owner_token(".sifman-"))
    try:
        new_link.symlink_to(destination)
        new_link.replace(link)
    finally:
        new_link.unlink(missing_ok=True)
