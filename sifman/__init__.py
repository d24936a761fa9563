"""Pull NGC and Docker Hub images into SIF files, and run them with Apptainer or Singularity.

The names in `__all__` are the public API. They raise SifmanError and never print or exit; notes go to
the logger "sifman". All other modules are internal.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.version import VERSION as __version__

if TYPE_CHECKING:
    from sifman.api import Image, ImageInfo, Removal, info, ls, path, pull, rm, run

__all__ = [
    "Image",
    "ImageInfo",
    "NotFoundError",
    "Removal",
    "SifmanError",
    "__version__",
    "info",
    "ls",
    "path",
    "pull",
    "rm",
    "run",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a command pays only for what it needs.
    if name in __all__:
        return getattr(import_module("sifman.api"), name)
    raise AttributeError(f"module 'sifman' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
