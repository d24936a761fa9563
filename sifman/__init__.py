"""Pull NGC and Docker Hub images into SIF files, and run them with Apptainer or Singularity.

The names in `__all__` are the public API. They raise SifmanError and never print or exit; notes go to
the logger "sifman". All other modules are internal.
"""

TYPE_CHECKING = False  # the launcher waits for this file, so it imports nothing, not even `typing`
if TYPE_CHECKING:
    from typing import Any

    from sifman.api.building import build
    from sifman.api.checking import Verdict, check_image
    from sifman.api.images import info, ls, path, pull, rm
    from sifman.api.jobs import SubmittedJob, submit
    from sifman.api.running import run
    from sifman.base.errors import NotFoundError, SifmanError
    from sifman.images.listing import Image, ImageInfo
    from sifman.images.remove import Removal

    __version__: str

__all__ = [
    "Image",
    "ImageInfo",
    "NotFoundError",
    "Removal",
    "SifmanError",
    "SubmittedJob",
    "Verdict",
    "__version__",
    "build",
    "check_image",
    "info",
    "ls",
    "path",
    "pull",
    "rm",
    "run",
    "submit",
]

_NAMES_BY_MODULE = {
    "api.building": ("build",),
    "api.checking": ("Verdict", "check_image"),
    "api.images": ("info", "ls", "path", "pull", "rm"),
    "api.jobs": ("SubmittedJob", "submit"),
    "api.running": ("run",),
    "base.errors": ("NotFoundError", "SifmanError"),
    "images.listing": ("Image", "ImageInfo"),
    "images.remove": ("Removal",),
}


def __getattr__(name: str) -> "Any":
    from importlib import import_module  # noqa: PLC0415

    if name == "__version__":
        return import_module("sifman.base.version").VERSION
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"sifman.{module}"), name)
    raise AttributeError(f"module 'sifman' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
