"""`sifman submit` and `sifman survey`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import click

from sifman.base.text import format_age, format_count, format_duration
from sifman.cli import options, output, run_options
from sifman.cli.session import open_session
from sifman.cluster import submit as submitting
from sifman.cluster import survey as surveying
from sifman.container.partitions import Partition, labelled, surveyed
from sifman.scheduler.job import Job

_scheduler = click.option(
    "--scheduler", type=click.Choice(["slurm", "htcondor"], case_sensitive=False), help="By default the one found."
)
_account = click.option("-A", "--account", metavar="NAME", help="The account to charge.")
_COUNT = click.IntRange(1)


@click.command(context_settings={"allow_interspersed_args": False})
@_scheduler
@click.option("-p", "--partition", metavar="NAME", help="Slurm's partition.")
@_account
@click.option("--gpus", metavar="[TYPE:]N", help="GPUs on each node.")
@click.option("--min-capability", metavar="X.Y", help="The oldest GPU that may be used.")
@click.option("--cpus", type=_COUNT, metavar="N", help="CPUs for each task.")
@click.option("--memory", metavar="SIZE", help="Memory on each node, such as 16GB.")
@click.option("--disk", metavar="SIZE", help="Local disk on each node.")
@click.option("-t", "--time", metavar="TIME", help="Such as 30:00 (minutes), 1-12:00:00 or 2h.")
@click.option("-N", "--nodes", type=_COUNT, metavar="N", help="Slurm: how many nodes.")
@click.option("--tasks", type=_COUNT, metavar="N", help="Slurm: how many tasks in all.")
@click.option("--mpi", metavar="TYPE", help="Slurm: srun's --mpi, such as pmix or pmi2.")
@click.option("--array", metavar="LIST", help="Such as 0-9 or 0-99%4. Each task finds its number in SIFMAN_TASK_ID.")
@click.option("--name", metavar="NAME", help="The job's name.")
@click.option("--log", metavar="FILE", help="Where the job's output goes.")
@click.option("--input", "inputs", metavar="PATH", multiple=True, help="HTCondor: one more path to send along.")
@click.option("--output", "outputs", metavar="PATH", multiple=True, help="HTCondor: bring back only these paths.")
@click.option("--transfer/--no-transfer", default=None, help="HTCondor: whether the SIF travels with the job.")
@click.option("--set", "directives", metavar="KEY=VALUE", multiple=True, help="Any other directive.")
@run_options.launch_options
@run_options.check
@run_options.entrypoint
@click.option("--wait", is_flag=True, help="Wait for the job, and exit with its status.")
@click.option("--dry-run", is_flag=True, help="Print the script or submit file; submit nothing.")
@options.as_json
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def submit(
    image: str, command: tuple[str, ...], scheduler: str | None, wait: bool, dry_run: bool, as_json: bool, **flags: Any
) -> int:
    """Run a command in an image as a Slurm or HTCondor job.

    It pulls here, pins the digest, and prints the job's id and the path of its log. Options go before IMAGE.

    \b
      sifman submit --partition gpu --gpus 1 --time 30:00 pytorch:24.10-py3 python train.py
    """
    job = Job(**{item.name: flags.pop(item.name) for item in fields(Job)})
    image, command = run_options.split_command(image, command)
    passed = [item for item in flags["env"] if "=" not in item]
    launching = submitting.JobLaunch(*run_options.read(**flags, command=command), list(_words(flags)), passed)
    drafted = submitting.draft(image, job, launching, scheduler, output.progress)
    if dry_run:
        output.show_line(drafted.text.rstrip("\n"))
        return 0
    submitted = submitting.submit(drafted, output.progress)
    if as_json:
        output.show_json(submitted)
    else:
        output.show_line(f"{submitted.id}\n{submitted.log}")
    return submitting.wait(drafted, submitted) if wait else 0


@click.command()
@_scheduler
@click.option("-p", "--partition", "partitions", metavar="NAME", multiple=True, help="Only this partition.")
@_account
@click.option("--set", "directives", metavar="KEY=VALUE", multiple=True, help="One more option for srun.")
@click.option("--timeout", type=_COUNT, default=300, metavar="SECONDS", help="How long to queue; by default 300.")
@click.option("--show", is_flag=True, help="Only show what is recorded.")
@click.option("--dry-run", is_flag=True, help="Only say what would be submitted.")
@options.as_json
def survey(
    scheduler: str | None,
    partitions: tuple[str, ...],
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
    missing = 0
    if show:
        found = surveyed(open_session())
    elif (scheduler or surveying.scheduler_here()) == "htcondor":
        output.say("HTCondor needs no job: the machine ads are read")
        found = [] if dry_run else surveying.survey_pool()
    else:
        names = [name for item in partitions for name in item.split(",") if name]
        extra = [item if item.startswith("-") else f"--{item}" for item in directives]
        visits = surveying.plan_visits(names, account, extra, timeout)
        verb = "would submit" if dry_run else "submitting"
        output.say(
            f"{verb} {format_count(len(visits), 'job')} of a few seconds, to wait at most {format_duration(timeout)}:"
        )
        for visit in visits:
            output.say(surveying.describe(visit), "  ")
        found = [] if dry_run else surveying.survey_slurm(visits, timeout)
        missing = 0 if dry_run else len(visits) - len(found)
    _show(found, as_json)
    return int(bool(missing))


def _show(found: Sequence[Partition], as_json: bool) -> None:
    if as_json:
        output.show_json(found)
    elif found:
        rows = [
            (
                label,
                ", ".join(card.name or str(card) for card in item.machine.cards) or "-",
                item.machine.driver or "-",
                " ".join(filter(None, (item.machine.cpu_vendor, item.machine.architecture))),
                format_age(time.time() - item.time),
            )
            for label, item in labelled(found).items()
        ]
        output.show_table([("PARTITION", "GPU", "DRIVER", "CPU", "SURVEYED"), *rows])


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    """The options for the container, spelt again for `sifman run`."""
    for parameter in (item for item in submit.params if item.name in flags):
        value = flags[parameter.name or ""]
        if isinstance(value, tuple):
            items = map(os.path.abspath, value) if parameter.name == "env_files" else value
            yield from (f"{parameter.opts[-1]}={item}" for item in items)
        elif value or (value is False and parameter.secondary_opts):
            yield parameter.opts[-1] if value else parameter.secondary_opts[-1]
