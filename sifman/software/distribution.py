"""The Linux distribution of an image, and the packages of dpkg and apk, whose databases are plain text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sifman.base.contents import ImageContents
from sifman.software.package import Package, parse_fields

_DPKG_STATUS = "/var/lib/dpkg/status"
_DPKG_STATUS_FOLDER = "/var/lib/dpkg/status.d"
"""Distroless images have no dpkg, and keep a file for each package here."""
_APK_DATABASES = ("/lib/apk/db/installed", "/usr/lib/apk/db/installed")
_LARGEST_DATABASE = 128 << 20
_DPKG_STATES_WITHOUT_FILES = ("not-installed", "config-files")


def read_os_release(contents: ImageContents[Any]) -> tuple[str, str]:
    """Return the distribution's ID and VERSION_ID. Either is empty if the image does not state it."""
    text = contents.read_text("/etc/os-release") or contents.read_text("/usr/lib/os-release")
    fields = dict(re.findall(r"""(?m)^(\w+)=["']?([^"'\r\n]*)""", text))
    return fields.get("ID", ""), fields.get("VERSION_ID", "")


def dpkg_packages(contents: ImageContents[Any]) -> Iterator[Package]:
    """Yield the packages of a Debian or an Ubuntu."""
    singles = [name for name in contents.names_in(_DPKG_STATUS_FOLDER) if not name.endswith(".md5sums")]
    for file in (_DPKG_STATUS, *(f"{_DPKG_STATUS_FOLDER}/{name}" for name in singles)):
        for fields in _paragraphs(contents, file):
            is_removed = fields.get("Status", "").strip().endswith(_DPKG_STATES_WITHOUT_FILES)
            if fields.get("Package") and fields.get("Version") and not is_removed:
                source, _, source_version = fields.get("Source", "").partition(" ")  # "util-linux (2.38.1-5)"
                yield Package(
                    kind="dpkg",
                    name=fields["Package"],
                    version=fields["Version"],
                    location=file,
                    architecture=fields.get("Architecture", ""),
                    source=source,
                    source_version=source_version.strip("() "),
                )


def apk_packages(contents: ImageContents[Any]) -> Iterator[Package]:
    """Yield the packages of an Alpine or a Wolfi."""
    file = next((file for file in _APK_DATABASES if contents.start_of(file)), None)
    if not file:
        return
    for fields in _paragraphs(contents, file):
        if fields.get("P") and fields.get("V"):
            yield Package(
                kind="apk",
                name=fields["P"],
                version=fields["V"],
                location=file,
                architecture=fields.get("A", ""),
                source=fields.get("o", ""),
            )


def _paragraphs(contents: ImageContents[Any], file: str) -> Iterator[dict[str, str]]:
    return map(parse_fields, contents.read_text(file, _LARGEST_DATABASE).split("\n\n"))
