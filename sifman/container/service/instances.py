"""Listing and stopping the runtime's instances, through spython. It is never used to start one: it hides failures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spython.instance.cmd import generate_instance_commands
from spython.logger import bot

from sifman.base.errors import SifmanError
from sifman.launch.runtime import Runtime


def running(runtime: Runtime) -> set[str]:
    try:
        return {item["instance"] for item in _client(runtime, "any")._list(return_json=True, quiet=True)}
    except (ValueError, LookupError) as error:
        raise SifmanError(
            f"cannot list the instances of {runtime}", f"{runtime.program} instance list", code="runtime-failed"
        ) from error


def stop(runtime: Runtime, name: str) -> None:
    if _client(runtime, name).stop(timeout=5) and name in running(runtime):
        raise SifmanError(
            f"{runtime} could not stop {name}", f"{runtime.program} instance stop --force {name}", code="runtime-failed"
        )


def _client(runtime: Runtime, name: str) -> Any:

    def command(action: Sequence[str], flags: object = None) -> list[str]:
        return ["env", *(f"{key}={value}" for key, value in runtime.environment.items()), runtime.program, *action]

    bot.level = 0  # its failures are raised here, not printed
    client = generate_instance_commands()(name, start=False, name=name)
    client._init_command = command  # its own knows only a `singularity` on PATH
    return client
