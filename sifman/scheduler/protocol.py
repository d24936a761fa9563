"""All that sifman needs of a batch scheduler. A scheduler is handed plain data, and knows nothing of stores or GPUs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from sifman.scheduler.job import Job, Submitted
from sifman.scheduler.job_state import JobState
from sifman.scheduler.payload import Payload
from sifman.scheduler.survey import Survey, SurveyOptions

UNKNOWN_QUEUE = "?"
"""The name of a queue whose scheduler has not told it."""


@dataclass(frozen=True)
class Placement:
    """The nodes to which a scheduler may send a job."""

    is_whole_pool: bool = False
    """Whether the job may go to any node. The other fields then mean nothing."""
    partitions: Sequence[str] = ()
    """The partitions that the job names. If there are none, it goes to the default one."""
    gpu_type: str = ""
    """The type of GPU that the job asks for. It is empty if any type will do."""
    is_other_cluster: bool = False
    """Whether the job may go to another cluster, of which this one's survey says nothing."""


class Scheduler(Protocol):
    """A batch scheduler, as one command of sifman sees it. An instance may remember the scheduler's settings."""

    name: ClassVar[str]
    """The value for `--scheduler`. Holds and surveys record it, so it must never change."""
    title: ClassVar[str]
    """What messages call the scheduler."""
    submit_program: ClassVar[str]
    """The program whose presence on PATH shows that jobs can be submitted here."""
    survey_program: ClassVar[str]
    """The program whose presence on PATH shows that the nodes can be surveyed from here."""
    special_options: ClassVar[Sequence[str]]
    """The fields of `Job` that this scheduler understands and some other does not."""
    starts_container: ClassVar[bool]
    """Whether the scheduler starts the container itself. If it does not, the job calls `sifman run` on its node."""
    chooses_by_capability: ClassVar[bool]
    """Whether the scheduler can keep a job away from GPUs that are too old."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        """Make a scheduler whose commands run with this environment. Nothing is run yet."""

    def for_queue(self, name: str) -> Scheduler:
        """Return the scheduler for the queue with this `queue_name`. It may be unable to get answers from here."""

    # Submitting a job.

    def with_script(self, job: Job, script_name: str, script_text: str) -> Job:
        """Return the job with the directives that stand in the user's script which it runs."""

    def wants_gpus(self, job: Job) -> bool:
        """Return whether the job asks for a GPU, with `--gpus` or with a directive."""

    def lacks_gpu_resource(self) -> bool | None:
        """Return whether jobs cannot ask for GPUs here, and have those of their nodes. None if that is not known."""

    def placement(self, job: Job) -> Placement:
        """Return the nodes to which the job may be sent."""

    def render(self, job: Job, comment: str, payload: Payload) -> str:
        """Return the job's script or submit file, with a one-line comment near its top.

        The payload is a `ContainerPayload` if `starts_container` is true, and otherwise a `SifmanPayload`.
        """

    def submit(self, job: Job, text: str, job_environ: Mapping[str, str]) -> Submitted:
        """Submit the text that `render` returned, from the environment that the job may inherit."""

    def wait(self, submitted: Submitted) -> int:
        """Wait until the job has ended, and return the highest exit status of its tasks."""

    @staticmethod
    def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment without what a new job must not inherit from a job of this scheduler."""

    # Finding out which jobs have ended.

    def queue_name(self) -> str:
        """Return one word that tells this queue from others, which may use the same job ids and the same store."""

    def queued(self) -> set[str] | None:
        """Return the ids of the jobs that wait or run, or None if the scheduler does not answer."""

    def shows_all_jobs(self) -> bool:
        """Return whether `queued` includes the jobs of other users."""

    def states(self, jobs: Sequence[Submitted]) -> dict[str, JobState]:
        """Return the state of each of the user's own jobs, keyed by its id. One that cannot be learnt is left out."""

    def failed_tasks(self, job: Submitted) -> list[int]:
        """Return the numbers of an array's tasks that have ended without completing, as far as they can be learnt."""

    # Surveying the nodes.

    def cluster_name(self) -> str | None:
        """Return the name that tells this cluster's survey from another's, or None if no name is known."""

    def survey(self, options: SurveyOptions) -> Survey:
        """Return the way to learn what the nodes have. Nothing is submitted yet."""
