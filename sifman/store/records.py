"""The small JSON files of a store. docs/formats.md describes them.

The field names are the keys on disk, so a field may be added, but never renamed or changed. Times are Unix times.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sifman.base.amounts import DAY, LONGEST_PERIOD
from sifman.base.json_object import JsonObject
from sifman.base.process_id import user_name
from sifman.base.reference import DIGEST, parse_archive

DEFAULT_GRACE = 14 * DAY
BUILT_PREFIX = "built from "
"""How the `origin` of a built image starts."""


def _now() -> int:
    return int(time.time())


@dataclass(frozen=True)
class StoreConfig:
    """The rules that `sifman store init` has set for a store, as its store.json holds them."""

    quota: int = 0
    """The most bytes that the images may take together, or 0 for no limit."""
    grace: int = DEFAULT_GRACE
    """The seconds after an image's last use during which it is not removed. It should outlast the longest job."""
    site: bool = False
    """Whether the store has readers who cannot record their use."""
    reuse: bool = False
    """Whether a pull may take layers from the images of other members."""

    @classmethod
    def read(cls, stored: JsonObject) -> StoreConfig:
        """Return the configuration in a store.json. A missing field has its default."""
        return cls(
            grace=_read_seconds(stored, "grace") if "grace" in stored.fields else DEFAULT_GRACE,
            quota=stored.get("quota", int, 0),
            site=stored.get("site", bool, False),
            reuse=stored.get("reuse", bool, False),
        )


@dataclass(frozen=True)
class BuildRecord:
    """What an image was built from. `info --json` prints these fields."""

    name: str | None
    """The name that the build gave it."""
    base: str | None
    """The image that it lies on, as the recipe has named that. None if it starts from nothing."""
    base_digest: str | None = None
    recipe: str | None = None
    """The path of the recipe's file, if there was one."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The values of --build-arg that the recipe has used. Those that may be secret are replaced by ***."""
    options: Sequence[str] = ()
    """The other words of the command that have decided its content, such as --target and a stage."""

    @classmethod
    def read(cls, stored: JsonObject) -> BuildRecord:
        """Return the record in the field `build` of a record.json."""
        arguments = stored.child("arguments")
        return cls(
            name=stored.get("name", str, "") or None,
            base=stored.get("base", str, "") or None,
            base_digest=stored.get("base_digest", str, "") or None,
            recipe=stored.get("recipe", str, "") or None,
            arguments={name: arguments.get(name, str) for name in arguments.fields},
            options=stored.texts("options"),
        )

    def __str__(self) -> str:
        recipe = " ".join(filter(None, (self.recipe, *self.options)))
        return f"{recipe or 'a build'} on {self.base or 'scratch'}"


@dataclass(frozen=True)
class FileSums:
    """The `checksums` and the `sample` of a SIF, as an image's record has them."""

    checksums: Sequence[tuple[int, str]]
    sample: str

    @classmethod
    def read(cls, stored: JsonObject) -> FileSums:
        """Return the sums in the two fields of those names."""
        checksums = [(part.get("size", int), part.get("sha256", str)) for part in stored.children("checksums")]
        return cls(checksums=checksums, sample=stored.get("sample", str))

    def fields(self) -> dict[str, Any]:
        """Return those two fields."""
        checksums = [{"size": size, "sha256": sha256} for size, sha256 in self.checksums]
        return {"checksums": checksums, "sample": self.sample}


