"""HTCondor. It starts the container itself, so the execute node needs no sifman, and a survey reads the machine ads."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt
from sifman.scheduler.commands import BRIEF_SECONDS, call, growing_pauses
from sifman.scheduler.htcondor_file import path_in, requests_gpus, submit_file, task_count
from sifman.scheduler.job import Job, Submitted
from sifman.scheduler.payload import ContainerPayload, Payload
from sifman.scheduler.protocol import Placement, Scheduler
from sifman.scheduler.survey import AdSurvey, AdvertisedGpu, AdvertisedNode, SurveyOptions

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2
_VENDOR_OF_CPU_FAMILY = {6: "intel", 23: "amd", 25: "amd", 26: "amd"}

# The codes of the events in a job's log.
_TERMINATED = "005"
_ABORTED = "009"
_HELD = "012"
_RELEASED = "013"
_REMOTE_ERROR = "021"


@dataclass(frozen=True)
class _LogEvent:
    """One entry of a job's event log."""

    code: str
    task: str
    body: str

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


class HTCondor(Scheduler):
    """The HTCondor pool to which condor_submit, condor_q and condor_status lead."""

    name = "htcondor"
    title = "HTCondor"
    submit_program = "condor_submit"
    survey_program = "condor_status"
    special_options: ClassVar[Mapping[str, str]] = {
        "inputs": "--input",
        "outputs": "--output",
        "transfer": "--transfer",
    }
    starts_container = True
    chooses_by_capability = True

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    # Submitting a job.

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
        log = path_in(text, "output", cluster=match[1], process="*" if job.array else "0")
        return Submitted(scheduler=self.name, id=match[1], log=log)

    def wait(self, submitted: Submitted, text: str) -> int:
        """Read the job's event log until all of its tasks have ended, and return their highest exit status."""
        job_id, has_warned = submitted.id, False
        event_log, count = Path(path_in(text, "log", cluster=job_id, process="0")), task_count(text)
        pauses = growing_pauses(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        while True:
            events = _read_events(event_log, job_id)
            failed_starts = [event for event in events if event.code == _REMOTE_ERROR]
            if failed_starts and not has_warned:
                logger.warning("job %s could not start, and HTCondor tries again: %s", job_id, failed_starts[0].cause)
                has_warned = True
            latest = {event.task: event for event in events if event.code in (_TERMINATED, _ABORTED, _HELD, _RELEASED)}
            if held := [event for event in latest.values() if event.code == _HELD]:
                raise SifmanError(
                    f"job {job_id} is held: {held[0].cause}",
                    f"condor_release {job_id}, or condor_rm {job_id}",
                    code="job-held",
                )
            statuses = [event.status for event in latest.values() if event.code in (_TERMINATED, _ABORTED)]
            if len(statuses) >= count:
                return max(statuses)
            time.sleep(next(pauses))

    @staticmethod
    def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment as it is. sifman removes nothing that a surrounding HTCondor job has set."""
        return dict(environ)

    # Finding out which jobs have ended.

    def queue_name(self) -> str:
        """Return this machine's name, because each access point has a queue of its own."""
        return os.uname().nodename

    def queued(self) -> set[str] | None:
        """Return the cluster ids that condor_q lists, or None if it fails."""
        with ignoring(SifmanError):
            output = call(["condor_q", "-allusers", "-af", "ClusterId"], self._environ, seconds=BRIEF_SECONDS)
            return set(output.split())
        return None

    def shows_all_jobs(self) -> bool:
        """Return True, because condor_q is asked for the jobs of all users."""
        return True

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


def _read_events(event_log: Path, job_id: str) -> list[_LogEvent]:
    with wrap_os_error(f"read {event_log}"):
        text = event_log.read_text(encoding="utf-8", errors="replace")
    pattern = rf"(?ms)^([0-9]{{3}}) \(0*{job_id}\.([0-9]+)\.[0-9]+\)(.*?)^\.\.\.$"
    return [_LogEvent(code=code, task=task, body=body) for code, task, body in re.findall(pattern, text)]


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
