"""The file of one conda package: fetching it, checking its hashes, and reading its description."""

from __future__ import annotations

import hashlib
import os
import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import zstandard

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import read_range
from sifman.base.rattler_calls import NETWORK_HINT, cause_of
from sifman.base.text import without_login

if TYPE_CHECKING:
    from rattler import Client, RepoDataRecord

_INDEX = "info/index.json"


@dataclass(frozen=True)
class ListedPackage:
    """A conda package that is known only by its file's address, and perhaps by a hash of that file."""

    address: str
    sha256: str = ""
    md5: str = ""


async def fetch_record(package: ListedPackage, folder: Path, client: Client) -> RepoDataRecord:
    """Bring a package's file into a new folder, check it, and return the record that installs it from there."""
    import rattler  # noqa: PLC0415

    shown = without_login(package.address)
    archive = await _fetch(package.address, folder, client)
    sha256, md5 = _hashes_of(archive)
    for listed, found in ((package.sha256, sha256), (package.md5, md5)):
        if listed and listed != found:
            raise SifmanError(
                f"{shown} has the hash {found}, but the list of packages says {listed}",
                "again later; if it stays so, the file or the list has been changed",
                code="hash-mismatch",
            )

    index = folder / "index.json"
    index.write_bytes(_read_index(archive, shown))  # only it tells how to link the package
    record = rattler.PackageRecord.from_index_json(index, size=archive.stat().st_size, sha256=sha256, md5=md5)
    return rattler.RepoDataRecord(record, archive.name, archive.as_uri(), shown.rsplit("/", 2)[0])


async def _fetch(address: str, folder: Path, client: Client) -> Path:
    """Copy or download a file into a new folder, and return its path there."""
    import rattler.package_streaming  # noqa: PLC0415

    parts, shown = urlsplit(address), without_login(address)
    archive = folder / os.path.basename(unquote(parts.path))
    folder.mkdir(parents=True)
    if parts.scheme in ("", "file"):
        with wrap_os_error(f"read {shown}"):
            shutil.copyfile(unquote(parts.path), archive)
        return archive
    try:
        await rattler.package_streaming.download_to_path(client, address, archive)
    except Exception as error:  # rattler's errors share no base class
        raise SifmanError(f"cannot download {shown}: {cause_of(error)}", NETWORK_HINT, code="conda-failed") from error
    return archive


def _hashes_of(archive: Path) -> tuple[str, str]:
    """Return the SHA-256 and the MD5 of a file, in hex digits."""
    sha256, md5 = hashlib.sha256(), hashlib.md5(usedforsecurity=False)
    with open(archive, "rb") as file:
        for chunk in read_range(file, 0, archive.stat().st_size):
            sha256.update(chunk)
            md5.update(chunk)
    return sha256.hexdigest(), md5.hexdigest()


def _read_index(archive: Path, shown_name: str) -> bytes:
    """Return the index.json of a .conda or .tar.bz2 file, without unpacking the rest. Errors name `shown_name`."""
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
