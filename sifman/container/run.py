"""Running a program in an image as a child process, for Python callers. The command line uses `exec` instead."""

from __future__ import annotations

import os
import subprocess
from typing import Any

from sifman.base.errors import wrap_os_error
from sifman.base.log import logger
from sifman.container.prepare import ExecOptions, prepare
from sifman.images.session import Session
from sifman.launch.request import ExecRequest
from sifman.launch.starting import start_child


def run_and_wait(
    image: str | os.PathLike[str],
    request: ExecRequest,
    options: ExecOptions,
    session: Session,
    *,
    input: str | bytes | None,
    capture_output: bool,
    text: bool,
) -> subprocess.CompletedProcess[Any]:
    """Start the container, and return its result when it has ended. The keywords are those of `subprocess.run`."""
    plan = prepare(image, request, options, session).plan
    logger.debug("starting %s as a child process", plan.runtime.program)
    with wrap_os_error(f"start {plan.runtime.program}"):
        return start_child(
            subprocess.run,
            plan,
            input=input,
            capture_output=capture_output,
            text=text,
            close_fds=False,  # an MPI launcher passes descriptors, such as PMI_FD
            check=False,
        )
