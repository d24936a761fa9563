"""The scratch folders of builds.

Each is named with its process's owner token, so that the folder of a killed build can be recognised and removed.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.leases import heartbeat
from sifman.base.log import ignoring, logger
from sifman.base.process_id import owner_token
from sifman.images.session import Session
from sifman.launch import sandbox
from sifman.launch.host import Host
from sifman.store import workspaces

_PREFIX = "sifman-build-"


@contextmanager
def build_scratch(session: Session) -> Iterator[Path]:
    """Yield a private folder for one build. It lies in `stage_dir`, else on the node's disk, else in the store."""
    place = session.settings.stage_dir or sandbox.choose_place(None, session.environ, Host(), asked=False)
    place = place or session.stores.writable.disk.tmp
    with wrap_os_error(f"build in {place}", when_unusable="set TMPDIR or stage_dir to a local disk with room"):
        place.mkdir(parents=True, exist_ok=True)
        for leftover in _abandoned_in([place]):
            logger.debug("removing %s, which a killed build has left", leftover)
            workspaces.discard_leftover(leftover)
        scratch = place / owner_token(_PREFIX)
        scratch.mkdir(0o700)
        logger.debug("the build's scratch folder is %s", scratch)
        try:
            with heartbeat(scratch):
                yield scratch
        finally:
            workspaces.discard_leftover(scratch)


def abandoned_scratch(session: Session) -> list[Path]:
    """Return the folders that this user's killed builds left, wherever a build on this node would put one."""
    configured_places = sandbox.places(session.settings.stage_dir, session.environ)
    default_places = sandbox.places(None, session.environ)
    return _abandoned_in([*configured_places, *default_places, session.stores.writable.disk.tmp])


def _abandoned_in(places: list[Path]) -> list[Path]:
    owner_tokens = {}
    for place in {os.path.realpath(place) for place in places}:
        with ignoring(OSError):
            for folder in Path(place).glob(f"{_PREFIX}*"):
                if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                    owner_tokens[folder] = folder.name.removeprefix(_PREFIX)
    return workspaces.abandoned(owner_tokens)
