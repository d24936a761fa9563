"""Running a program in an image as a child process, for Python callers. The command line uses `exec` instead."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, Union

from sifman.base.errors import wrap_os_error
from sifman.base.log import logger
from sifman.base.process_id import processes
from sifman.container.prepare import ExecOptions, prepare
from sifman.container.usage import record_child_start
from sifman.images.session import Session
from sifman.launch.request import ExecRequest
from sifman.launch.starting import start_child

Stream = Union[IO[Any], int, None]
"""Where a program's output goes, as `subprocess` takes it."""


@dataclass(frozen=True)
class Streams:
    """What a program reads, and where it writes. The fields are the arguments of `subprocess.run`."""

    input: str | bytes | None = field(repr=False)
    stdout: Stream
    stderr: Stream
    text: bool


def run_and_wait(
    image: str, request: ExecRequest, options: ExecOptions, session: Session, streams: Streams, *, timeout: float | None
) -> subprocess.CompletedProcess[Any]:
    """Start the container, and return its result when it has ended. A pull does not count towards the `timeout`."""
    launch = prepare(image, request, options, session)
    plan = launch.plan
    logger.debug("starting %s as a child process", plan.runtime.program)
    with wrap_os_error(f"start {plan.runtime.program}"):
        runtime: subprocess.Popen[Any] = start_child(
            plan,
            stdin=None if streams.input is None else subprocess.PIPE,
            stdout=streams.stdout,
            stderr=streams.stderr,
            text=streams.text,
            close_fds=False,  # an MPI launcher passes descriptors, such as PMI_FD
        )
    with runtime:
        try:
            record_child_start(launch.source, session.settings, session.environ)
            stdout, stderr = runtime.communicate(streams.input, timeout)
        except BaseException:
            if runtime.poll() is None:
                _kill_with_descendants(runtime.pid)
            raise
    return subprocess.CompletedProcess(runtime.args, runtime.returncode, stdout, stderr)


def _kill_with_descendants(pid: int) -> None:
    """Kill a runtime and all that its program has started, which would otherwise go on using the node's GPUs.

    Each process is stopped before its children are looked for, so that it starts no more of them.
    """
    stopped: set[int] = set()
    found = {pid}
    try:
        while found:
            stopped |= found
            _send(signal.SIGSTOP, found)
            found = {child for child, status in processes().items() if int(status["PPid"]) in stopped} - stopped
    finally:
        _send(signal.SIGKILL, stopped)


def _send(number: int, pids: set[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):  # it has ended, or is a helper of a setuid runtime
            os.kill(pid, number)
