"""The clean-up of the writable store: what dead writers left, and the images and build steps that nobody needs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.reference import DIGEST
from sifman.base.text import format_list
from sifman.images.job_holds import release_ended_jobs
from sifman.images.link_holds import release_unlinked
from sifman.images.provenance import vouched_digest
from sifman.images.scratch import abandoned_scratch
from sifman.images.session import Session
from sifman.images.user_packages import say_where_packages_stay
from sifman.launch.shared_mount import running_keepers
from sifman.store import cleanup, workspaces
from sifman.store.cleanup import GcCandidate
from sifman.store.orphans import remove_orphans
from sifman.store.records import Hold, NameRecord
from sifman.store.store import Store, StoredImage
from sifman.store.swapping import replaced_sifs


@dataclass(frozen=True)
class GcDecision:
    """What the clean-up has decided about one image."""

    digest: str
    names: Sequence[str]
    size: int
    reason: str | None
    """Why the image stays, or None if it goes."""
    built_as: str | None = None
    """For a built image: the name that its build gave it, which may have moved on since."""


@dataclass(frozen=True)
class GcResult:
    """What a clean-up has done, or would do. `gc --json` prints these fields."""

    removed: Sequence[GcDecision]
    kept: Sequence[GcDecision]
    leftovers: int
    """The bytes that dead writers had left, and those of the SIFs that signed ones have replaced."""
    freed: int
    """The bytes of the leftovers, of the removed images and of the removed build steps."""
    build_cache: int = 0
    """The bytes of the removed build steps."""


def collect_garbage(
    session: Session,
    *,
    unused_for: int | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> GcResult:
    """Remove the least recently used images that nothing holds. The options are those of `sifman gc`."""
    store = session.stores.writable
    release_ended_jobs(session)
    release_unlinked(session)
    leftovers = _remove_leftovers(session, dry_run=dry_run, force=force)  # first: on a full disk it makes room

    images = store.recorded_images()
    plan = cleanup.plan(
        _candidates(store, images), store.config, time.time(), unused_for=unused_for, max_size=max_size, force=force
    )
    files = {image.digest: store.file_identity(image.digest) for image, _ in plan}
    decisions = _carry_out(plan, store, images, dry_run=dry_run)
    kept = [decision for decision in decisions if decision.reason]
    removed = [decision for decision in decisions if not decision.reason]

    # Two images may be hard links to one file, which counts once, and is freed only if both go.
    kept_sizes = {files[image.digest]: image.size for image in kept}
    freed_sizes = {files[image.digest]: image.size for image in removed if files[image.digest] not in kept_sizes}

    room = None if max_size is None else max_size - sum(kept_sizes.values())
    steps = store.build_cache.unwanted(store.config.grace if unused_for is None else unused_for, room)
    if not dry_run:
        store.build_cache.remove(steps)
        remove_orphans(store)
        _remove_stale_contents(session)
        _remove_stale_signatures(session, images)
        say_where_packages_stay((decision.digest for decision in removed), session)
    size_of_steps = sum(step.size for step in steps)
    return GcResult(
        removed=removed,
        kept=kept,
        leftovers=leftovers,
        freed=leftovers + sum(freed_sizes.values()) + size_of_steps,
        build_cache=size_of_steps,
    )


def _remove_leftovers(session: Session, *, dry_run: bool, force: bool) -> int:
    """Remove what killed pulls and builds left, and the SIFs that signed ones have replaced. Return their size."""
    store = session.stores.writable
    paths = [*workspaces.leftovers(store.disk, kept=True), *abandoned_scratch(session)]
    paths += replaced_sifs(store, 0 if force else store.config.grace)
    sizes = {path: workspaces.size_of_leftover(path) for path in paths}
    if not dry_run:
        for path in sizes:
            workspaces.discard_leftover(path)
    return sum(sizes.values())


def _carry_out(
    plan: Sequence[tuple[GcCandidate, str | None]], store: Store, images: Sequence[StoredImage], *, dry_run: bool
) -> list[GcDecision]:
    """Remove the images that the plan has no reason to keep, and return what has become of each image."""
    aliases = store.aliases.all()
    alias_names, built_names = _names_by_digest(aliases), _built_names(images, aliases)
    decisions = []
    for image, reason in plan:
        if not reason and not dry_run:
            reason = _remove_unless_taken(store, image)
        logger.debug("%s %s", image.digest, f"stays: it {reason}" if reason else "goes")
        decisions.append(
            GcDecision(
                digest=image.digest,
                names=sorted({*image.names, *alias_names.get(image.digest, ())}),
                size=image.size,
                reason=reason,
                built_as=built_names.get(image.digest),
            )
        )
    return decisions


def _names_by_digest(records: Sequence[NameRecord]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for record in records:
        names.setdefault(record.current.digest, []).append(record.name)
    return names


def _built_names(images: Sequence[StoredImage], aliases: Sequence[NameRecord]) -> dict[str, str]:
    """Return the name under which each built image was built, keyed by digest."""
    names = {}
    for image in images:
        if image.record.build and image.record.build.name:
            names[image.record.digest] = image.record.build.name
    for alias in aliases:
        for entry in alias.history:
            if entry.action == "build":  # release 0.1.0 wrote the name nowhere else
                names.setdefault(entry.digest, alias.name)
    return names


def _candidates(store: Store, images: Sequence[StoredImage]) -> list[GcCandidate]:
    """Return each image with the facts that may speak for keeping it."""
    names = _names_by_digest(store.names.all())
    if store.config.site and (damaged := store.names.damaged()):
        raise SifmanError(
            f"cannot tell which images have a name: {format_list(list(damaged.values()), 2)}",
            "sifman verify",
            code="damaged-record",
        )
    holds = _holds_by_digest(store, images)
    mounted = {keeper.image for keeper in running_keepers()}
    return [
        GcCandidate(
            digest=image.record.digest,
            size=image.record.size,
            stored=image.record.stored,
            names=names.get(image.record.digest, ()),
            holds=holds.get(image.record.digest, ()),
            uses=store.uses(image.record.digest),
            is_mounted=bool(mounted) and image.path.resolve() in mounted,
        )
        for image in images
    ]


def _holds_by_digest(store: Store, images: Sequence[StoredImage]) -> dict[str, list[Hold]]:
    """Return the holds on each image. A base without any of its own has those of the package layers over it.

    A base lacks its layer's holds if it was in a site's store when they were made, and has been pulled since.
    """
    own = {digest: list(by_file.values()) for digest, by_file in store.holds.all().items()}
    inherited: dict[str, list[Hold]] = {}
    for layer in images:
        if base := DIGEST.search(layer.record.base):
            inherited.setdefault(base[0], []).extend(own.get(layer.record.digest, ()))
    return inherited | own


def _remove_unless_taken(store: Store, image: GcCandidate) -> str | None:
    """Remove an image and its names. Return the reason why it stays, if somebody has used or held it meanwhile."""
    with store.removing(image.digest):
        was_used = store.uses(image.digest, fresh=True) != image.uses
        if was_used or store.holds.on(image.digest) or store.is_spared(image.digest):
            return "was taken into use during the clean-up"
        for name in set(image.names):
            for record in store.names.all(name):
                if record.current.digest == image.digest:
                    store.remove_name(record)
        store.remove_image(image.digest)
    return None


def _remove_stale_contents(session: Session) -> None:
    """Remove the records of what images held, once those images are gone. Some were in a site's store, or in none."""
    stores = session.stores
    for store in stores.own:
        store.contents.remove_stale(lambda digest: any(it.has_folder(digest) for it in stores.all), store.config.grace)


def _remove_stale_signatures(session: Session, images: Sequence[StoredImage]) -> None:
    """Remove the signatures of images that are gone, unless one of the writable store's `images` is built on them."""
    stores = session.stores
    remaining = (image for image in images if image.store.has_folder(image.record.digest))
    needed = {vouched_digest(image.record) for image in remaining}
    needed.update(digest for store in stores.all for digest in store.digests())
    stores.writable.signatures.remove_stale(needed, stores.writable.config.grace)
