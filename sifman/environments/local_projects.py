"""Telling when a package on disk has changed in a way that its editable installation would not follow."""

from __future__ import annotations

import json
from pathlib import Path

from sifman.base.oci import digest_of
from sifman.environments.files import ProjectFiles
from sifman.environments.lists import pyproject

_SETUP_FILES = ("setup.py", "setup.cfg")


def dependencies_hash(folder: Path, files: ProjectFiles) -> str:
    """Return a hash of the files from which a package may take its dependencies."""
    tables = files.tables(folder / pyproject.FILE_NAME)
    tools = tables.child("tool")
    parts: list[object] = [tables.fields.get("project"), tools.fields.get("uv"), tools.fields.get("poetry")]
    if not pyproject.lists_its_dependencies(tables):
        named = tools.child("setuptools").child("dynamic").child("dependencies").fields.get("file", [])
        names = [*_SETUP_FILES, "requirements.txt", *(named if isinstance(named, list) else [named])]
        parts += [files.read_if_there(folder / str(name)) for name in names]
    return _hash_of(parts)


def build_hash(folder: Path, files: ProjectFiles) -> str:
    """Return a hash of the files that say how a package is built. Adding a dependency does not change it."""
    settings = pyproject.build_settings(files.tables(folder / pyproject.FILE_NAME).fields)
    return _hash_of([settings, *(files.read_if_there(folder / name) for name in _SETUP_FILES)])


def _hash_of(parts: list[object]) -> str:
    return digest_of(json.dumps(parts, sort_keys=True, default=str).encode())
