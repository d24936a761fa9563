"""The packages that `pip install` has added to an image outside any project. They lie in a folder of the user's own."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from sifman.base.files import names_in
from sifman.base.folders import user_packages_of
from sifman.base.log import logger
from sifman.base.oci import short_digest
from sifman.base.text import format_list
from sifman.images.session import Session


def site_folders(folder: Path) -> list[Path]:
    """Return the site-packages in an image's folder of user packages: one for each Python that has installed any."""
    return [folder / "lib" / python / "site-packages" for python in names_in(folder / "lib")]


def installed_by_pip(image_key: str, environ: Mapping[str, str]) -> list[str]:
    """Return the user's packages for an image, each as NAME==VERSION. An old-style editable one has only its name."""
    packages = []
    for site in site_folders(user_packages_of(image_key, environ)):
        for entry in names_in(site):
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info"):
                packages.append("==".join(stem.split("-")[:2]))
            elif suffix == "egg-link":
                packages.append(stem)
    return packages


def warn_of_packages_left_behind(name: str, old_digest: str, session: Session) -> None:
    """Tell the user which of their packages a name loses, now that it has moved to another image."""
    if packages := installed_by_pip(short_digest(old_digest), session.environ):
        logger.warning(
            "your pip packages stay with the old image %s: %s; to have them again: sifman run %s pip install %s",
            short_digest(old_digest),
            format_list(packages),
            shlex.quote(name),
            shlex.join(packages),
        )


def say_where_packages_stay(removed_digests: Iterable[str], session: Session) -> None:
    """Tell the user of the packages that they had for images which are gone. They serve again if one comes back."""
    for key in map(short_digest, removed_digests):
        if packages := installed_by_pip(key, session.environ):
            folder = user_packages_of(key, session.environ)
            logger.warning("your pip packages for %s (%s) are still in %s", key, format_list(packages, 3), folder)
