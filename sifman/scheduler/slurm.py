"""Slurm. A job is a batch script that calls `sifman run` on its nodes, and a survey runs short jobs with srun."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Event

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt, format_duration, format_list
from sifman.scheduler.commands import BRIEF_SECONDS, call, growing_pauses, output_of, run
from sifman.scheduler.job import TASK_ID, Job, Submitted, parse_array
from sifman.scheduler.job_state import JobState, state_of_job
from sifman.scheduler.payload import Payload, SifmanPayload
from sifman.scheduler.protocol import UNKNOWN_QUEUE, Placement, Scheduler
from sifman.scheduler.sbatch_lines import read_sbatch_lines
from sifman.scheduler.sbatch_options import SbatchOptions
from sifman.scheduler.slurm_script import batch_script
from sifman.scheduler.slurm_states import parse_states, parse_tasks
from sifman.scheduler.survey import JobSurvey, SurveyAnswer, SurveyJob, SurveyOptions

SILENCE_SECONDS = 3600
"""How long `wait` goes on while the controller does not answer."""
_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 10
_SURVEY_RUN_SECONDS = 90
_MOST_JOBS_ASKED = 2000
"""How many ids one call of sacct gets."""
_JOB_VARIABLES = (
    r"SLURM_(?!CONF|JWT$|CLUSTERS$)\w+|SLURMD_\w+|SRUN_\w+|PMIX?_(?!MCA_)\w+|(CUDA|ROCR|HIP)_VISIBLE_DEVICES"
    rf"|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_ADDR|{TASK_ID}"
)


@dataclass(frozen=True)
class _SinfoPartition:
    """A partition as sinfo lists it. It may take several lines, each of which adds to `gpu_types`."""

    name: str
    is_default: bool
    gpu_types: set[str] = field(default_factory=set)

    def kinds_of_node(self) -> Sequence[str | None]:
        """Return each type of GPU that the partition has, or just None if it has no GPUs."""
        return sorted(self.gpu_types) or [None]


class Slurm(Scheduler):
    """The Slurm cluster to which sbatch, squeue and scontrol lead."""

    name = "slurm"
    title = "Slurm"
    submit_program = "sbatch"
    survey_program = "sinfo"
    special_options = (
        *("partition", "qos", "constraint", "dependency", "gres"),
        *("nodes", "tasks", "tasks_per_node", "mpi", "torchrun"),
    )
    starts_container = False
    chooses_by_capability = False

    def __init__(self, environ: Mapping[str, str], cluster: str = "") -> None:
        self._environ = environ
        self._cluster = cluster
        # With these words, a command asks another cluster than this machine's. Slurm's database knows the way.
        self._to_cluster = [f"--clusters={cluster}"] if cluster else []

    def for_queue(self, name: str) -> Slurm:
        """Return the scheduler that asks the cluster of this name."""
        return self if name == self.queue_name() else Slurm(self._environ, name)

    # Submitting a job.

    def with_script(self, job: Job, script_name: str, script_text: str) -> Job:
        """Return the job with the options in the script's #SBATCH lines."""
        directives = read_sbatch_lines(script_name, script_text)
        name = job.name or SbatchOptions(directives).value("job-name")
        return replace(job, name=name or None, script_directives=directives)

    def wants_gpus(self, job: Job) -> bool:
        """Return whether the job asks for a GPU, with `--gpus` or with one of sbatch's own options."""
        return bool(SbatchOptions.of(job).gpu_requests)

    def lacks_gpu_resource(self) -> bool | None:
        """Return whether no node has a generic resource for GPUs, or None if sinfo does not tell."""
        # Variables such as SINFO_PARTITION would hide nodes.
        environ = {name: value for name, value in self._environ.items() if not name.startswith("SINFO_")}
        with ignoring(SifmanError):
            if resources := call(
                ["sinfo", "--all", "--noheader", "--format=%G"], environ, seconds=BRIEF_SECONDS
            ).split():
                return not any(re.search(r"\b(gpu|mps|shard)\b", resource) for resource in resources)
        return None

    def placement(self, job: Job) -> Placement:
        """Return the partitions that the job's options name, or else those in SBATCH_PARTITION."""
        options = SbatchOptions.of(job)
        names = options.value("partition") or self._environ.get("SBATCH_PARTITION", "")
        gpu_types = {re.sub(r"(^|:)[0-9]+$", "", request) for request in options.gpu_requests}
        clusters = options.value("clusters") or self._environ.get("SBATCH_CLUSTERS")
        return Placement(
            partitions=[name for name in names.split(",") if name],
            gpu_type=gpu_types.pop() if len(gpu_types) == 1 else "",
            is_other_cluster=bool(clusters) and clusters != self.cluster_name(),
        )

    def render(self, job: Job, comment: str, payload: Payload) -> str:
        """Return the batch script."""
        assert isinstance(payload, SifmanPayload)
        return batch_script(job, comment, payload)

    def submit(self, job: Job, text: str, job_environ: Mapping[str, str]) -> Submitted:
        """Hand the batch script to sbatch, and return the job that it has made."""
        # Variables such as SBATCH_PARTITION would outrank the script's lines, so these go on the command line too.
        options = SbatchOptions.of(job)
        tasks: Sequence[int] = [0]
        if options.has("array"):
            with ignoring(SifmanError):  # Slurm is the judge of a list in --set or in the user's script
                tasks = parse_array(options.value("array")).numbers
        result = run(["sbatch", "--parsable", *options.words()], job_environ, input=os.fsencode(text))
        if result.status != 0 and not options.has("clusters"):
            self._require_small_array(max(tasks))
        output = output_of("sbatch", result)
        match = re.search(r"(?m)^([0-9]+)(?:;(\S+))?$", output)
        if not match:
            raise SifmanError(f"sbatch gave no job id: {excerpt(output)}", code="scheduler-failed")
        return Submitted(
            scheduler=self.name,
            id=match[1],
            log=options.log_path(match[1]),
            cluster=match[2] or "",
            task_count=len(tasks),
        )

    def _require_small_array(self, highest_task: int) -> None:
        """Refuse an array that is too large for the cluster, which sbatch only calls invalid."""
        limit = self._site_settings.get("MaxArraySize", "") if highest_task else ""
        if limit.isdecimal() and 0 < int(limit) <= highest_task:
            raise SifmanError(
                f"the array goes up to task {highest_task}, and this cluster's limit is {int(limit) - 1} "
                "(Slurm's MaxArraySize)",
                f"several jobs; split -l {int(limit) - 1} FILE divides a file for --each-line",
                code="scheduler-failed",
            )

    def wait(self, submitted: Submitted) -> int:
        """Ask the controller until all of the job's tasks have ended, and return their highest exit status."""
        # Slurm forgets a task some minutes after its end, so the highest status is kept from one answer to the next.
        highest = 0
        pauses = growing_pauses(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        while True:
            description = self._show_job_patiently(submitted.id, pauses)
            if description is None:
                raise SifmanError(
                    f"Slurm has forgotten job {submitted.id}",
                    " ".join(["sacct", *self._to_cluster, "-j", submitted.id]),
                    code="job-forgotten",
                )
            tasks = parse_tasks(description)
            statuses = [task.status for task in tasks if task.state.is_final]
            highest = max([highest, *statuses])
            if tasks and len(statuses) == len(tasks):
                return highest
            time.sleep(next(pauses))

    def _show_job(self, job_id: str) -> str | None:
        """Return what scontrol says of a job, or None if the controller does not know the job."""
        result = run(["scontrol", *self._to_cluster, "show", "job", job_id], self._environ)
        if result.status != 0 and "Invalid job id" in result.err + result.out:
            return None
        return output_of("scontrol", result)

    def _show_job_patiently(self, job_id: str, pauses: Iterator[float]) -> str | None:
        """Return what `_show_job` does. A controller that is busy or restarting is asked again and again."""
        silent_since = None
        while True:
            try:
                return self._show_job(job_id)
            except SifmanError as error:
                logger.debug("no answer about job %s: %s", job_id, error)
                if silent_since is None:
                    silent_since = time.monotonic()
                    logger.warning("%s; still waiting for job %s", error, job_id)
                elif time.monotonic() - silent_since > SILENCE_SECONDS:
                    raise SifmanError(
                        f"Slurm has not answered for {format_duration(SILENCE_SECONDS)}, "
                        f"and job {job_id} may still run",
                        " ".join(["squeue", *self._to_cluster, "-j", job_id]),
                        code="scheduler-silent",
                    ) from error
            time.sleep(next(pauses))

    @staticmethod
    def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment without what belongs to the job in which sifman runs, such as Jupyter's or salloc's.

        A new job would inherit it all, and its srun would take the outer job's tasks, CPUs and GPUs for its own.
        """
        outer_id = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")
        if not outer_id:
            return dict(environ)
        kept = {name: value for name, value in environ.items() if not re.fullmatch(_JOB_VARIABLES, name)}
        tmpdir = kept.get("TMPDIR", "")
        numbers_in_name = re.findall("[0-9]+", os.path.basename(tmpdir.rstrip("/")))
        if tmpdir == environ.get("SLURM_TMPDIR") or outer_id in numbers_in_name:
            kept.pop("TMPDIR", None)  # that folder is deleted when the outer job ends
        return kept

    # Finding out which jobs have ended.

    def queue_name(self) -> str:
        """Return the cluster's name, because all its login nodes share one queue."""
        return self._cluster or self.cluster_name() or UNKNOWN_QUEUE

    def queued(self) -> set[str] | None:
        """Return the ids that squeue lists, or None if it fails. An array has one id for all its tasks."""
        listing = self._ask("squeue", "--all", "--noheader", "--format=%F")
        return None if listing is None else set(listing.split())

    def shows_all_jobs(self) -> bool:
        """Return whether the site is known to let users see each other's jobs."""
        private_data = self._site_settings.get("PrivateData")
        return private_data is not None and "jobs" not in private_data

    def states(self, jobs: Sequence[Submitted]) -> dict[str, JobState]:
        """Return each job's state, from those of its tasks."""
        known = self._task_states(jobs)
        return {job.id: state_of_job(list(known[job.id].values()), job.task_count) for job in jobs if job.id in known}

    def failed_tasks(self, job: Submitted) -> list[int]:
        """Return the failed tasks that the controller or the accounts still know."""
        numbers: list[int] = []
        for task, state in self._task_states([job]).get(job.id, {}).items():
            if task and state.is_failure:
                with ignoring(SifmanError):  # tasks that never started share a line, whose list Slurm may cut short
                    numbers += parse_array(task.strip("_[]")).numbers
        return numbers

    def _task_states(self, jobs: Sequence[Submitted]) -> dict[str, dict[str, JobState]]:
        """Return what `parse_states` does, from the controller, and from the accounts for what it has forgotten."""
        user = f"--user={os.getuid()}"
        listing = self._ask("squeue", "--all", "--noheader", user, "--array", "--states=all", "--format=%i|%T|%r")
        remembered = parse_states(listing or "")
        forgotten = [job.id for job in jobs if len(remembered.get(job.id, ())) < job.task_count]
        accounted = {}
        if forgotten:
            ids = ",".join(forgotten[-_MOST_JOBS_ASKED:])
            form = ("--allocations", "--noheader", "--parsable2", "--format=JobID,State")
            accounted = parse_states(self._ask("sacct", user, f"--jobs={ids}", *form) or "")
        states = {}
        for job in jobs:
            # The accounts lag behind, so the controller's word on which tasks are left counts.
            past = accounted.get(job.id, {})
            if listing is not None:
                past = {task: state for task, state in past.items() if state.is_final}
            tasks = past | remembered.get(job.id, {})
            if tasks or listing is not None:
                states[job.id] = tasks
        return states

    @cached_property
    def _site_settings(self) -> Mapping[str, str]:
        """The controller's settings. There are none if it does not answer."""
        return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", self._ask("scontrol", "show", "config") or ""))

    def _ask(self, program: str, *arguments: str) -> str | None:
        """Return what a command says about the cluster, or None if it gives no answer soon."""
        # Variables such as SQUEUE_USERS would hide jobs.
        environ = {name: value for name, value in self._environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
        with ignoring(SifmanError):
            return call([program, *self._to_cluster, *arguments], environ, seconds=BRIEF_SECONDS)
        return None

    # Surveying the nodes.

    def cluster_name(self) -> str | None:
        """Return the setting ClusterName, or None if the controller does not answer."""
        return self._site_settings.get("ClusterName")

    def survey(self, options: SurveyOptions) -> JobSurvey:
        """Return a survey with one job for each type of GPU in each partition, and one for a partition without GPUs."""
        partitions = self._partitions(options.partitions)
        jobs = [
            SurveyJob(
                partition=partition.name,
                is_default=partition.is_default,
                gpu_type=gpu_type,
                command=_survey_command(partition.name, gpu_type, options),
                queue_seconds=options.queue_seconds,
            )
            for partition in partitions
            for gpu_type in partition.kinds_of_node()
        ]
        return JobSurvey(jobs=jobs, run=self._run_survey_job)

    def _partitions(self, wanted: Sequence[str]) -> list[_SinfoPartition]:
        """Return the wanted partitions, whatever their state, or else all that are up."""
        partitions: dict[str, _SinfoPartition] = {}
        for line in call(["sinfo", "--noheader", "--format=%P|%a|%G"], self._environ).splitlines():
            marked_name, _, rest = line.strip().partition("|")
            state, _, resources = rest.partition("|")
            name = marked_name.rstrip("*")
            if state == "up" or name in wanted:
                partition = partitions.setdefault(name, _SinfoPartition(name, is_default=marked_name.endswith("*")))
                types = re.findall(r"\bgpu:(?:([^:,(]+):)?[0-9]+", resources.replace(":no_consume", ""))
                partition.gpu_types.update(types)
        if unknown := [name for name in wanted if name not in partitions]:
            raise SifmanError(
                f"Slurm has no partition {excerpt(unknown[0])}; it has {format_list(list(partitions), 20)}",
                code="no-such-partition",
            )
        return [partition for name, partition in partitions.items() if not wanted or name in wanted]

    def _run_survey_job(self, job: SurveyJob, script: str, stop: Event) -> SurveyAnswer:
        result = run(
            [*job.command, "--chdir=/", "/bin/sh", "-c", script],
            self.outside_job(self._environ),  # inside a job, srun would start a step of that job
            seconds=job.queue_seconds + _SURVEY_RUN_SECONDS,
            stop=stop,
        )
        if result.status is None or "Unable to allocate resources: Requested nodes are busy" in result.err:
            failure = f"its job did not start in {format_duration(job.queue_seconds)}"
        else:
            failure = excerpt(result.last_message, 200)
        return SurveyAnswer(output=result.out, failure=failure)


def _survey_command(partition: str, gpu_type: str | None, options: SurveyOptions) -> list[str]:
    command = ["srun", f"--partition={partition}"]
    if gpu_type is not None:
        command.append(f"--gres=gpu:{gpu_type}:1" if gpu_type else "--gres=gpu:1")
    command += ["--job-name=sifman-survey", "--nodes=1", "--ntasks=1", "--time=2"]
    command.append(f"--immediate={options.queue_seconds}")
    if options.account:
        command.append(f"--account={options.account}")
    return command + [text if text.startswith("-") else f"--{text}" for text in options.directives]
