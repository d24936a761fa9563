"""Summing up the records of starts: who uses each module and image, and what nobody uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timezone

from sifman.cluster.module_records import Module
from sifman.cluster.site.records import read_site_records
from sifman.cluster.usage_records import UsageRecord
from sifman.images.session import Session


@dataclass(frozen=True)
class UsageRow:
    """The use of a module, or that of an image without one. `site usage --json` prints these fields."""

    module: str | None
    image: str
    users: int = 0
    starts: int = 0
    starts_in_jobs: int = 0
    last_used: datetime | None = None
    """The beginning of the day of the last start."""


@dataclass
class _Sum:
    """The records of one row so far."""

    uids: set[int] = field(default_factory=set)
    starts: int = 0
    starts_in_jobs: int = 0
    last_day: date = date.min
    last_image: str = ""

    def add(self, record: UsageRecord, image: str) -> None:
        """Count a record, whose image the report calls `image`."""
        self.uids.add(record.uid)
        self.starts += record.starts
        if record.in_job:
            self.starts_in_jobs += record.starts
        self.last_day, self.last_image = max((self.last_day, self.last_image), (record.day, image))

    def row(self, module: str | None, image: str | None) -> UsageRow:
        """Return the row. Without an `image`, it has the one that was started last."""
        return UsageRow(
            module=module,
            image=image or self.last_image,
            users=len(self.uids),
            starts=self.starts,
            starts_in_jobs=self.starts_in_jobs,
            last_used=datetime.combine(self.last_day, time(), timezone.utc),
        )


def usage_rows(records: Iterable[UsageRecord], modules: Sequence[Module], session: Session) -> list[UsageRow]:
    """Return the rows of the report, most used first. They end with the modules and site images that nobody uses."""
    site_images = _site_images(session)
    by_module: dict[str, _Sum] = defaultdict(_Sum)
    by_image: dict[str, _Sum] = defaultdict(_Sum)
    started_digests = set()
    for record in records:
        image = _image_name(record, site_images)
        (by_module[record.module] if record.module else by_image[image]).add(record, image)
        started_digests.add(record.digest)

    module_images = {module.name: module.image for module in modules}
    rows = [total.row(name, module_images.get(name)) for name, total in by_module.items()]
    rows += [total.row(None, image) for image, total in by_image.items()]
    rows += [UsageRow(module=name, image=image) for name, image in module_images.items() if name not in by_module]

    shown_digests = started_digests | _digests_of(modules)
    unused = {names[0] for digest, names in site_images.items() if digest not in shown_digests}
    rows += [UsageRow(module=None, image=image) for image in unused - by_image.keys()]
    return sorted(rows, key=lambda row: (-row.users, -row.starts, row.module is None, row.module or row.image))


def _digests_of(modules: Sequence[Module]) -> set[str]:
    """Return the digests of the modules' images. A module of a site file may have one for each platform."""
    digests = {module.pinned.rpartition("@")[2] for module in modules}
    for folder in {module.folder for module in modules}:
        digests.update(digest for record in read_site_records(folder).values() for digest in record.digests.values())
    return digests


def _image_name(record: UsageRecord, site_images: Mapping[str, Sequence[str]]) -> str:
    """Return what the report calls a record's image. Jobs and kernels start an image by digest, and not by its name."""
    names = site_images.get(record.digest or "")
    return names[0] if names and record.image not in names else record.image


def _site_images(session: Session) -> dict[str, list[str]]:
    """Return the names of each image in the site's stores, keyed by digest. One without a name goes by its digest."""
    images: dict[str, list[str]] = {}
    for store in session.stores.common:
        if not store.config.site:
            continue
        names = defaultdict(list)
        for record in (*store.names.all(), *store.aliases.all()):
            names[record.current.digest].append(record.name)
        for digest in store.digests():
            images.setdefault(digest, names[digest] or [digest])
    return images
