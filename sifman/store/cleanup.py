"""Which images may go. These functions decide; they touch nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.text import format_age, format_duration, format_list
from sifman.store.records import Hold, StoreConfig
from sifman.store.store import Uses


@dataclass(frozen=True)
class GcCandidate:
    """What speaks for keeping an image."""

    digest: str
    size: int
    stored: float
    names: Sequence[str]
    holds: Sequence[Hold]
    uses: Uses

    @property
    def last_use(self) -> float:
        return max(self.stored, *self.uses)


def held(holds: Sequence[Hold]) -> str | None:
    return f"is held by {format_list([str(hold) for hold in holds], 3)}" if holds else None


def may_be_running(image: GcCandidate, rules: StoreConfig, now: float) -> str | None:
    """Why a job may be reading the image, as the end of a sentence. On NFS, removing it would kill that job."""
    if image.uses.started and now - image.uses.started < rules.grace:
        return f"was started {format_age(now - image.uses.started)}, and a job may still be reading it"
    if rules.site and image.names:
        return "has a name, and this store's readers cannot record their use"
    if rules.site and now - (since := max(image.uses.unnamed, image.stored)) < rules.grace:
        return f"lost its name {format_age(now - since)}, and this store's readers cannot record their use"
    return None


def plan(
    images: Sequence[GcCandidate],
    rules: StoreConfig,
    now: float,
    *,
    unused_for: int | None,
    max_size: int | None,
    force: bool,
) -> list[tuple[GcCandidate, str | None]]:
    """Each image, least recently used first, with the reason why it stays, or None."""
    period = rules.grace if unused_for is None else unused_for
    total = sum(image.size for image in images)
    verdicts = []
    for image in sorted(images, key=lambda image: image.last_use):
        reason = held(image.holds)
        if not reason and period and now - image.last_use < period:
            reason = f"was used {format_age(now - image.last_use)}, less than {format_duration(period)}"
        if not reason and not (force and not (rules.site and image.names)):
            reason = may_be_running(image, rules, now)
        if not reason and max_size is not None and total <= max_size:
            reason = "fits in the size"
        total -= 0 if reason else image.size
        verdicts.append((image, reason))
    return verdicts
