"""Listing and stopping the runtime's instances, through spython. It never starts one, because it hides failures.

spython's public `instances`, `instance` and `stop` do the work. One private part remains: `_init_command`, which is
replaced on each object, because spython's own knows only a `singularity` on PATH. spython also takes no environment
for these commands, so they run in that of the process.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from spython.logger import bot
from spython.logger.message import QUIET
from spython.main import Client

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.launch.runtime import Runtime

_STOP_SECONDS = 5
"""How long the runtime waits before it kills an instance."""


def running(runtime: Runtime) -> set[str]:
    """Return the names of this user's instances on this node."""
    try:
        with _driving(copy.copy(Client), runtime) as client:
            names = {entry["instance"] for entry in client.instances(return_json=True, quiet=True)}
    except (ValueError, LookupError) as error:
        raise SifmanError(
            f"cannot list the instances of {runtime}",
            f"{runtime.program} instance list",
            code="runtime-failed",
        ) from error
    logger.debug("%s lists the instances %s", runtime, sorted(names))
    return names


def stop(runtime: Runtime, name: str) -> None:
    """Stop an instance. It is no error if the instance has ended by itself meanwhile."""
    with _driving(Client.instance(name, start=False, name=name), runtime) as instance:
        status = instance.stop(timeout=_STOP_SECONDS)
    logger.debug("stopping the instance %s ended with status %s", name, status)
    if status and name in running(runtime):
        raise SifmanError(
            f"{runtime} could not stop {name}",
            f"{runtime.program} instance stop --force {name}",
            code="runtime-failed",
        )


@contextmanager
def _driving(client: Any, runtime: Runtime) -> Iterator[Any]:
    """Yield an object of spython that calls this runtime, and prints nothing: its failures are raised here."""

    def command(action: Sequence[str], flags: object = None) -> list[str]:
        return ["env", *(f"{name}={value}" for name, value in runtime.environment.items()), runtime.program, *action]

    client._init_command = command
    callers_level = bot.level
    bot.level = QUIET
    try:
        yield client
    finally:
        bot.level = callers_level
