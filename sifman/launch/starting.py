"""Carrying out a plan on its shared mount. If that mount cannot be had, the runtime mounts the image itself."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from sifman._launcher.attach import MountTicket
from sifman.base.log import ignoring, logger
from sifman.launch.plan import Plan

Result = TypeVar("Result")


@contextmanager
def mount_ticket(plan: Plan) -> Iterator[MountTicket | None]:
    """Yield a ticket for the plan's shared mount, or None if the plan has none or mounting has failed."""
    ticket = None
    if plan.shared_mount:
        try:
            ticket = plan.shared_mount.ticket()
        except OSError as error:
            logger.debug("the runtime mounts the image itself, because the shared mount has failed: %s", error)
    if not ticket:
        yield None
        return
    with closing(ticket):
        yield ticket


def attach_here(plan: Plan, ticket: MountTicket | None) -> Plan:
    """Attach the shared mount to this process, which is about to become the runtime. Return the plan to carry out."""
    if ticket and plan.shared_mount:
        with ignoring(OSError):
            ticket.attach(plan.shared_mount.order.mount_point)
            logger.debug("the container runs on the shared mount %s", plan.shared_mount.address)
            return plan.on_shared_mount()
    return plan


def start_child(start: Callable[..., Result], plan: Plan, **options: Any) -> Result:
    """Carry out a plan in a child process. `start` is `subprocess.Popen` or `subprocess.run`, and takes `options`."""
    with mount_ticket(plan) as ticket:
        if ticket and plan.shared_mount:
            shared, mount_point = plan.on_shared_mount(), plan.shared_mount.order.mount_point
            try:
                return start(
                    shared.argv, env=shared.environment, preexec_fn=lambda: ticket.attach(mount_point), **options
                )
            except subprocess.SubprocessError as error:
                if type(error) is not subprocess.SubprocessError:  # its subclasses tell of a program that has run
                    raise
                logger.debug("the runtime mounts the image itself, because attaching the shared mount has failed")
    return start(plan.argv, env=plan.environment, **options)
