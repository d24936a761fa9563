"""Unpacking an image on the node's local disk ahead of time, and cleaning up."""

from __future__ import annotations

from pathlib import Path

from sifman.base.oci import short_digest
from sifman.container.prepare import ensure_sandbox
from sifman.images.listing import require_stored
from sifman.images.local import key_of, open_local
from sifman.images.pull import PullOptions
from sifman.images.resolve import local_path
from sifman.images.session import Session
from sifman.launch import sandbox
from sifman.launch.discovery import find_runtime
from sifman.launch.host import Host


def stage(image: str, session: Session, options: PullOptions) -> Path:
    runtime = find_runtime(session.settings, session.environ)
    place = sandbox.choose_place(session.settings.stage_dir, session.environ, Host(), asked=True)
    return ensure_sandbox(open_local(image, session, options), runtime, session, place)


def clean_stages(image: str | None, session: Session) -> list[tuple[Path, bool]]:
    """Remove this user's stages on this node, or one image's. Each comes back with whether it went."""
    key = None
    if image is not None:
        path = local_path(image)
        key = key_of(path) if path else short_digest(require_stored(image, session)[0].record.digest)
    places = [*sandbox.places(session.settings.stage_dir, session.environ), *sandbox.places(None, session.environ)]
    return [result for place in dict.fromkeys(places) for result in sandbox.remove_sandboxes(place, key)]
