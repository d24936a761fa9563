"""Reading a job's event log, in which HTCondor notes each step of each of its tasks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.text import excerpt
from sifman.scheduler.job import Submitted
from sifman.scheduler.job_state import JobState

_SUBMITTED = "000"
_EXECUTING = "001"
_EVICTED = "004"
_TERMINATED = "005"
_SHADOW_FAILED = "007"
_ABORTED = "009"
_HELD = "012"
_RELEASED = "013"
_REMOTE_ERROR = "021"
_RECONNECT_FAILED = "024"
_STATE_AFTER = {
    **dict.fromkeys((_SUBMITTED, _EVICTED, _SHADOW_FAILED, _RELEASED, _RECONNECT_FAILED), JobState.PENDING),
    _EXECUTING: JobState.RUNNING,
    _HELD: JobState.HELD,
    _ABORTED: JobState.CANCELLED,
}


@dataclass(frozen=True)
class LogEvent:
    """One entry of a job's event log."""

    code: str
    task: str
    body: str

    @property
    def is_failed_start(self) -> bool:
        """Whether the node could not start the task."""
        return self.code == _REMOTE_ERROR

    @property
    def state(self) -> JobState | None:
        """The task's state after this event, or None if the event does not change it."""
        if self.code == _TERMINATED:
            return JobState.FAILED if self.status else JobState.COMPLETED
        return _STATE_AFTER.get(self.code)

    @property
    def cause(self) -> str:
        """Why the task was held or could not start, which HTCondor says in the entry's second line."""
        lines = self.body.splitlines()
        return excerpt(lines[1].strip(), 300) if len(lines) > 1 else ""

    @property
    def status(self) -> int:
        """The exit status that a shell would give for the task that this event ends. It is 1 for a removed task."""
        if match := re.search(r"termination \(return value ([0-9]+)\)", self.body):
            return int(match[1])
        if match := re.search(r"termination \(signal ([0-9]+)\)", self.body):
            return 128 + int(match[1])
        return 1


def read_events(job: Submitted) -> list[LogEvent]:
    """Return the events of a job, oldest first."""
    with wrap_os_error(f"read {job.event_log}"):
        text = Path(job.event_log).read_text(encoding="utf-8", errors="replace")
    pattern = rf"(?ms)^([0-9]{{3}}) \(0*{re.escape(job.id)}\.([0-9]+)\.[0-9]+\)(.*?)^\.\.\.$"
    return [LogEvent(code=code, task=task, body=body) for code, task, body in re.findall(pattern, text)]


def latest_changes(events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the last event that has changed the state of each task."""
    return list({event.task: event for event in events if event.state}.values())
