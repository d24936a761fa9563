"""Noticing that a command line has the user's script, or an option's value, where IMAGE belongs."""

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
_SMALL_NUMBER = re.compile(r"[0-9]{1,2}")


def require_image(verb: str, image: str, session: Session) -> None:
    """Raise an error if IMAGE is a script or a small number, unless the user has given an image that name."""
    is_number = _SMALL_NUMBER.fullmatch(image)
    if not is_number and not _is_script(image):
        return
    project = find_project()
    if resolve_alias(image, session) or (project and image in (*project.images, *project.environments)):
        return
    if is_number:
        raise SifmanError(
            f"{image} stands where the image belongs, so the option before it takes no value",
            f"--gpus {image}, if you meant that many GPUs",
            code="image-missing",
        )
    script = excerpt(image)
    where = "." if project and project.environments else "IMAGE"
    raise SifmanError(
        f"an image is missing: {script} is a script, and the image to run it in comes first",
        f"sifman {verb} {where} {shlex.quote(script)}; sifman ls lists the images that you have",
        code="image-missing",
    )


def _is_script(word: str) -> bool:
    """Return whether a word is a script's name. A registry may have an image such as `owner/tool.py`, which is none."""
    return bool(_SCRIPT.fullmatch(word)) and not os.path.isdir(word) and ("/" not in word or os.path.isfile(word))
