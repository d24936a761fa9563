"""The packages of rpm, from its SQLite database. Each row there holds the binary header of one package."""

from __future__ import annotations

import itertools
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.log import ignoring
from sifman.software.package import Package

_FOLDERS = ("/var/lib/rpm", "/usr/lib/sysimage/rpm")
_DATABASES = ("rpmdb.sqlite", "Packages.db", "Packages")
"""The database in SQLite's format, in SUSE's, and in Berkeley DB's, which RHEL 8 has. sifman reads only the first."""
_LARGEST_DATABASE = 512 << 20
_MOST_PACKAGES = 100_000

_COUNTS = struct.Struct(">II")  # index entries, bytes of data
_INDEX_ENTRY = struct.Struct(">IIII")  # tag, type, offset in the data, count
_NUMBER = struct.Struct(">I")
_NAME, _VERSION, _RELEASE, _EPOCH, _ARCHITECTURE, _SOURCE_RPM = 1000, 1001, 1002, 1003, 1022, 1044
_SIGNING_KEY = "gpg-pubkey"
"""The name under which rpm lists an imported key as if it were a package."""


def find_rpm_database(contents: ImageContents[Any]) -> str | None:
    """Return the path of the image's rpm database, if it has one."""
    files = (f"{folder}/{name}" for name in _DATABASES for folder in _FOLDERS)
    return next((file for file in files if contents.find(file) is PathKind.FILE), None)


def rpm_packages(contents: ImageContents[Any], database: str) -> list[Package] | None:
    """Return the packages in an rpm database, or None if it has another format or is damaged."""
    if not database.endswith(".sqlite"):
        return None
    with ignoring(ImportError):  # a Python that a site has compiled often lacks this module
        import sqlite3  # noqa: PLC0415

        with ignoring(sqlite3.Error, struct.error, ValueError), tempfile.TemporaryDirectory() as folder:
            copy = _copy_database(contents, database, Path(folder))
            with closing(sqlite3.connect(copy)) as connection:
                # The file is a stranger's, and a view in it could compute for ever.
                allowed = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
                connection.set_authorizer(
                    lambda action, _table, _column, _database, view: (
                        sqlite3.SQLITE_OK if action in allowed and not view else sqlite3.SQLITE_DENY
                    )
                )
                rows = itertools.islice(connection.execute("SELECT CAST(blob AS BLOB) FROM Packages"), _MOST_PACKAGES)
                packages = [parse_header(header or b"", database) for (header,) in rows]
            return [package for package in packages if package.name != _SIGNING_KEY]
    return None


def parse_header(header: bytes, database: str) -> Package:
    """Return the package that an rpm header describes. A damaged one raises ValueError or struct.error."""
    count, _ = _COUNTS.unpack_from(header)
    data_start = _COUNTS.size + count * _INDEX_ENTRY.size
    entries: Iterator[tuple[int, ...]] = _INDEX_ENTRY.iter_unpack(header[_COUNTS.size : data_start])
    offsets = {tag: data_start + offset for tag, _, offset, _ in entries}

    def text(tag: int) -> str:
        if tag not in offsets:
            return ""
        return header[offsets[tag] : header.index(b"\0", offsets[tag])].decode("utf-8", "replace")

    if not text(_NAME) or not text(_VERSION):
        raise ValueError("an rpm header has no name or no version")
    version = f"{text(_VERSION)}-{text(_RELEASE)}"
    epoch = f"{_NUMBER.unpack_from(header, offsets[_EPOCH])[0]}:" if _EPOCH in offsets else ""
    source, *source_parts = text(_SOURCE_RPM).removesuffix(".src.rpm").rsplit("-", 2)  # NAME-VERSION-RELEASE
    source_version = "-".join(source_parts)
    return Package(
        kind="rpm",
        name=text(_NAME),
        version=epoch + version,
        location=database,
        architecture=text(_ARCHITECTURE),
        source=source,
        source_version="" if source_version == version else source_version,
    )


def _copy_database(contents: ImageContents[Any], database: str, folder: Path) -> Path:
    """Copy the database to where SQLite can open it, with its write-ahead log, which may hold the last changes."""
    copy = folder / "rpmdb.sqlite"
    for suffix in ("", "-wal"):
        if stream := contents.open(database + suffix):
            with stream:
                Path(f"{copy}{suffix}").write_bytes(stream.read(_LARGEST_DATABASE))
    return copy
