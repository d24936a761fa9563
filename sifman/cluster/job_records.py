"""The records of the jobs that a user has submitted. Each is a private file in the user's own folder.

docs/formats.md describes them. The field names are the keys on disk, so a field may be added, but never changed.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sifman.base.amounts import DAY
from sifman.base.errors import NotFoundError, SifmanError, wrap_os_error
from sifman.base.files import names_in, replacing, write_json
from sifman.base.folders import personal_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.text import excerpt, format_duration
from sifman.scheduler.job import Submitted, format_array
from sifman.scheduler.job_state import JobState
from sifman.scheduler.protocol import UNKNOWN_QUEUE, Scheduler
from sifman.scheduler.table import scheduler_named
from sifman.store.layout import readable_name

KEPT_SECONDS = 90 * DAY
"""How long after its submission a job's record is removed."""
_LATEST_TIME = 1 << 35


@dataclass(frozen=True)
class JobRecord:
    """What sifman remembers of one submission. A text that does not apply is empty."""

    job: Submitted
    """Its `cluster` is never empty: it is the name of the queue."""
    name: str
    submitted: int
    """When that was, in Unix seconds."""
    image: str
    pinned: str
    """The IMAGE that means exactly what the job runs."""
    digest: str
    lock: str
    command: Sequence[str]
    folder: str
    repeat: str
    state: JobState | None = None
    """On disk it is set only once the job's outcome is known."""
    failed_tasks: str = ""
    """For an array that has ended: the tasks that have not completed, in the form of `--array`."""

    @classmethod
    def read(cls, stored: JsonObject) -> JobRecord:
        """Return the record in a job's file."""
        job, submitted = stored.child("job"), stored.get("submitted", int)
        if not 0 <= submitted < _LATEST_TIME:
            raise stored.invalid("submitted", "a time")
        if not job.get("id", str).isdecimal():
            raise job.invalid("id", "a job's number")
        return cls(
            job=Submitted(
                scheduler=job.get("scheduler", str),
                id=job.get("id", str),
                log=job.get("log", str),
                cluster=job.get("cluster", str),
                task_count=max(job.get("task_count", int), 1),
                array=job.get("array", str, ""),
                event_log=job.get("event_log", str),
            ),
            name=stored.get("name", str),
            submitted=submitted,
            image=stored.get("image", str),
            pinned=stored.get("pinned", str),
            digest=stored.get("digest", str),
            lock=stored.get("lock", str),
            command=stored.texts("command"),
            folder=stored.get("folder", str),
            repeat=stored.get("repeat", str),
            state=next((state for state in JobState if state.value == stored.get("state", str, "")), None),
            failed_tasks=stored.get("failed_tasks", str, ""),
        )


def failed_tasks_of(job: Submitted, state: JobState, scheduler: Scheduler) -> str:
    """Return the list of the tasks to blame for a job's state. It is empty except for an array that has failed."""
    return format_array(scheduler.failed_tasks(job)) if state.is_failure and job.task_count > 1 else ""


class JobRecords:
    """The folder with one user's job records."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._folder = personal_folder(environ) / "jobs"

    def save(self, record: JobRecord) -> None:
        """Write a record, in the place of any earlier one of that submission."""
        file = self._file(record.job, record.submitted, ".json")
        with wrap_os_error(f"write {file}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(file, {**asdict(record), "state": record.state and record.state.value}, mode=0o600)

    def save_outcome(self, job: Submitted, state: JobState, failed_tasks: str) -> None:
        """Note in a job's record how it has ended."""
        name_end = self._file(job, 0, ".json").name.removeprefix("0")
        if names := [name for name in names_in(self._folder) if name.endswith(name_end)]:
            self.save(replace(self._read(names[-1]), state=state, failed_tasks=failed_tasks))

    def save_lines(self, job: Submitted, submitted: int, lines: Sequence[str]) -> Path:
        """Keep the lines of `--each-line` for as long as the job's record, and return the file that holds them."""
        file = self._file(job, submitted, ".lines")
        with wrap_os_error(f"write {file}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(file, mode=0o600) as output:
                output.write("".join(f"{line}\n" for line in lines).encode())
        return file

    def all(self) -> list[JobRecord]:
        """Return the records, oldest first. One that cannot be read is left out, with a warning."""
        records = []
        for name in (name for name in names_in(self._folder) if name.endswith(".json")):
            try:
                records.append(self._read(name))
            except SifmanError as error:
                logger.warning("%s", error)
        return sorted(records, key=lambda record: (record.submitted, int(record.job.id)))

    def find(self, job_id: str) -> JobRecord:
        """Return the newest record with this id. The id of a task, such as 12_3 or 12.3, stands for its job."""
        wanted = job_id.strip().partition("_")[0].partition(".")[0]
        matching = [record for record in self.all() if record.job.id == wanted]
        if not matching:
            raise NotFoundError(
                f"sifman has submitted no job {excerpt(job_id)} for you in the last {format_duration(KEPT_SECONDS)}",
                "sifman jobs",
                code="no-such-job",
            )
        if len(matching) > 1:
            logger.info("%d jobs have had the id %s, and this is the newest", len(matching), wanted)
        return matching[-1]

    def with_states(self, records: Sequence[JobRecord]) -> list[JobRecord]:
        """Return the records with their jobs' present states. An outcome is saved, for the scheduler will forget it."""
        by_queue: dict[tuple[str, str], dict[str, JobRecord]] = {}
        for record in records:  # an id that is used again belongs to the newest job
            by_queue.setdefault((record.job.scheduler, record.job.cluster), {})[record.job.id] = record
        updated: dict[tuple[Submitted, int], JobRecord] = {}
        for (scheduler_name, queue), newest in by_queue.items():
            undecided = [record for record in newest.values() if not record.state]
            scheduler = scheduler_named(scheduler_name, self._environ)
            if not scheduler or not undecided:
                continue
            if queue != UNKNOWN_QUEUE:
                scheduler = scheduler.for_queue(queue)
            answers = scheduler.states([record.job for record in undecided])
            if len(answers) < len(undecided):
                logger.warning("%s on %s does not answer, so some states are unknown", scheduler.title, queue)
            for record in undecided:
                if state := answers.get(record.job.id):
                    updated[record.job, record.submitted] = self._with_state(record, state, scheduler)
        return [updated.get((record.job, record.submitted), record) for record in records]

    def remove_old(self) -> None:
        """Remove the files of the jobs that were submitted long ago. Each file's name starts with that time."""
        for name in names_in(self._folder):
            submitted = name.partition("-")[0]
            if submitted.isdecimal() and int(submitted) < time.time() - KEPT_SECONDS:
                with ignoring(OSError):
                    (self._folder / name).unlink()

    def _with_state(self, record: JobRecord, state: JobState, scheduler: Scheduler) -> JobRecord:
        updated = replace(record, state=state, failed_tasks=failed_tasks_of(record.job, state, scheduler))
        if state.is_final:
            with ignoring(SifmanError):
                self.save(updated)
        return updated

    def _read(self, name: str) -> JobRecord:
        file = self._folder / name
        with wrap_os_error(f"read {file}"):
            return JobRecord.read(JsonObject.parse(file.read_bytes(), str(file)))

    def _file(self, job: Submitted, submitted: int, suffix: str) -> Path:
        return self._folder / (readable_name(f"{submitted}-{job.scheduler}-{job.id}-{job.cluster}") + suffix)
