"""The user's own folders, by the XDG convention."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from sifman.base.errors import SifmanError

RECIPES = Path(__file__).parent.parent / "recipes"
WRAPPERS = ".sifman"
"""The hidden folder, beside the module files, that holds their wrappers."""


def current_folder() -> Path:
    """Return the working directory, which may have been deleted under the user's shell."""
    try:
        return Path.cwd()
    except OSError as error:
        raise SifmanError("the working directory no longer exists", "cd to another folder") from error


def personal_folder() -> Path:
    """The default store. It also holds the runtime that sifman installs, and each image's user packages."""
    return _xdg("XDG_DATA_HOME", "~/.local/share")


def user_packages_of(key: str) -> Path:
    """Where pip install --user puts the packages of one image."""
    return personal_folder() / "python" / key


def config_folder() -> Path:
    return _xdg("XDG_CONFIG_HOME", "~/.config")


def cache_folder() -> Path:
    return _xdg("XDG_CACHE_HOME", "~/.cache")


def private_folder(parent: Path) -> Path:
    """This user's folder in a place that others can write to as well, such as /tmp."""
    folder = parent / f"sifman-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise SifmanError(f"{folder} is not a private folder of yours", "set TMPDIR or stage_dir to another place")
    return folder


def _xdg(variable: str, default: str) -> Path:
    base = os.environ.get(variable, "")
    return Path(base if os.path.isabs(base) else os.path.expanduser(default), "sifman")
