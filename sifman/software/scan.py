"""One walk through an image, which finds the records of its packages and any other files that the caller wants."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from sifman.base.contents import ImageContents, WalkedFolder
from sifman.software.distribution import apk_packages, dpkg_packages, read_os_release
from sifman.software.environments import CONDA_RECORDS, PYTHON_RECORD_ENDINGS, conda_package, python_package
from sifman.software.package import PackageList, sorted_packages
from sifman.software.rpm import find_rpm_database, rpm_packages

_MOUNT_POINTS = ("dev", "proc", "sys")
_WITHOUT_PACKAGES = ("__pycache__", ".git")
_DOWNLOAD_CACHES = ("uv", "pip", "rattler")
"""These folders of a .cache hold unpacked packages that are not installed, as conda's pkgs does."""


def find_landmarks(contents: ImageContents[Any], other_names: re.Pattern[str]) -> list[str]:
    """Return the paths of the Python and conda records in an image, and of all whose name `other_names` matches."""
    paths = []
    for folder in contents.walk():
        if folder.path.endswith(f"/{CONDA_RECORDS}/"):
            names = [name for name in folder.names if name.endswith(".json")]
        else:
            names = [name for name in folder.names if name.endswith(PYTHON_RECORD_ENDINGS) or other_names.match(name)]
        paths += [folder.path + name for name in sorted(names)]
        folder.subfolders[:] = [name for name in folder.subfolders if _may_hold_installed_packages(folder, name)]
    return paths


def read_packages(contents: ImageContents[Any], landmarks: Sequence[str]) -> PackageList:
    """Return all the packages of an image. `landmarks` is what `find_landmarks` has found in it."""
    rpm_database = find_rpm_database(contents)
    from_rpm = rpm_packages(contents, rpm_database) if rpm_database else []
    from_records = [
        python_package(contents, path) if path.endswith(PYTHON_RECORD_ENDINGS) else conda_package(contents, path)
        for path in landmarks
        if path.endswith(PYTHON_RECORD_ENDINGS) or f"/{CONDA_RECORDS}/" in path
    ]
    packages = [*dpkg_packages(contents), *apk_packages(contents), *(from_rpm or ()), *filter(None, from_records)]
    distribution, release = read_os_release(contents)
    return PackageList(
        packages=sorted_packages(packages),
        distribution=distribution,
        release=release,
        unread=(rpm_database,) if rpm_database and from_rpm is None else (),
    )


def _may_hold_installed_packages(parent: WalkedFolder, name: str) -> bool:
    if parent.path == "/" and name in _MOUNT_POINTS:
        return False
    if name == "pkgs":
        return CONDA_RECORDS not in parent.names and not parent.path.endswith(("conda/", "mamba/"))
    if name in _DOWNLOAD_CACHES:
        return not parent.path.endswith("/.cache/")
    return name not in _WITHOUT_PACKAGES and not name.endswith((".dist-info", ".egg-info"))
