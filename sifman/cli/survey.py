"""`sifman survey`, which records the hardware of each partition."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence

import click

from sifman.base.text import format_age, format_count, format_duration
from sifman.cli import options, output, scheduler_options
from sifman.cli.session import open_session
from sifman.cluster.survey import survey_from_ads, survey_with_jobs
from sifman.container.partitions import Partition, labelled, surveyed
from sifman.scheduler.survey import AdSurvey, JobSurvey, SurveyOptions
from sifman.scheduler.table import scheduler_for_survey


@click.command()
@scheduler_options.scheduler
@click.option("-p", "--partition", "partition_lists", metavar="NAME", multiple=True, help="Only this partition.")
@scheduler_options.account
@click.option("--set", "directives", metavar="KEY=VALUE", multiple=True, help="One more option for srun.")
@click.option(
    "--timeout", type=click.IntRange(1), default=300, metavar="SECONDS", help="How long to queue; by default 300."
)
@click.option("--show", is_flag=True, help="Only show what is recorded.")
@click.option("--dry-run", is_flag=True, help="Only say what would be submitted.")
@options.as_json
def survey(
    scheduler_name: str | None,
    partition_lists: tuple[str, ...],
    account: str | None,
    directives: tuple[str, ...],
    timeout: int,
    show: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Learn each partition's driver, GPU and CPU, for check and submit.

    On Slurm that takes one short job for each; on HTCondor, none. The status is 1 if one gave no answer.

    \b
      sifman survey --account myproject
    """
    session = open_session()
    if show:
        _show_partitions(surveyed(session), as_json=as_json)
        return 0
    scheduler = scheduler_for_survey(scheduler_name, session.environ)
    plan = scheduler.survey(
        SurveyOptions(
            partitions=[name for names in partition_lists for name in names.split(",") if name],
            account=account,
            directives=directives,
            queue_seconds=timeout,
        )
    )
    if isinstance(plan, AdSurvey):
        output.say(f"{scheduler.title} needs no job: the machine ads are read")
        partitions = [] if dry_run else survey_from_ads(plan, scheduler, session)
        is_complete = True
    else:
        _announce_jobs(plan, timeout, dry_run=dry_run)
        partitions = [] if dry_run else survey_with_jobs(plan, scheduler, session)
        is_complete = dry_run or len(partitions) == len(plan.jobs)
        if any(partition.machine.has_gpu_driver for partition in partitions) and scheduler.lacks_gpu_resource():
            output.say(f"{scheduler.title} has no GPU resource, so a job gets all the GPUs of its nodes without --gpus")
    _show_partitions(partitions, as_json=as_json)
    return 0 if is_complete else 1


def _announce_jobs(plan: JobSurvey, timeout: int, *, dry_run: bool) -> None:
    verb = "would submit" if dry_run else "submitting"
    count = format_count(len(plan.jobs), "job")
    output.say(f"{verb} {count} of a few seconds, to wait at most {format_duration(timeout)}:")
    for job in plan.jobs:
        output.say(shlex.join(job.command), "  ")


def _show_partitions(partitions: Sequence[Partition], *, as_json: bool) -> None:
    if as_json:
        output.show_json(partitions)
    elif partitions:
        rows = [
            (
                label,
                ", ".join(gpu.name or str(gpu) for gpu in partition.machine.cards) or "-",
                partition.machine.driver or "-",
                partition.cpu,
                format_age(time.time() - partition.time),
            )
            for label, partition in labelled(partitions).items()
        ]
        output.show_table([("PARTITION", "GPU", "DRIVER", "CPU", "SURVEYED"), *rows])
