"""Reading a conda package's description from its file, without unpacking the rest."""

from __future__ import annotations

import os
import tarfile
import zipfile
from pathlib import Path

import zstandard

from sifman.base.errors import SifmanError

_INDEX = "info/index.json"


def read_index(archive: Path, shown_name: str) -> bytes:
    """Return the index.json of a .conda or .tar.bz2 file. Errors call the file `shown_name`."""
    try:
        if archive.suffix != ".conda":
            with tarfile.open(archive, "r|bz2") as members:
                return _index_among(members)
        with zipfile.ZipFile(archive) as parts:
            info = next((name for name in parts.namelist() if name.startswith("info-")), "info-*.tar.zst")
            stream = zstandard.ZstdDecompressor().stream_reader(parts.open(info))
            with stream, tarfile.open(fileobj=stream, mode="r|") as members:
                return _index_among(members)
    except (KeyError, tarfile.TarError, zipfile.BadZipFile, zstandard.ZstdError) as error:
        raise SifmanError(f"{shown_name} is not a conda package: {error.args[0]}", code="conda-failed") from error


def _index_among(members: tarfile.TarFile) -> bytes:
    for member in members:
        if os.path.normpath(member.name) == _INDEX and (content := members.extractfile(member)):
            return content.read()
    raise KeyError(f"it has no {_INDEX}")
