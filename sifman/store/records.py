"""The small JSON files of a store. docs/formats.md describes them; fields may be added, never changed."""

from __future__ import annotations

import os
import pwd
import time
from dataclasses import asdict, dataclass
from typing import Any

from sifman.base.documents import Document
from sifman.base.reference import DIGEST


@dataclass(frozen=True)
class ImageRecord:
    digest: str
    platform: str
    origin: str
    """The name, pinned by digest, under which the image was converted."""
    size: int
    created: int
    stored: int
    checksums: list[tuple[int, str]]

    @classmethod
    def read(cls, document: Document) -> ImageRecord:
        return cls(
            digest=_digest(document, "digest"),
            platform=document.get("platform", str),
            origin=document.get("origin", str),
            size=document.get("size", int),
            created=_time(document, "created"),
            stored=_time(document, "stored"),
            checksums=[(part.get("size", int), part.get("sha256", str)) for part in document.children("checksums")],
        )

    def fields(self) -> dict[str, Any]:
        checksums = [{"size": size, "sha256": sha256} for size, sha256 in self.checksums]
        return {**asdict(self), "checksums": checksums}


@dataclass(frozen=True)
class Pointer:
    """What a name meant from some moment on."""

    digest: str
    resolved: str
    """The digest that the registry had for the name: that of the index, if there is one."""
    time: int
    user: str

    @classmethod
    def now(cls, digest: str, resolved: str) -> Pointer:
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            user = str(os.getuid())
        return cls(digest, resolved, int(time.time()), user)


@dataclass(frozen=True)
class NameRecord:
    name: str
    platform: str
    history: list[Pointer]
    """Oldest first, and never empty."""

    @property
    def current(self) -> Pointer:
        return self.history[-1]

    @classmethod
    def read(cls, document: Document) -> NameRecord:
        history = [
            Pointer(_digest(item, "digest"), _digest(item, "resolved"), _time(item, "time"), item.get("user", str))
            for item in document.children("history")
        ]
        if not history:
            raise document.invalid("history", "a list with at least one entry")
        return cls(document.get("name", str), document.get("platform", str), history)

    def fields(self) -> dict[str, Any]:
        return asdict(self)


def _digest(document: Document, key: str) -> str:
    digest = document.get(key, str)
    if not DIGEST.fullmatch(digest):
        raise document.invalid(key, "a digest")
    return digest


def _time(document: Document, key: str) -> int:
    seconds = document.get(key, int)
    if not 0 <= seconds < 1 << 36:
        raise document.invalid(key, "a time in seconds since 1970")
    return seconds
