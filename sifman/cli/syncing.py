"""How the verbs bring a project's environment up to date before they use it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sifman.cli import output
from sifman.cli.session import open_session
from sifman.images.environments import find_environment, why_out_of_date
from sifman.images.session import Session

if TYPE_CHECKING:
    from sifman.environments.sync import SyncOptions


def open_session_for(image: str, *, locked: bool = False) -> Session:
    """Return the command's session, after syncing IMAGE if it is an environment whose files have changed."""
    session = open_session()
    sync_first(image, session, locked=locked)
    return session


def sync_first(image: str, session: Session, *, locked: bool = False, share: bool = False) -> None:
    """Sync IMAGE if it is an environment whose files have changed. If it is `locked`, its lock file must not change."""
    spec = find_environment(image, session)
    if spec and why_out_of_date(spec, session):
        from sifman.environments.sync import sync_if_out_of_date  # noqa: PLC0415  (most starts need none of it)

        sync_if_out_of_date(spec, session, sync_options(locked=locked, share=share))


def sync_options(*, locked: bool = False, share: bool = False) -> SyncOptions:
    """Return how a command syncs: with a progress bar, and with the output of the installer on standard error."""
    from sifman.cli.pulling import pull_options  # noqa: PLC0415
    from sifman.environments.sync import MayLock, SyncOptions  # noqa: PLC0415

    return SyncOptions(
        pull=pull_options(share=share),
        echo=lambda line: output.say(line, "  "),
        may_lock=MayLock.NEVER if locked else MayLock.IF_NEEDED,
    )
