"""The folders that sifman uses outside a store. The user's own follow the XDG convention."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from sifman._launcher.files import is_private
from sifman.base.errors import SifmanError

RECIPES = Path(__file__).parent.parent / "recipes"
"""The folder of the recipes and service profiles that ship with sifman."""
WRAPPERS = ".sifman"
"""The hidden folder, beside the module files or in a project, that holds the wrappers."""


def is_wrappers_folder(folder: Path) -> bool:
    """Return whether a folder is one that a module, or an environment's `activate`, puts on PATH."""
    return folder.match(f"{WRAPPERS}/*/bin")


def current_folder() -> Path:
    """Return the working directory, which may have been deleted under the user's shell."""
    try:
        return Path.cwd()
    except OSError as error:
        raise SifmanError(
            "the working directory no longer exists", "cd to another folder", code="no-working-directory"
        ) from error


def home_folder(environ: Mapping[str, str]) -> Path:
    """Return the user's home: HOME, or else the account's own."""
    return Path(environ.get("HOME") or os.path.expanduser("~"))


def personal_folder(environ: Mapping[str, str]) -> Path:
    """Return the default store. It also holds the runtime that sifman installs, and each image's user packages."""
    return _xdg_folder(environ, "XDG_DATA_HOME", ".local/share")


def user_packages_of(image_key: str, environ: Mapping[str, str]) -> Path:
    """Return the folder in which `pip install --user` puts the packages of one image."""
    return personal_folder(environ) / "python" / image_key


def config_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder of the user's settings file and logins."""
    return _xdg_folder(environ, "XDG_CONFIG_HOME", ".config")


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder for what sifman remembers only to save time."""
    return _xdg_folder(environ, "XDG_CACHE_HOME", ".cache")


def private_folder(parent: Path) -> Path:
    """Return this user's folder in a place that others can write to as well, such as /tmp. Make it if need be."""
    folder = parent / f"sifman-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(folder):
        raise SifmanError(
            f"{folder} is not a private folder of yours",
            "set TMPDIR or stage_dir to another place",
            code="folder-not-private",
        )
    return folder


def _xdg_folder(environ: Mapping[str, str], variable: str, below_home: str) -> Path:
    """Return sifman's folder in the one that `variable` names. By the convention, a relative path does not count."""
    base = environ.get(variable, "")
    return Path(base if os.path.isabs(base) else home_folder(environ) / below_home, "sifman")
