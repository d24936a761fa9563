"""HTCondor. It starts the container itself, so the execute node needs no sifman, and a survey reads the machine ads."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt
from sifman.scheduler.commands import BRIEF_SECONDS, call, growing_pauses
from sifman.scheduler.htcondor_events import latest_changes, read_events
from sifman.scheduler.htcondor_file import path_in, requests_gpus, submit_file
from sifman.scheduler.job import Job, Submitted, parse_array
from sifman.scheduler.job_state import JobState, state_of_job
from sifman.scheduler.payload import ContainerPayload, Payload
from sifman.scheduler.protocol import Placement, Scheduler
from sifman.scheduler.sbatch_lines import SBATCH_LINE
from sifman.scheduler.survey import AdSurvey, AdvertisedGpu, AdvertisedNode, SurveyOptions

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2
_VENDOR_OF_CPU_FAMILY = {6: "intel", 23: "amd", 25: "amd", 26: "amd"}
_STATE_OF_JOB_STATUS = {"1": JobState.PENDING, "3": JobState.CANCELLED, "4": JobState.FAILED, "5": JobState.HELD}
"""Every other value of the attribute JobStatus is a phase of running. A task that has ended well has 4 too."""


class HTCondor(Scheduler):
    """The HTCondor pool to which condor_submit, condor_q and condor_status lead."""

    name = "htcondor"
    title = "HTCondor"
    submit_program = "condor_submit"
    survey_program = "condor_status"
    special_options = ("inputs", "outputs", "transfer")
    starts_container = True
    chooses_by_capability = True

    def __init__(self, environ: Mapping[str, str], access_point: str = "") -> None:
        self._environ = environ
        self._access_point = access_point or os.uname().nodename

    def for_queue(self, name: str) -> HTCondor:
        """Return the scheduler for an access point. Of another machine's jobs, only the event logs can be read."""
        return HTCondor(self._environ, name)

    # Submitting a job.

    def with_script(self, job: Job, script_name: str, script_text: str) -> Job:
        """Return the job as it is, because HTCondor reads no directives from a script."""
        if any(map(SBATCH_LINE.match, script_text.split("\n"))):
            logger.warning("the #SBATCH lines of %s are ignored, because this job is for HTCondor", script_name)
        return job

    def wants_gpus(self, job: Job) -> bool:
        """Return whether the job's submit file will request a GPU."""
        return requests_gpus(job)

    def lacks_gpu_resource(self) -> bool | None:
        """Return False, because HTCondor shares its nodes and always assigns their GPUs."""
        return False

    def placement(self, job: Job) -> Placement:
        """Return the whole pool, because HTCondor has no partitions."""
        return Placement(is_whole_pool=True)

    def render(self, job: Job, comment: str, payload: Payload) -> str:
        """Return the submit file."""
        assert isinstance(payload, ContainerPayload)
        return submit_file(job, comment, payload)

    def submit(self, job: Job, text: str, job_environ: Mapping[str, str]) -> Submitted:
        """Hand the submit file to condor_submit, and return the job that it has made."""
        output = call(["condor_submit", "-terse", "-"], job_environ, input=os.fsencode(text))
        match = re.search(r"(?m)^([0-9]+)\.[0-9]+ - ", output)
        if not match:
            raise SifmanError(f"condor_submit gave no job id: {excerpt(output)}", code="scheduler-failed")
        return Submitted(
            scheduler=self.name,
            id=match[1],
            log=path_in(text, "output", cluster=match[1], process="*" if job.array else "0"),
            task_count=len(parse_array(job.array).numbers) if job.array else 1,
            array=job.array or "",
            event_log=path_in(text, "log", cluster=match[1], process="0"),
        )

    def wait(self, submitted: Submitted) -> int:
        """Read the job's event log until all of its tasks have ended, and return their highest exit status."""
        job_id, has_warned = submitted.id, False
        pauses = growing_pauses(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        while True:
            events = read_events(submitted)
            failed_starts = [event for event in events if event.is_failed_start]
            if failed_starts and not has_warned:
                logger.warning("job %s could not start, and HTCondor tries again: %s", job_id, failed_starts[0].cause)
                has_warned = True
            latest = latest_changes(events)
            if held := [event for event in latest if event.state is JobState.HELD]:
                raise SifmanError(
                    f"job {job_id} is held: {held[0].cause}",
                    f"condor_release {job_id}, or condor_rm {job_id}",
                    code="job-held",
                )
            statuses = [event.status for event in latest if event.state and event.state.is_final]
            if len(statuses) >= submitted.task_count:
                return max(statuses)
            time.sleep(next(pauses))

    @staticmethod
    def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment as it is. sifman removes nothing that a surrounding HTCondor job has set."""
        return dict(environ)

    # Finding out which jobs have ended.

    def queue_name(self) -> str:
        """Return the access point's name, because each has a queue of its own."""
        return self._access_point

    def queued(self) -> set[str] | None:
        """Return the cluster ids that condor_q lists, or None if it fails."""
        listing = self._ask("condor_q", "-allusers", "-af", "ClusterId")
        return None if listing is None else set(listing.split())

    def shows_all_jobs(self) -> bool:
        """Return True, because condor_q is asked for the jobs of all users."""
        return True

    def states(self, jobs: Sequence[Submitted]) -> dict[str, JobState]:
        """Return the states in the jobs' event logs. For a job whose log is gone, the access point is asked."""
        states = {}
        for job in jobs:
            with ignoring(SifmanError):
                if known := [event.state for event in latest_changes(read_events(job)) if event.state]:
                    # With a limit on running tasks, the later ones have no events yet, and none if the job is removed.
                    is_removed = JobState.CANCELLED in known
                    others = JobState.CANCELLED if is_removed else JobState.PENDING
                    states[job.id] = state_of_job(known, job.task_count, others=others)
        without_log = [job for job in jobs if job.id not in states]
        return states | (self._states_in_ads(without_log) if without_log else {})

    def failed_tasks(self, job: Submitted) -> list[int]:
        """Return the failed tasks in the job's event log, which counts the tasks from 0."""
        with ignoring(SifmanError):
            events = latest_changes(read_events(job))
            failed = {int(event.task) for event in events if event.state and event.state.is_failure}
            return [number for position, number in enumerate(parse_array(job.array).numbers) if position in failed]
        return []

    def _states_in_ads(self, jobs: Sequence[Submitted]) -> dict[str, JobState]:
        """Return the states that the access point's queue and its history give."""
        ids = ",".join(job.id for job in jobs)
        question = (
            "-constraint",
            f"member(ClusterId, {{{ids}}})",
            "-af",
            "ClusterId",
            "ProcId",
            "JobStatus",
            "ExitCode",
        )
        queue = self._ask("condor_q", *question)
        if queue is None:
            return {}
        history = self._ask("condor_history", *question) or ""
        tasks: dict[str, dict[str, JobState]] = {job.id: {} for job in jobs}
        for job_id, task, status, exit_code in re.findall(r"(?m)^([0-9]+) ([0-9]+) ([0-9]) (\S+)$", queue + history):
            state = _STATE_OF_JOB_STATUS.get(status, JobState.RUNNING)
            has_succeeded = state is JobState.FAILED and exit_code == "0"
            tasks.setdefault(job_id, {})[task] = JobState.COMPLETED if has_succeeded else state
        return {job.id: state_of_job(list(tasks[job.id].values()), job.task_count) for job in jobs}

    def _ask(self, *command: str) -> str | None:
        """Return what a command says about the queue, or None if that is another machine's or gives no answer soon."""
        if self._access_point == os.uname().nodename:
            with ignoring(SifmanError):
                return call(command, self._environ, seconds=BRIEF_SECONDS)
        return None

    # Surveying the nodes.

    def cluster_name(self) -> str | None:
        """Return None, because a pool's survey is recorded without a name."""
        return None

    def survey(self, options: SurveyOptions) -> AdSurvey:
        """Return a survey that reads the machine ads. It needs no job, so the options do not apply."""
        return AdSurvey(read=self._advertised_nodes)

    def _advertised_nodes(self) -> list[AdvertisedNode]:
        slots = "DynamicSlot =!= true && (DetectedGPUs {} undefined)"
        with_gpus = self._machine_ads("-constraint", slots.format("=!="))
        without_gpus = self._machine_ads("-constraint", slots.format("=?="), "-attributes", "Arch,CpuFamily")
        return [node for ad in with_gpus + without_gpus for node in _nodes_in(ad)]

    def _machine_ads(self, *arguments: str) -> list[dict[str, Any]]:
        output = call(["condor_status", "-json", *arguments], self._environ)
        try:
            return [_with_lower_case_keys(ad) for ad in json.loads(output.strip() or "[]")]
        except (ValueError, AttributeError, TypeError) as error:
            raise SifmanError(
                f"condor_status -json gave no list of ads: {excerpt(output)}", code="scheduler-failed"
            ) from error


def _nodes_in(ad: Mapping[str, Any]) -> list[AdvertisedNode]:
    """Return the machine of an ad once for each of its GPUs, or once without a GPU if it has none."""
    architecture, vendor = str(ad.get("arch", "")), _VENDOR_OF_CPU_FAMILY.get(ad.get("cpufamily", 0), "")
    gpus = _gpus_in(ad)
    if not gpus:
        return [AdvertisedNode(architecture=architecture, cpu_vendor=vendor, gpu=None)]
    return [AdvertisedNode(architecture=architecture, cpu_vendor=vendor, gpu=gpu) for gpu in gpus]


def _gpus_in(ad: Mapping[str, Any]) -> list[AdvertisedGpu]:
    """Return the GPUs in a machine's ad.

    Since HTCondor 9.8 each GPU has an ad of its own inside the machine's. What all have in common may stand outside.
    """
    common = {re.sub("^(gpus_|cuda)", "", key): value for key, value in ad.items() if key.startswith(("gpus_", "cuda"))}
    nested_ads = [_with_lower_case_keys(value) for value in common.values() if isinstance(value, dict)]
    gpu_ads = [common | nested_ad for nested_ad in nested_ads] or [common]
    return [
        AdvertisedGpu(
            name=str(gpu_ad.get("devicename", "")),
            capability=str(gpu_ad["capability"]),
            driver=str(gpu_ad.get("nvidiadriver", "")),
            cuda=str(gpu_ad.get("driverversion", "")),
        )
        for gpu_ad in gpu_ads
        if "capability" in gpu_ad
    ]


def _with_lower_case_keys(ad: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in ad.items()}
