"""Reading an image's packages and its GPU software from its files, without mounting or starting it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.gpu.scan import LANDMARKS, read_gpu_software
from sifman.gpu.software import GpuSoftware
from sifman.sif.reader import open_image
from sifman.software.package import PackageList
from sifman.software.scan import find_landmarks, read_packages


@dataclass(frozen=True)
class Inspection:
    """All that sifman reads from the files of one SIF or folder."""

    packages: PackageList
    software: GpuSoftware


def inspect_image(path: Path) -> Inspection:
    """Return what an image holds. This walks its whole tree, and reads the headers in its frameworks' libraries."""
    contents = open_image(path).contents
    if not contents:
        raise SifmanError(
            f"cannot look into {path}: its file system is no squashfs with gzip or zstd",
            "apptainer build NEW.sif, from that file",
            code="cannot-unpack",
        )
    with wrap_os_error(f"read the image {path}"), contents.reading():
        landmarks = find_landmarks(contents, LANDMARKS)
        inspection = Inspection(read_packages(contents, landmarks), read_gpu_software(contents, landmarks))
    frameworks = [f"{framework.title} for {framework.built_for}" for framework in inspection.software.frameworks]
    logger.debug("%s has %d packages, and the frameworks %s", path, len(inspection.packages.packages), frameworks)
    return inspection
