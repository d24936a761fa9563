"""Reading what scontrol, squeue and sacct say about the states of jobs and their tasks."""

from __future__ import annotations

import re
from dataclasses import dataclass

from sifman.scheduler.job_state import JobState

_STATES = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "EXPEDITING", "POWER_UP_NODE"), JobState.PENDING),
    **dict.fromkeys(("REQUEUED", "REQUEUE_FED"), JobState.PENDING),
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD"), JobState.HELD),
    **dict.fromkeys(("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT"), JobState.RUNNING),
    "RESIZING": JobState.RUNNING,
    "COMPLETED": JobState.COMPLETED,
    "CANCELLED": JobState.CANCELLED,
    "TIMEOUT": JobState.TIMEOUT,
    "DEADLINE": JobState.TIMEOUT,
    "OUT_OF_MEMORY": JobState.OUT_OF_MEMORY,
}
"""Every other state of Slurm's is a kind of failure."""


@dataclass(frozen=True)
class SlurmTask:
    """A job, or one task of an array, as `scontrol show job` describes it."""

    state: JobState
    exit_code: int
    signal: int

    @property
    def status(self) -> int:
        """The exit status that a shell would give for the task, once it has ended."""
        if self.exit_code:
            return self.exit_code
        if self.signal:
            return 128 + self.signal % 128
        return 0 if self.state is JobState.COMPLETED else 1


def parse_tasks(description: str) -> list[SlurmTask]:
    """Return the tasks in the output of `scontrol show job`."""
    pattern = r"(?m)^ +JobState=(\w+).*\n(?:.*\n)*? +Requeue=.* ExitCode=([0-9]+):([0-9]+)"
    return [
        SlurmTask(state=_STATES.get(state, JobState.FAILED), exit_code=int(exit_code), signal=int(signal))
        for state, exit_code, signal in re.findall(pattern, description)
    ]


def parse_states(listing: str) -> dict[str, dict[str, JobState]]:
    """Return the state of each task, keyed by its job's id and then by its own, from lines of ID|STATE[|REASON]."""
    states: dict[str, dict[str, JobState]] = {}
    for job_id, task, state, rest in re.findall(r"(?m)^([0-9]+)(_[^|]*)?\|(\w+)(.*)$", listing):
        is_held = state == "PENDING" and rest.startswith("|JobHeld")
        states.setdefault(job_id, {})[task] = JobState.HELD if is_held else _STATES.get(state, JobState.FAILED)
    return states
