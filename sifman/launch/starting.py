"""Carrying out a plan on its shared mount. If that mount cannot be had, the runtime mounts the image itself."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from sifman._launcher.attach import MountTicket
from sifman.base.log import ignoring, logger
from sifman.launch.plan import Plan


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


def start_child(plan: Plan, **options: Any) -> subprocess.Popen[Any]:
    """Carry out a plan in a child process, and return that. `options` are those of `subprocess.Popen`."""
    with mount_ticket(plan) as ticket:
        if ticket and plan.shared_mount:
            shared, mount_point = plan.on_shared_mount(), plan.shared_mount.order.mount_point
            try:
                attach = partial(ticket.attach, mount_point)
                return subprocess.Popen(shared.argv, env=shared.environment, preexec_fn=attach, **options)
            except subprocess.SubprocessError:
                logger.debug("the runtime mounts the image itself, because attaching the shared mount has failed")
    return subprocess.Popen(plan.argv, env=plan.environment, **options)
