"""The names under which other tools keep an image's file."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Mapping


def apptainer_file_name(image: str) -> str:
    """Return the file that `apptainer pull` writes if it is given no name, such as ubuntu_24.04.sif."""
    last_part = image.rpartition("/")[2]
    if image.lower().startswith(("http://", "https://")):
        return last_part
    name, _, tag = last_part.partition(":")
    return f"{name}_{tag.partition(':')[0] or 'latest'}.sif"


def _nextflow_file_name(image: str) -> str:
    return re.sub("[:/]", "-", image.rpartition("://")[2]) + ".img"


def _snakemake_file_name(image: str) -> str:
    return hashlib.md5(os.fsencode(image), usedforsecurity=False).hexdigest() + ".simg"


FILE_NAMES: Mapping[str, Callable[[str], str]] = {"nextflow": _nextflow_file_name, "snakemake": _snakemake_file_name}
"""For each workflow manager, the function that gives the name of the file in which it looks for an image."""