@dataclass(frozen=True)
class ImageRecord:
    """What a store knows about one image, as the record.json beside its SIF holds it."""

    digest: str
    platform: str
    origin: str
    """The name, pinned by digest, under which the image came; or the archive or file."""
    created: int
    """When the image's author made it."""
    checksums: Sequence[tuple[int, str]]
    """The size and the SHA-256 of each stretch of the file, from its start to its end."""
    sample: str
    """The SHA-256 of the file's start and end, for the check before each run."""
    converted: bool
    """Whether sifman converted the file from an image's layers."""
    cuda: str = ""
    private: bool = False
    stored: int = field(default_factory=_now)
    """When the image came into this store."""
    user: str = field(default_factory=user_name)
    layers: Sequence[str] = ()
    base: str = ""
    """For a package layer: the image that it is mounted over, as a reference with a digest, an ID or a path."""
    build: BuildRecord | None = None
    """For an image that `sifman build` has made, unless that was release 0.1.0."""
    before_signing: FileSums | None = None
    """For a signed SIF: the sums of the file that it has replaced. A kill may leave that file under this record."""

    @classmethod
    def read(cls, stored: JsonObject) -> ImageRecord:
        """Return the record in a record.json."""
        sums, before_signing = FileSums.read(stored), stored.child("before_signing")
        return cls(
            digest=_read_digest(stored, "digest"),
            platform=stored.get("platform", str),
            origin=stored.get("origin", str),
            created=_read_seconds(stored, "created"),
            checksums=sums.checksums,
            sample=sums.sample,
            converted=stored.get("converted", bool),
            cuda=stored.get("cuda", str, ""),
            private=stored.get("private", bool, False),
            stored=_read_seconds(stored, "stored"),
            user=stored.get("user", str),
            layers=stored.texts("layers"),
            base=stored.get("base", str, ""),
            build=BuildRecord.read(stored.child("build")) if stored.fields.get("build") else None,
            before_signing=FileSums.read(before_signing) if before_signing.fields else None,
        )

    @property
    def is_written_by_sifman(self) -> bool:
        """Whether sifman wrote the file, so that what it says about its layer segments can be believed."""
        return self.converted or self.how_built is not None

    @property
    def how_built(self) -> BuildRecord | None:
        """What is known of the build that made the image. None if it was pulled or imported."""
        if self.build or not self.origin.startswith(BUILT_PREFIX):
            return self.build
        base = self.origin.removeprefix(BUILT_PREFIX)
        return BuildRecord(name=None, base=None if base == "scratch" else base)

    @property
    def size(self) -> int:
        """The size of the SIF in bytes."""
        return sum(size for size, _ in self.checksums)

    @property
    def sums(self) -> FileSums:
        """The checksums and the sample together."""
        return FileSums(checksums=self.checksums, sample=self.sample)

    def with_sums(self, sums: FileSums, *, before_signing: FileSums | None = None) -> ImageRecord:
        """Return the record of the same image in another file."""
        return replace(self, checksums=sums.checksums, sample=sums.sample, before_signing=before_signing)

    def for_file_of(self, size: int) -> ImageRecord:
        """Return the record as it was before signing if the SIF still has that size, and otherwise as it is."""
        earlier = self.with_sums(self.before_signing) if self.before_signing else self
        return earlier if earlier.size == size else self

    def fields(self) -> dict[str, Any]:
        """Return the record as a record.json holds it."""
        before_signing = self.before_signing and self.before_signing.fields()
        fields = {**asdict(self), **self.sums.fields(), "before_signing": before_signing}
        for name in ("base", "build", "before_signing"):
            if not fields[name]:
                del fields[name]
        return fields


@dataclass(frozen=True)
class HistoryEntry:
    """One step in the history of a name: the image that it meant from some moment on."""

    digest: str
    resolved: str
    """The digest that the registry had for the name: that of the index, if there is one."""
    action: str = "pull"
    """What moved the name, such as "pull", "update" or "rollback"."""
    source: str = ""
    """For an alias: where its image can be had again."""
    private: bool = False
    """Whether the registry asked for a login."""
    time: int = field(default_factory=_now)
    user: str = field(default_factory=user_name)
    origin: str = ""
    """For a built image: its recipe and its base, in words. They outlast the image's own record."""
    from_site: bool = False
    """Whether a site's store had the image, so that the pull has recorded only its name."""

    @property
    def is_unverified_import(self) -> bool:
        """Whether the name was given to an imported file, whose digest in the registry is not known."""
        return self.action == "import" and self.resolved == self.digest

    @classmethod
    def read(cls, stored: JsonObject) -> HistoryEntry:
        """Return the step that one object in a name's `history` describes."""
        return cls(
            digest=_read_digest(stored, "digest"),
            resolved=_read_digest(stored, "resolved"),
            action=stored.get("action", str),
            source=stored.get("source", str, ""),
            origin=stored.get("origin", str, ""),
            private=stored.get("private", bool, False),
            from_site=stored.get("from_site", bool, False),
            time=_read_seconds(stored, "time"),
            user=stored.get("user", str),
        )


