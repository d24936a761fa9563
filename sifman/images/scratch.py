"""The scratch folders of builds, named after their process so that a killed build's can be told and removed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.leases import heartbeat
from sifman.base.log import ignoring
from sifman.base.process_id import owner_token
from sifman.images.session import Session
from sifman.launch import sandbox
from sifman.launch.host import Host
from sifman.store import workspaces

_PREFIX = "sifman-build-"


@contextmanager
def build_scratch(session: Session) -> Iterator[Path]:
    """Yield a private folder: in `stage_dir`, else on the node's disk, else in the store."""
    place = session.settings.stage_dir or sandbox.choose_place(None, session.environ, Host(), asked=False)
    place = place or session.stores.writable.disk.tmp
    with wrap_os_error(f"build in {place}", when_unusable="set TMPDIR or stage_dir to a local disk with room"):
        place.mkdir(parents=True, exist_ok=True)
        for leftover in _abandoned_in([place]):
            workspaces.discard(leftover)
        scratch = place / owner_token(_PREFIX)
        scratch.mkdir(0o700)
        try:
            with heartbeat(scratch):
                yield scratch
        finally:
            workspaces.discard(scratch)


def abandoned_scratch(session: Session) -> list[Path]:
    """Return the folders that this user's killed builds left, wherever a build on this node would put one."""
    local = [*sandbox.places(session.settings.stage_dir, session.environ), *sandbox.places(None, session.environ)]
    return _abandoned_in([*local, session.stores.writable.disk.tmp])


def _abandoned_in(places: list[Path]) -> list[Path]:
    writers = {}
    for place in {os.path.realpath(place) for place in places}:
        with ignoring(OSError):
            for folder in Path(place).glob(f"{_PREFIX}*"):
                if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                    writers[folder] = folder.name.removeprefix(_PREFIX)
    return workspaces.abandoned(writers)
