"""The two ways to learn what a cluster's nodes have: run a short job on each kind, or read what they advertise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Union


@dataclass(frozen=True)
class SurveyOptions:
    """What the user has said about the jobs of a survey."""

    partitions: Sequence[str]
    """The partitions to survey. If there are none, all that are up are surveyed."""
    account: str | None
    directives: Sequence[str]
    """More options for each job, in the scheduler's own language."""
    queue_seconds: int
    """How long a job may wait for its start."""


@dataclass(frozen=True)
class SurveyJob:
    """A short job that reports on one kind of node in a partition."""

    partition: str
    is_default: bool
    gpu_type: str | None
    """It is None for nodes without GPUs, and empty if the scheduler knows no type for their GPUs."""
    command: Sequence[str]
    """The command that submits the job, without the script that the job runs."""
    queue_seconds: int


@dataclass(frozen=True)
class SurveyAnswer:
    """What came of a survey job."""

    output: str
    failure: str
    """The cause to give the user if the output turns out to be incomplete."""


@dataclass(frozen=True)
class JobSurvey:
    """A survey that needs a job for each kind of node. None of them is submitted yet."""

    jobs: Sequence[SurveyJob]
    run: Callable[[SurveyJob, str, Event], SurveyAnswer]
    """Runs a shell script as one of the jobs, and waits for it. The job is withdrawn once the event is set."""


@dataclass(frozen=True)
class AdvertisedGpu:
    """A GPU as its node advertises it. What the node leaves out is empty."""

    name: str
    capability: str
    driver: str
    cuda: str
    """The newest CUDA version that the driver supports."""


@dataclass(frozen=True)
class AdvertisedNode:
    """A node as it advertises itself. One with several GPUs is reported once for each of them."""

    architecture: str
    cpu_vendor: str
    """It is "intel" or "amd", or empty if the vendor is not known."""
    gpu: AdvertisedGpu | None


@dataclass(frozen=True)
class AdSurvey:
    """A survey that needs no job, because the nodes tell the scheduler what they have."""

    read: Callable[[], list[AdvertisedNode]]
    """Asks the scheduler for all of its nodes."""


Survey = Union[JobSurvey, AdSurvey]
