"""Which of the libraries that `--nv` brings an image cannot load.

Some are not NVIDIA's but the node's distribution's, such as libGL. In an image with an older C library they fail, and
they hide the image's own copies, which would work.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from sifman.libraries.image import ImageLibraries
from sifman.libraries.library import Library
from sifman.libraries.symbols import why_unloadable

_GL_DISPATCH = re.compile(r"lib(GL|GLX|EGL|OpenGL|GLESv1_CM|GLESv2|GLdispatch)\.so.*")
"""Matches the parts of libglvnd, which work only with each other."""


def find_unloadable(libraries: Mapping[str, Library], image: ImageLibraries) -> dict[str, tuple[str, str]]:
    """Return, by name, the libraries that fail in an image. Without glibc it can use none, so none is returned.

    Each has the reason, and the path of the image's own copy, which is "" if it has none.
    """
    if not image.on_library_path("libc.so.6"):
        return {}
    reasons = {name: reason for name, library in libraries.items() if (reason := why_unloadable(library, image))}
    if failing := next(filter(_GL_DISPATCH.fullmatch, reasons), None):
        reasons = dict.fromkeys(filter(_GL_DISPATCH.fullmatch, libraries), reasons[failing]) | reasons
    own_copies = {name: image.on_library_path(name) for name in reasons}
    return {name: (reasons[name], own.path if own else "") for name, own in own_copies.items()}
