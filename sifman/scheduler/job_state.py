"""The state of a job, in words that are the same for all schedulers."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum


class JobState(Enum):
    """What has become of a job or a task. An array has the first of these states that any of its tasks has."""

    RUNNING = "running"
    HELD = "held"
    PENDING = "pending"
    OUT_OF_MEMORY = "out-of-memory"
    TIMEOUT = "timeout"
    FAILED = "failed"
    CANCELLED = "cancelled"
    ENDED = "ended"
    """It has left the queue, and nothing tells how it went."""
    COMPLETED = "completed"

    @property
    def is_final(self) -> bool:
        """Whether this is a job's outcome, after which the scheduler need not be asked again."""
        return self not in (JobState.RUNNING, JobState.HELD, JobState.PENDING, JobState.ENDED)

    @property
    def is_failure(self) -> bool:
        """Whether this is the outcome of a job that has not completed."""
        return self.is_final and self is not JobState.COMPLETED


def state_of_job(known: Sequence[JobState], task_count: int, *, others: JobState = JobState.ENDED) -> JobState:
    """Return a job's state from those of its tasks. The tasks that are not `known` have the state `others`."""
    states = {*known, others} if len(known) < task_count else set(known)
    return next(state for state in JobState if state in states)