@dataclass(frozen=True)
class NameRecord:
    """A name or an alias for one platform, with every image that it has pointed at."""

    name: str
    platform: str
    history: Sequence[HistoryEntry]
    """The steps, oldest first. There is always at least one."""

    @classmethod
    def read(cls, stored: JsonObject) -> NameRecord:
        """Return the record in a file of names/ or aliases/."""
        history = [HistoryEntry.read(entry) for entry in stored.children("history")]
        if not history:
            raise stored.invalid("history", "a list with at least one entry")
        return cls(name=stored.get("name", str), platform=stored.get("platform", str), history=history)

    @property
    def current(self) -> HistoryEntry:
        """The latest step, which has the image that the name means now."""
        return self.history[-1]

    @property
    def yields_to_site(self) -> bool:
        """Whether a site's record of the name outranks this one: the name can move, and nobody chose its image."""
        return self.current.action == "pull" and "@" not in self.name and not parse_archive(self.name)

    @property
    def previous(self) -> HistoryEntry | None:
        """The step to which a rollback would lead, if any. Each rollback goes one step further back."""
        not_undone: list[HistoryEntry] = []
        for entry in self.history:
            if entry.action != "rollback":
                not_undone.append(entry)
            elif not_undone:
                not_undone.pop()
        return not_undone[-2] if len(not_undone) > 1 else None


@dataclass(frozen=True)
class Hold:
    """Who keeps an image from being removed, why, and since when."""

    reason: str
    owner: str = field(default_factory=user_name)
    time: int = field(default_factory=_now)
    job: str = ""
    """The job as SCHEDULER QUEUE ID, if the hold lasts only until that job has ended."""
    links_in: str = ""
    """A folder, if the hold lasts only while a link in it points to the image."""

    @classmethod
    def read(cls, stored: JsonObject) -> Hold:
        """Return the hold in a file of holds/."""
        return cls(
            reason=stored.get("reason", str),
            owner=stored.get("owner", str),
            time=_read_seconds(stored, "time"),
            job=stored.get("job", str, ""),
            links_in=stored.get("links_in", str, ""),
        )

    def __str__(self) -> str:
        return f"{self.reason} ({self.owner})" if self.owner else self.reason


@dataclass(frozen=True)
class Withdrawal:
    """Why an image may no longer be started, who has said so, and when."""

    digest: str
    reason: str
    names: Sequence[str] = ()
    """The names that the image had in the store at that time."""
    user: str = field(default_factory=user_name)
    time: int = field(default_factory=_now)

    @classmethod
    def read(cls, stored: JsonObject) -> Withdrawal:
        """Return the withdrawal in a file of withdrawn/."""
        return cls(
            digest=_read_digest(stored, "digest"),
            reason=stored.get("reason", str),
            names=stored.texts("names"),
            user=stored.get("user", str),
            time=_read_seconds(stored, "time"),
        )


def read_index(stored: JsonObject) -> str:
    """Return the digest of the image that a file of indexes/ names."""
    return _read_digest(stored, "digest")


def _read_digest(stored: JsonObject, key: str) -> str:
    digest = stored.get(key, str)
    if not DIGEST.fullmatch(digest):
        raise stored.invalid(key, "a digest")
    return digest


def _read_seconds(stored: JsonObject, key: str) -> int:
    seconds = stored.get(key, int)
    if not 0 <= seconds < LONGEST_PERIOD:
        raise stored.invalid(key, "a time in seconds")
    return seconds
