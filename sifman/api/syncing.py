"""How the public functions bring a project's environment up to date before they use it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.log import logger
from sifman.images.environments import find_environment, why_out_of_date
from sifman.images.pull import PullOptions
from sifman.images.session import Session

if TYPE_CHECKING:
    from sifman.environments.sync import SyncOptions


def synced_environment(image: str | os.PathLike[str], session: Session, options: PullOptions) -> EnvironmentSpec | None:
    """Return the project's environment that `image` names, if it names one, after syncing it if need be."""
    spec = find_environment(image, session)
    if spec and why_out_of_date(spec, session):
        from sifman.environments.sync import sync_if_out_of_date  # noqa: PLC0415  (most calls need none of it)

        sync_if_out_of_date(spec, session, sync_options(options))
    return spec


def sync_options(options: PullOptions) -> SyncOptions:
    """Return how a function syncs: with the output of the installer in the log."""
    from sifman.environments.sync import SyncOptions  # noqa: PLC0415

    return SyncOptions(pull=options, echo=log_line)


def log_line(line: str) -> None:
    """Send a line that an installer or a build step has printed to the log."""
    logger.info("%s", line)
