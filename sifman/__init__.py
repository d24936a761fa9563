"""Pull NGC and Docker Hub images into SIF files, and run them with Apptainer or Singularity.

The names in `__all__` are the public API. They raise SifmanError and never print or exit; notes go to
the logger "sifman". All other modules are internal.
"""

TYPE_CHECKING = False  # the launcher waits for this file, so it imports nothing, not even `typing`
if TYPE_CHECKING:
    from typing import Any

    from sifman.api import Image, ImageInfo, Removal, info, ls, path, pull, rm, run
    from sifman.base.errors import NotFoundError, SifmanError

    __version__: str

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


def __getattr__(name: str) -> "Any":
    from importlib import import_module  # noqa: PLC0415

    if name == "__version__":
        return import_module("sifman.base.version").VERSION
    if name in ("NotFoundError", "SifmanError"):
        return getattr(import_module("sifman.base.errors"), name)
    if name in __all__:
        return getattr(import_module("sifman.api"), name)
    raise AttributeError(f"module 'sifman' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
