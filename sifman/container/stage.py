"""Unpacking an image on the node's local disk ahead of time, and cleaning up."""

from __future__ import annotations

import os
from pathlib import Path

from sifman.base.oci import Progress, short_digest
from sifman.base.settings import load_settings
from sifman.container.prepare import ensure_sandbox
from sifman.images.listing import info
from sifman.images.local import key_of, open_local
from sifman.images.resolve import Session, local_path
from sifman.launch import sandbox
from sifman.launch.discovery import find_runtime
from sifman.launch.host import Host


def stage(image: str, progress: Progress | None = None) -> Path:
    session = Session.load()
    settings = session.settings
    runtime = find_runtime(settings)
    place = sandbox.choose_place(settings.stage_dir, os.environ, Host(), asked=True)
    return ensure_sandbox(open_local(image, session, progress), runtime, place)


def clean_stages(image: str | None = None) -> list[tuple[Path, bool]]:
    """Remove this user's stages on this node, or one image's. Each comes back with whether it went."""
    key = None
    if image is not None:
        path = local_path(image)
        key = key_of(path) if path else short_digest(info(image).digest)
    places = [*sandbox.places(load_settings().stage_dir, os.environ), *sandbox.places(None, os.environ)]
    return [result for place in dict.fromkeys(places) for result in sandbox.remove_sandboxes(place, key)]
