"""How `run`, `shell` and the wrappers end: the runtime replaces this process."""

from __future__ import annotations

import os
import signal
from typing import NoReturn

from sifman.base.errors import wrap_os_error
from sifman.base.log import logger
from sifman.launch.plan import Plan
from sifman.launch.starting import attach_here, mount_ticket


def exec_runtime(plan: Plan) -> NoReturn:
    """Replace this process with the runtime, so that signals, descriptors and the exit status are the program's."""
    with mount_ticket(plan) as ticket:
        plan = attach_here(plan, ticket)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    logger.debug("handing this process to %s", plan.runtime.program)
    with wrap_os_error(f"start {plan.runtime.program}"):
        os.execve(plan.argv[0], plan.argv, plan.environment)
