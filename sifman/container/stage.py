"""Unpacking an image on the node's local disk ahead of time, and removing sandboxes and shared mounts."""

from __future__ import annotations

from pathlib import Path

from sifman.base.oci import short_digest
from sifman.container.prepare import ensure_sandbox
from sifman.images.listing import require_stored
from sifman.images.local import open_local
from sifman.images.paths import key_of, local_path
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch import sandbox
from sifman.launch.discovery import find_runtime
from sifman.launch.host import Host
from sifman.launch.shared_mount import running_keepers


def stage_image(image: str, session: Session, options: PullOptions) -> Path:
    """Return the root of IMAGE's sandbox on this node, after pulling and unpacking the image if need be."""
    runtime = find_runtime(session.settings, session.environ)
    place = sandbox.choose_place(session.settings.stage_dir, session.environ, Host(), asked=True)
    local_image = open_local(image, session, options)
    if local_image.layer:
        ensure_sandbox(local_image.layer, runtime, session, place)
    return ensure_sandbox(local_image, runtime, session, place)


def clean_sandboxes(image: str | None, session: Session) -> list[tuple[Path, bool]]:
    """Remove this user's sandboxes on this node, or only that of IMAGE. Those that are in use stay.

    Return the root of each, and whether it was removed.
    """
    key = None if image is None else _sandbox_key(image, session)
    places = [*sandbox.places(session.settings.stage_dir, session.environ), *sandbox.places(None, session.environ)]
    return [outcome for place in dict.fromkeys(places) for outcome in sandbox.remove_sandboxes(place, key)]


def end_idle_mounts(image: str | None, session: Session) -> list[tuple[Path, bool]]:
    """End this user's shared mounts on this node, or only those of IMAGE. Those that are in use stay.

    Return the image of each, and whether its mount has ended.
    """
    keepers = running_keepers()
    if image is not None:
        file = local_path(image) or require_stored(image, session)[0].path
        keepers = [keeper for keeper in keepers if keeper.image == file.resolve()]
    return [(keeper.image, keeper.end_if_idle()) for keeper in keepers]


def _sandbox_key(image: str, session: Session) -> str:
    """Return the name of IMAGE's sandbox, without pulling the image."""
    if path := local_path(image):
        return key_of(path)
    return short_digest(require_stored(image, session)[0].record.digest)
