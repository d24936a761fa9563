"""Preparing the folder in which `pip install` puts an image's packages, and noticing when they may mislead."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sifman.base.errors import wrap_os_error
from sifman.base.files import names_in, replacing
from sifman.base.folders import private_folder, user_packages_of
from sifman.base.log import ignoring
from sifman.images.session import Session
from sifman.images.user_packages import site_folders
from sifman.launch import sandbox, user_site
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.python_setup import has_venv, startup_folder

FROZEN_VARIABLE = "SIFMAN_FROZEN_PACKAGES"
"""A job script sets it, so that the job does not see packages which were installed after it was submitted."""

_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")


def prepare_user_packages(image: ContainerImage, session: Session, host: Host) -> Path:
    """Return the folder for `pip install --user` in this start. Its parent is made, which must exist to be mounted.

    An environment's folder stays empty, because only its lock file says which packages it has. A job gets a folder on
    its node, which leads to the packages that were frozen for it.
    """
    layer = image.layer
    if (layer and layer.user_sites) or (not layer and session.environ.get(FROZEN_VARIABLE)):
        folder = _folder_for_job(image, session, host)
    else:
        folder = user_packages_of((layer or image).key, session.environ)
    with ignoring(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        if has_venv(image):
            _write_if_changed(startup_folder(folder) / "sitecustomize.py", Path(user_site.__file__).read_bytes())
    return folder


def notes_on_other_checkouts(folder: Path) -> Iterator[str]:
    """Yield a note if the project around the working directory is installed as editable from another checkout."""
    installed = {
        _normalised(package[1] or package[2]): site / entry
        for site in site_folders(folder)
        for entry in names_in(site)
        if (package := re.fullmatch(r"([^-]+)-.*\.dist-info|(.+)\.egg-link", entry))
    }
    for checkout, name in _projects_around(Path.cwd()) if installed else ():
        source = _editable_source(installed[name]) if name in installed else None
        if source and checkout not in (source, *source.parents):
            yield (
                f"{name} is installed as editable from {source}, so that code runs, and not the code in {checkout}; "
                "pip install -e . there switches, and sifman init gives each checkout an environment of its own"
            )


def _folder_for_job(image: ContainerImage, session: Session, host: Host) -> Path:
    place = sandbox.choose_place(None, session.environ, host, asked=True) or Path("/tmp")
    job = session.environ.get("SLURM_JOB_ID", "0")
    with wrap_os_error(f"write to {place}"):
        folder = private_folder(place) / "python" / f"{(image.layer or image).key}-{job}"
        if image.layer:
            for site in image.layer.user_sites:
                frozen = f"{image.layer.prefix}/{site}"
                _write_if_changed(folder / site / "frozen.pth", f"import site; site.addsitedir({frozen!a})\n".encode())
    return folder


def _write_if_changed(file: Path, content: bytes) -> None:
    with suppress(FileNotFoundError):
        if file.read_bytes() == content:
            return
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as output:
        output.write(content)


def _projects_around(workdir: Path) -> Iterator[tuple[Path, str]]:
    """Yield the nearest folder that has a Python project, with each name that its files may give the project."""
    for folder in (workdir, *workdir.parents):
        texts = []
        for file in _PROJECT_FILES:
            with suppress(OSError):
                texts.append((folder / file).read_text("utf-8", errors="replace"))
        if texts:
            names = re.findall(r"""\bname\s*=\s*["']?([A-Za-z0-9][\w.-]*)""", "\n".join(texts))
            yield from ((folder, name) for name in dict.fromkeys(map(_normalised, names)))
            return


def _editable_source(entry: Path) -> Path | None:
    """Return the folder from which a .dist-info or an .egg-link is installed as editable, if it is."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # most packages have no such record
        if entry.suffix == ".egg-link":
            return Path(os.path.realpath(os.fsdecode(entry.read_bytes()).partition("\n")[0]))
        origin = json.loads((entry / "direct_url.json").read_bytes())
        if origin["dir_info"]["editable"]:
            return Path(os.path.realpath(unquote(urlsplit(origin["url"]).path)))
    return None


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
