"""Deciding which images a clean-up may remove. These functions touch no file.

A reason for keeping an image is the end of a sentence that starts with the image's name.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.text import format_age, format_duration, format_list
from sifman.store.records import Hold, StoreConfig
from sifman.store.store import Uses

_MOST_HOLDS_SHOWN = 3


@dataclass(frozen=True)
class GcCandidate:
    """A stored image, with all the facts that may speak for keeping it."""

    digest: str
    size: int
    stored: float
    """When the image came into the store."""
    names: Sequence[str]
    holds: Sequence[Hold]
    uses: Uses
    is_mounted: bool = False
    """Whether this user has a shared mount of it on this node."""

    @property
    def last_use(self) -> float:
        """When the image was last stored or used in any way."""
        return max(self.stored, *self.uses)


def why_held(holds: Sequence[Hold]) -> str | None:
    """Return the reason for keeping an image that has these holds, or None if there are none."""
    if not holds:
        return None
    return f"is held by {format_list([str(hold) for hold in holds], _MOST_HOLDS_SHOWN)}"


def why_may_be_running(image: GcCandidate, config: StoreConfig, now: float) -> str | None:
    """Return why a job may be reading the image, or None. On NFS, removing the image would kill that job."""
    if image.uses.started and now - image.uses.started < config.grace:
        return f"was started {format_age(now - image.uses.started)}, and a job may still be reading it"
    if image.is_mounted:
        return "is mounted on this node, until a few minutes after its last container or sifman stage --clean"
    if not config.site:
        return None
    if image.names:
        return "has a name, and this store's readers cannot record their use"
    nameless_for = now - max(image.uses.unnamed, image.stored)
    if nameless_for < config.grace:
        return f"lost its name {format_age(nameless_for)}, and this store's readers cannot record their use"
    return None


def plan(
    images: Sequence[GcCandidate],
    config: StoreConfig,
    now: float,
    *,
    unused_for: int | None,
    max_size: int | None,
    force: bool,
) -> list[tuple[GcCandidate, str | None]]:
    """Return each image, least recently used first, with the reason for keeping it, or with None if it is to go.

    An image may go once it has been unused for `unused_for` seconds, or else for the store's grace period. With
    `max_size`, the rest are kept as soon as the store is that small. `force` removes what a job may be reading.
    """
    period = config.grace if unused_for is None else unused_for
    remaining_size = sum(image.size for image in images)
    decisions = []
    for image in sorted(images, key=lambda image: image.last_use):
        reason = _why_protected(image, config, now, period=period, force=force)
        if not reason and max_size is not None and remaining_size <= max_size:
            reason = "fits in the size"
        if not reason:
            remaining_size -= image.size
        decisions.append((image, reason))
    return decisions


def _why_protected(image: GcCandidate, config: StoreConfig, now: float, *, period: int, force: bool) -> str | None:
    """Return why the image must stay however full the store is, or None."""
    if image.holds:
        return why_held(image.holds)
    if period and now - image.last_use < period:
        return f"was used {format_age(now - image.last_use)}, less than {format_duration(period)}"
    is_named_in_site_store = config.site and bool(image.names)
    if force and not is_named_in_site_store:
        return None
    return why_may_be_running(image, config, now)
