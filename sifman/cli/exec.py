"""How `run`, `shell` and the wrappers end: the start is recorded, and the runtime replaces this process."""

from __future__ import annotations

from typing import NoReturn

from sifman._launcher.replay import become_runtime
from sifman.base.errors import wrap_os_error
from sifman.base.log import logger
from sifman.cli import verbosity
from sifman.container.prepare import Launch
from sifman.container.recorder import Recorder
from sifman.container.usage import usage_of
from sifman.launch.plan import Plan
from sifman.launch.request import ExecRequest
from sifman.launch.starting import attach_here, mount_ticket


def record_and_exec(
    launch: Launch, request: ExecRequest, recorder: Recorder | None, *, arguments: int, module: str | None = None
) -> NoReturn:
    """Record a start, and carry it out on its shared mount, if it has one.

    `arguments` is as for `Recorder.record`. `module` is the one whose wrapper has asked for the start.
    """
    usage = usage_of(launch.source, launch.settings, launch.setup.environ, module=module)
    with mount_ticket(launch.plan) as ticket:
        if recorder and not verbosity.has_spoken():  # the launcher would not repeat a note
            recorder.record(launch, request, arguments=arguments, is_shared=ticket is not None, usage=usage)
        exec_runtime(attach_here(launch.plan, ticket), usage)


def exec_runtime(plan: Plan, usage: bytes | None = None) -> NoReturn:
    """Replace this process with the runtime, with the plan's command line as it stands."""
    logger.debug("handing this process to %s", plan.runtime.program)
    with wrap_os_error(f"start {plan.runtime.program}"):
        become_runtime(plan.argv, plan.environment, usage)
