"""Joins an environment's packages with the project's and the base's, whenever the environment's Python starts.

sifman copies this file into each environment, beside a .pth file that calls `activate`. It must load quickly.
"""

from __future__ import annotations

import os
import site
import sys

ADVICE = """\
pip cannot change this environment, because sifman.lock says what is in it.
try: sifman add PACKAGE (or sifman remove PACKAGE), outside the container"""

_OWN_FOLDER = os.path.dirname(__file__)
_CHANGING_COMMANDS = ("pip._internal.commands.install", "pip._internal.commands.uninstall")
_HARMLESS_OPTIONS = ("-t", "--target", "--prefix", "--root", "--dry-run", "--python", "-h", "--help")
_activated: list[bool] = []


class PipGuard:
    """An import hook that ends `pip install` with advice, before it downloads what it could not write anywhere."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        """End the program if it is pip, and is about to change the environment. Leave any other import alone."""
        if name in _CHANGING_COMMANDS and not os.access(_OWN_FOLDER, os.W_OK):
            raise SystemExit(ADVICE)


def activate(project_folder: str, base_folders: list[str], base_search_path: list[str]) -> None:
    """Put the project's packages first, the environment's second, and the base's last.

    `base_folders` are the base's site-packages, and `base_search_path` is the PYTHONPATH that the base sets.
    """
    # A venv's .pth files are read twice. And pip builds a package with only what that package asks for.
    if _activated or "pip-build-env-" in os.environ.get("PYTHONPATH", ""):
        return
    _activated.append(True)
    own_folders = [_OWN_FOLDER]
    if os.path.isdir(project_folder):
        own_folders[:0] = _add_editable_packages(project_folder)
    _move_before(own_folders, [_OWN_FOLDER, *map(os.path.normpath, base_search_path)])
    for folder in base_folders:
        site.addsitedir(folder)

    words = [word.partition("=")[0] for word in sys.argv]
    if ("install" in words or "uninstall" in words) and not any(option in words for option in _HARMLESS_OPTIONS):
        sys.meta_path.insert(0, PipGuard)


def _add_editable_packages(folder: str) -> list[str]:
    """Add a folder of editable packages, and return the entries that this adds to sys.path.

    Some are found by an import hook. It goes before Python's own, or a package of the same name in the base would win.
    """
    path_length, hook_count = len(sys.path), len(sys.meta_path)
    site.addsitedir(folder)
    new_hooks = sys.meta_path[hook_count:]
    del sys.meta_path[hook_count:]
    position = [getattr(hook, "__name__", "") for hook in sys.meta_path].index("PathFinder")
    sys.meta_path[position:position] = new_hooks
    return sys.path[path_length:]


def _move_before(moved: list[str], others: list[str]) -> None:
    """Move some entries of sys.path to just before the first of some others."""
    position = min(sys.path.index(folder) for folder in others if folder in sys.path)
    sys.path[position:] = [*moved, *(folder for folder in sys.path[position:] if folder not in moved)]
