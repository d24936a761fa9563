"""The packages of Python and of conda. Each has a record of its own, and these may lie anywhere in an image."""

from __future__ import annotations

import posixpath
from typing import Any

from sifman.base.contents import ImageContents
from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.software.package import Package, parse_fields

PYTHON_RECORD_ENDINGS = (".dist-info", ".egg-info", ".egg")
CONDA_RECORDS = "conda-meta"

_PYTHON_HEADER_BYTES = 16 << 10
"""The name and the version are among the first lines."""
_LARGEST_CONDA_RECORD = 64 << 20


def python_package(contents: ImageContents[Any], record: str) -> Package | None:
    """Return the package of a .dist-info, an .egg-info or an .egg, or None if that does not name one."""
    for file in (f"{record}/METADATA", f"{record}/PKG-INFO", f"{record}/EGG-INFO/PKG-INFO", record):
        fields = parse_fields(contents.read_text(file, _PYTHON_HEADER_BYTES))
        name, version = fields.get("Name", "").strip(), fields.get("Version", "").strip()
        if name and version:
            return Package(kind="python", name=name, version=version, location=posixpath.dirname(record))
    return None


def conda_package(contents: ImageContents[Any], record: str) -> Package | None:
    """Return the package of a JSON file in conda-meta, or None if that does not describe one."""
    text = contents.read_text(record, _LARGEST_CONDA_RECORD)
    with ignoring(SifmanError):
        fields = JsonObject.parse(text.encode(), record)
        return Package(
            kind="conda",
            name=fields.get("name", str),
            version=fields.get("version", str),
            location=posixpath.dirname(posixpath.dirname(record)),
            architecture=fields.get("subdir", str, ""),
            build=fields.get("build", str, ""),
        )
    return None
