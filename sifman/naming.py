"""What the text that a user gives as IMAGE stands for."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.reference import Reference, parse_reference
from sifman.registry import catalogue


def local_path(image: str | os.PathLike[str]) -> Path | None:
    """The file or folder that IMAGE names, if it has the form of a path."""
    text = os.fspath(image)
    has_form = text.startswith(("/", "./", "../")) or (text.endswith((".sif", ".simg")) and "://" not in text)
    return Path(text).absolute() if has_form or not isinstance(image, str) else None


def reference_for(image: str) -> Reference:
    if local_path(image):
        raise SifmanError(f"{image} is a file, not an image in a registry or the store", f"sifman run {image}")
    return parse_reference(catalogue.expand(image.strip()))
