"""Lets a read-only virtual environment use the user's own packages, and lets its pip install there.

sifman copies this file as sitecustomize.py into a folder on PYTHONPATH. An image's Python loads it, which may be 2.7.
"""

import os
import site
import sys


class PipAdapter(object):
    """An import hook that hides the virtual environment from pip, which would refuse to install for the user."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        # type: (str, object, object) -> None
        """Leave every import to Python's own hooks."""
        if name == "pip._internal":
            sys.base_prefix = sys.prefix
            os.environ.setdefault("PIP_BREAK_SYSTEM_PACKAGES", "1")


def add_user_packages():
    # type: () -> None
    """Put the user's packages before those of the virtual environment, where Python has them outside one."""
    site.ENABLE_USER_SITE = True
    user_site, own_sites = site.getusersitepackages(), site.getsitepackages()
    position = min([sys.path.index(folder) for folder in own_sites if folder in sys.path] or [len(sys.path)])
    later = [folder for folder in sys.path[position:] if folder != user_site]
    del sys.path[position:]
    if os.path.isdir(user_site):
        site.addsitedir(user_site)
    sys.path += [folder for folder in later if folder not in sys.path]
    if sys.version_info[0] > 2:
        sys.meta_path.insert(0, PipAdapter)


def load_other_sitecustomize():
    # type: () -> None
    """Load the module of this name that Python would have found without this one."""
    own_module = sys.modules.pop("sitecustomize")
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = own_module


if __name__ == "sitecustomize":
    is_virtual = sys.prefix != getattr(sys, "base_prefix", sys.prefix)
    if is_virtual and not sys.flags.no_user_site and not os.access(sys.prefix, os.W_OK):
        add_user_packages()
    load_other_sitecustomize()
