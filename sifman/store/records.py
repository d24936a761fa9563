"""The small JSON files of a store. docs/formats.md describes them; fields may be added, never changed."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sifman.base.json_object import JsonObject
from sifman.base.process_id import user_name
from sifman.base.reference import DIGEST

DEFAULT_GRACE = 14 * 86400
BUILT = "built from "


def _now() -> int:
    return int(time.time())


@dataclass(frozen=True)
class StoreConfig:
    quota: int = 0
    """Bytes. 0 is none."""
    grace: int = DEFAULT_GRACE
    site: bool = False
    """Whether it has readers who cannot record their use."""
    reuse: bool = False
    """Whether a pull may take layers from the images of other members."""

    @classmethod
    def read(cls, document: JsonObject) -> StoreConfig:
        grace = _time(document, "grace") if "grace" in document.fields else DEFAULT_GRACE
        return cls(
            document.get("quota", int, 0), grace, document.get("site", bool, False), document.get("reuse", bool, False)
        )


@dataclass(frozen=True)
class ImageRecord:
    digest: str
    platform: str
    origin: str
    """The name, pinned by digest, under which the image came; or the archive or file."""
    created: int
    checksums: Sequence[tuple[int, str]]
    sample: str
    """The SHA-256 of the file's start and end, for the check before each run."""
    converted: bool
    cuda: str = ""
    private: bool = False
    stored: int = field(default_factory=_now)
    user: str = field(default_factory=user_name)
    layers: Sequence[str] = ()

    @property
    def is_written_by_sifman(self) -> bool:
        """Whether sifman wrote the file, so that what it says about its runs can be believed."""
        return self.converted or self.origin.startswith(BUILT)

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.checksums)

    @classmethod
    def read(cls, document: JsonObject) -> ImageRecord:
        return cls(
            digest=_digest(document, "digest"),
            platform=document.get("platform", str),
            origin=document.get("origin", str),
            created=_time(document, "created"),
            checksums=[(part.get("size", int), part.get("sha256", str)) for part in document.children("checksums")],
            sample=document.get("sample", str),
            converted=document.get("converted", bool),
            cuda=document.get("cuda", str, ""),
            private=document.get("private", bool, False),
            stored=_time(document, "stored"),
            user=document.get("user", str),
            layers=document.texts("layers"),
        )

    def fields(self) -> dict[str, Any]:
        return {**asdict(self), "checksums": [{"size": size, "sha256": sha256} for size, sha256 in self.checksums]}


@dataclass(frozen=True)
class HistoryEntry:
    """What a name meant from some moment on."""

    digest: str
    resolved: str
    """The digest that the registry had for the name: that of the index, if there is one."""
    action: str = "pull"
    source: str = ""
    """For an alias: where its image can be had again."""
    private: bool = False
    """Whether the registry asked for a login."""
    time: int = field(default_factory=_now)
    user: str = field(default_factory=user_name)

    @classmethod
    def read(cls, item: JsonObject) -> HistoryEntry:
        texts = (item.get("action", str), item.get("source", str, ""))
        stamp = (_time(item, "time"), item.get("user", str))
        return cls(_digest(item, "digest"), _digest(item, "resolved"), *texts, item.get("private", bool, False), *stamp)


@dataclass(frozen=True)
class NameRecord:
    name: str
    platform: str
    history: Sequence[HistoryEntry]
    """Oldest first, and never empty."""

    @property
    def current(self) -> HistoryEntry:
        return self.history[-1]

    @property
    def previous(self) -> HistoryEntry | None:
        """Where a rollback leads. Each one goes a step further back."""
        trail: list[HistoryEntry] = []
        for pointer in self.history:
            if pointer.action == "rollback":
                del trail[-1:]
            else:
                trail.append(pointer)
        return trail[-2] if len(trail) > 1 else None

    @classmethod
    def read(cls, document: JsonObject) -> NameRecord:
        history = [HistoryEntry.read(item) for item in document.children("history")]
        if not history:
            raise document.invalid("history", "a list with at least one entry")
        return cls(document.get("name", str), document.get("platform", str), history)


@dataclass(frozen=True)
class Hold:
    reason: str
    owner: str = field(default_factory=user_name)
    time: int = field(default_factory=_now)
    job: str = ""
    """SCHEDULER QUEUE ID, if it lasts until that job has ended."""

    @classmethod
    def read(cls, document: JsonObject) -> Hold:
        texts = document.get("reason", str), document.get("owner", str)
        return cls(*texts, _time(document, "time"), document.get("job", str, ""))

    def __str__(self) -> str:
        return f"{self.reason} ({self.owner})" if self.owner else self.reason


def read_index(document: JsonObject) -> str:
    return _digest(document, "digest")


def _digest(document: JsonObject, key: str) -> str:
    digest = document.get(key, str)
    if not DIGEST.fullmatch(digest):
        raise document.invalid(key, "a digest")
    return digest


def _time(document: JsonObject, key: str) -> int:
    seconds = document.get(key, int)
    if not 0 <= seconds < 1 << 36:
        raise document.invalid(key, "a time in seconds")
    return seconds
