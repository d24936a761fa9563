"""Noticing that a command line has the user's script where IMAGE belongs."""

from __future__ import annotations

import os
import re
import shlex

from sifman.base.errors import SifmanError
from sifman.base.project import find_project
from sifman.base.text import excerpt
from sifman.images.resolve import resolve_alias
from sifman.images.session import Session

_SCRIPT = re.compile(r"[^:@]+\.(py|sh|bash|R|r|jl|pl|ipynb)")


def require_image(verb: str, image: str, session: Session) -> None:
    """Raise an error if IMAGE is a script. A registry may have an image such as `owner/tool.py`, which is let pass."""
    if not _SCRIPT.fullmatch(image) or os.path.isdir(image) or ("/" in image and not os.path.isfile(image)):
        return
    project = find_project()
    if resolve_alias(image, session) or (project and image in (*project.images, *project.environments)):
        return
    script = excerpt(image)
    where = "." if project and project.environments else "IMAGE"
    raise SifmanError(
        f"an image is missing: {script} is a script, and the image to run it in comes first",
        f"sifman {verb} {where} {shlex.quote(script)}; sifman ls lists the images that you have",
        code="image-missing",
    )
