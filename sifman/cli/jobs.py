"""`sifman jobs`, which lists the jobs that the user has submitted, and shows what one of them ran."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence
from datetime import datetime, timezone

import click

from sifman.base.text import format_age
from sifman.cli import options, output
from sifman.cluster.job_records import JobRecord, JobRecords


@click.command()
@click.argument("job_id", metavar="[ID]", required=False)
@options.as_json
def jobs(job_id: str | None, as_json: bool) -> None:
    """List the jobs that you have submitted, with their state, image and log.

    With an ID, show what that job ran, and the command that repeats it.

    \b
      sifman jobs
      sifman jobs 4711
    """
    records = JobRecords(os.environ)
    records.remove_old()
    shown = records.with_states(records.all() if job_id is None else [records.find(job_id)])
    if as_json:
        output.show_json(list(map(_fields, shown)) if job_id is None else _fields(shown[0]))
    elif job_id is None:
        _show_list(shown)
    else:
        _show_one(shown[0])


def _fields(record: JobRecord) -> dict[str, object]:
    return {
        "id": record.job.id,
        "scheduler": record.job.scheduler,
        "cluster": record.job.cluster,
        "name": record.name,
        "state": record.state and record.state.value,
        "failed_tasks": record.failed_tasks or None,
        "submitted": datetime.fromtimestamp(record.submitted, timezone.utc),
        "image": record.image,
        "pinned": record.pinned,
        "digest": record.digest or None,
        "lock": record.lock or None,
        "command": record.command,
        "folder": record.folder,
        "log": record.job.log,
        "repeat": record.repeat,
    }


def _show_list(records: Sequence[JobRecord]) -> None:
    if not records:
        output.say("there is no record of a job; sifman submit makes one")
        return
    rows = [(it.job.id, it.name, _state(it), _age(it), it.image, it.job.log) for it in records]
    output.show_table([("ID", "NAME", "STATE", "SUBMITTED", "IMAGE", "LOG"), *rows])


def _show_one(record: JobRecord) -> None:
    rows = {
        "job": f"{record.job.id} ({record.job.scheduler} on {record.job.cluster})",
        "name": record.name,
        "state": _state(record),
        "failed tasks": record.failed_tasks,
        "submitted": _age(record),
        "image": record.image,
        "pinned": record.pinned,
        "digest": record.digest,
        "lock": record.lock,
        "command": shlex.join(record.command),
        "folder": record.folder,
        "log": record.job.log,
    }
    output.show_table([(label, text) for label, text in rows.items() if text])
    hint = f" (for only the failed tasks, add --array={record.failed_tasks} before the image)"
    title = f"To repeat it{hint if record.failed_tasks else ''}:"
    output.show_line(f"\n{title}\n{record.repeat}")  # a table would wrap it, and it could not be pasted


def _state(record: JobRecord) -> str:
    return record.state.value if record.state else "unknown"


def _age(record: JobRecord) -> str:
    return format_age(time.time() - record.submitted)
