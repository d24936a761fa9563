"""Starting a container as a child process: for its output, or to see that it and its FUSE helper work."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace

from sifman.base.log import ignoring, logger
from sifman.base.process_id import processes
from sifman.base.programs import CommandResult, run_command
from sifman.launch.plan import Plan
from sifman.launch.starting import start_child

COMMAND = ("/bin/sh", "-c", "echo started; read line; /bin/stat /bin/sh >/dev/null 2>&1; echo answered")
"""The command of a trial. `stat` asks for the birth time, which a faulty FUSE helper never answers."""
COMMAND_WITHOUT_STAT = ("/bin/sh", "-c", "echo started")
START_SECONDS = 60
STAT_SECONDS = 5
_JOB_SIGNAL_MASK = (1 << (signal.SIGTERM - 1)) | (1 << (signal.SIGUSR1 - 1))
"""SIGTERM and SIGUSR1, as /proc/PID/status shows a set of signals."""


@dataclass(frozen=True)
class Trial:
    """The outcome of starting a test container."""

    failure: str | None
    """What the runtime said, if the container did not start."""
    helper_survives: bool | None = None
    """Whether the FUSE helper ignores SIGTERM and SIGUSR1. None if there is no helper."""
    helper_hangs: bool = False
    """Whether `stat` of a file in the image got no answer."""


def run_in_container(plan: Plan, seconds: float, input: bytes = b"") -> CommandResult:
    """Carry out a plan, and return the exit status and the output. The container is ended after `seconds`."""
    return run_command(plan.argv, seconds, env=plan.environment, input=input)


def try_plan(plan: Plan, *, on_shared_mount: bool = False) -> Trial:
    """Carry out a plan for one of the commands above, and return what that shows about the runtime and its helper."""
    logger.debug("starting a test container with %s", plan.runtime.program)
    pipe = subprocess.PIPE
    if not on_shared_mount:
        plan = replace(plan, shared_mount=None)
    process: subprocess.Popen[bytes] = start_child(plan, stdin=pipe, stdout=pipe, stderr=pipe)
    with process:
        trial = _watch(process)
    logger.debug("the test container ended with status %s: %s", process.returncode, trial)
    return trial


def _watch(process: subprocess.Popen[bytes]) -> Trial:
    """Look at the container's helpers while COMMAND waits for a line, and then let it go on to its end."""
    assert process.stdout
    if not select.select([process.stdout], [], [], START_SECONDS)[0]:
        _kill_with_descendants(process.pid)
        return Trial(failure=f"no answer in {START_SECONDS} seconds")
    has_started = process.stdout.readline() == b"started\n"
    helper_survives = _helpers_ignore_signals(process.pid) if has_started else None
    try:
        _, stderr = process.communicate(timeout=STAT_SECONDS)
    except subprocess.TimeoutExpired as timeout:
        _kill_with_descendants(process.pid)
        if not has_started:
            return Trial(failure=f"no answer in {STAT_SECONDS} seconds")
        has_answered = b"answered" in (timeout.stdout or b"")
        return Trial(failure=None, helper_survives=helper_survives, helper_hangs=not has_answered)
    if not has_started:
        return Trial(failure=_cause_of_failure(stderr, process.returncode))
    return Trial(failure=None, helper_survives=helper_survives)


def _cause_of_failure(stderr: bytes, status: int) -> str:
    """Return the runtime's first error without its colours, or else its last line, or else its exit status."""
    lines = re.sub(r"\x1b\[\d+m", "", stderr.decode(errors="replace")).strip().splitlines()
    if not lines:
        return f"exit status {status}"
    cause = next((line for line in lines if line.startswith(("FATAL", "ERROR"))), lines[-1])
    return " ".join(cause.split())


def _descendants(ancestor: int) -> dict[int, dict[str, str]]:
    """Return the status of each of a process's descendants, keyed by its process ID."""
    status_by_pid = processes()
    family = [ancestor]
    for parent in family:
        family += [pid for pid, status in status_by_pid.items() if status["PPid"] == str(parent)]
    return {pid: status_by_pid[pid] for pid in family[1:]}


def _kill_with_descendants(ancestor: int) -> None:
    """Kill a process and its descendants. A program that waits for its FUSE helper dies only once the helper has."""
    for pid in (*_descendants(ancestor), ancestor):
        with ignoring(OSError), suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _helpers_ignore_signals(ancestor: int) -> bool | None:
    """Return whether every squashfuse below a process ignores a job's signals, or None if there is no squashfuse."""
    helpers = [status for status in _descendants(ancestor).values() if status["Name"].startswith("squashfuse")]
    if not helpers:
        return None
    return all(int(status["SigIgn"], 16) & _JOB_SIGNAL_MASK == _JOB_SIGNAL_MASK for status in helpers)
