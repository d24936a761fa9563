"""Choosing a locale that the image has. Perl, R and bash complain at every start about one that it lacks."""

from __future__ import annotations

import re
import struct

from sifman.base.contents import PathKind
from sifman.launch.container_image import ContainerImage

_FOLDER = "/usr/lib/locale"
_ARCHIVE = f"{_FOLDER}/locale-archive"
_ARCHIVE_HEADER = struct.Struct("=7I")
"""Its magic number, a serial number, three fields for the hash table, and the offset and length of the names."""
_ARCHIVE_MAGIC = 0xDE020109
_FALLBACKS = ("C.UTF-8", "en_US.UTF-8")


def usable_locale(wanted: str, image: ContainerImage) -> str:
    """Return `wanted` if the image has it or sifman cannot tell; else a UTF-8 locale that the image has, or C."""
    if wanted in ("", "C", "POSIX") or not image.contents or {"LOCPATH", "LOCALE_ARCHIVE"} & set(image.env):
        return wanted
    if all(image.find(path) is PathKind.NOTHING for path in (_FOLDER, "/etc/ld.so.cache")):
        return wanted  # not glibc, and musl takes any name
    installed = {_normalised(name) for name in image.contents.names_in(_FOLDER)}
    if _normalised(wanted) in installed:
        return wanted
    archived = _archived_locales(image.contents.start_of(_ARCHIVE)) if "locale-archive" in installed else set()
    if archived is None or _normalised(wanted) in archived:
        return wanted
    available = installed | archived
    candidates = (*_FALLBACKS, *sorted(name for name in available if name.endswith(".utf8")))
    return next((name for name in candidates if _normalised(name) in available), "C")


def _normalised(name: str) -> str:
    """Return the name as glibc stores it: en_GB.UTF-8 is en_GB.utf8."""
    return re.sub(r"(?<=\.)[^@]+", lambda codeset: re.sub("[^a-z0-9]", "", codeset[0].lower()), name, count=1)


def _archived_locales(start: bytes) -> set[str] | None:
    """Return the locales in glibc's archive, given its first bytes; or None if those do not hold all the names."""
    if len(start) < _ARCHIVE_HEADER.size:
        return None
    magic, *_, offset, length = _ARCHIVE_HEADER.unpack_from(start)
    if magic != _ARCHIVE_MAGIC or offset + length > len(start):
        return None
    return {_normalised(name) for name in start[offset : offset + length].decode("ascii", "replace").split("\0")}
