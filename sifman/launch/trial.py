"""Starting a container for its answer, or to look at the processes that it brings with it."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from sifman.base.log import ignoring
from sifman.base.process_id import processes
from sifman.base.programs import CommandResult, run_command
from sifman.launch.plan import Plan

# stat asks for the birth time, which a faulty FUSE helper never answers.
COMMAND = ("/bin/sh", "-c", "echo started; read line; /bin/stat /bin/sh >/dev/null 2>&1; echo answered")
START_SECONDS = 60
STAT_SECONDS = 5


@dataclass(frozen=True)
class Trial:
    failure: str | None
    """What the runtime said, if the container did not start."""
    helper_survives: bool | None = None
    """Whether the FUSE helper ignores SIGTERM and SIGUSR1. None if there is no helper."""
    helper_hangs: bool = False


def run_in_container(plan: Plan, seconds: float, input: bytes = b"") -> CommandResult:
    return run_command(plan.argv, seconds, env=plan.environment, input=input)


def try_plan(plan: Plan) -> Trial:
    """For a plan whose command is COMMAND."""
    pipe = subprocess.PIPE
    with subprocess.Popen(plan.argv, env=plan.environment, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        assert process.stdout
        if not select.select([process.stdout], [], [], START_SECONDS)[0]:
            _kill_family(process.pid)
            return Trial(f"no answer in {START_SECONDS} seconds")
        started = process.stdout.readline() == b"started\n"
        helpers = list(_helpers_ignore_signals(process.pid)) if started else []
        survives = all(helpers) if helpers else None
        try:
            complaints = process.communicate(timeout=STAT_SECONDS)[1].decode(errors="replace")
        except subprocess.TimeoutExpired as late:
            _kill_family(process.pid)
            if not started:
                return Trial(f"no answer in {STAT_SECONDS} seconds")
            return Trial(None, survives, helper_hangs=b"answered" not in (late.stdout or b""))
    if not started:
        lines = re.sub(r"\x1b\[\d+m", "", complaints).strip().splitlines()
        fatal = [line for line in lines if line.startswith(("FATAL", "ERROR"))] or lines[-1:]
        return Trial(" ".join(fatal[0].split()) if fatal else f"exit status {process.returncode}")
    return Trial(None, survives)


def _family(ancestor: int) -> dict[int, dict[str, str]]:
    """Return the status of each of a process's descendants."""
    known = processes()
    family = [ancestor]
    for parent in family:
        family += [number for number, status in known.items() if status["PPid"] == str(parent)]
    return {number: known[number] for number in family[1:]}


def _kill_family(ancestor: int) -> None:
    """Kill a process and its descendants. A program that waits for its FUSE helper dies only once the helper has."""
    for number in (*_family(ancestor), ancestor):
        with ignoring(OSError):
            os.kill(number, signal.SIGKILL)


def _helpers_ignore_signals(ancestor: int) -> Iterator[bool]:
    wanted = 1 << signal.SIGTERM - 1 | 1 << signal.SIGUSR1 - 1
    for status in _family(ancestor).values():
        if status["Name"].startswith("squashfuse"):
            yield int(status["SigIgn"], 16) & wanted == wanted
