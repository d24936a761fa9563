"""`sifman submit`, which runs a command as a batch job."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import click

from sifman.cli import options, output, run_options, scheduler_options
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.slips import require_image, require_options_first, warn_of_last_option
from sifman.cli.syncing import sync_options
from sifman.cluster.payloads import JobLaunch
from sifman.cluster.submit import submit_job, wait_for_job
from sifman.environments.for_jobs import sync_and_prepare_job
from sifman.scheduler.job import OPTION_FIELDS, Job
from sifman.scheduler.table import scheduler_for_jobs

_COUNT = click.IntRange(1)


class _Submit(click.Command):
    """A verb that knows only some of the schedulers' many options, and so tells how to give the others."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            message, name = error.format_message().rstrip("."), error.option_name.lstrip("-")
            raise click.UsageError(
                f"{message} (give the scheduler's own options as --set {name}=VALUE)", ctx
            ) from error


@click.command(cls=_Submit, context_settings={"allow_interspersed_args": False})
@scheduler_options.scheduler
@click.option("-p", "--partition", metavar="NAME", help="Slurm's partition.")
@scheduler_options.account
@click.option("--qos", metavar="NAME", help="Slurm: the quality of service.")
@click.option("--constraint", metavar="LIST", help="Slurm: the features that the nodes must have.")
@click.option("--dependency", metavar="LIST", help="Slurm: the jobs to wait for, such as afterok:12.")
@click.option("--gres", metavar="LIST", help="Slurm: generic resources on each node, such as gpu:2.")
@click.option("--gpus", metavar="[TYPE:]N", help="GPUs on each node.")
@click.option("--min-capability", metavar="X.Y", help="The oldest GPU that may be used.")
@click.option("--cpus", "--cpus-per-task", "cpus", type=_COUNT, metavar="N", help="CPUs for each task.")
@click.option("--memory", "--mem", "memory", metavar="SIZE", help="Memory on each node, such as 16GB.")
@click.option("--disk", metavar="SIZE", help="Local disk on each node.")
@click.option("-t", "--time", metavar="TIME", help="Such as 30:00 (minutes), 1-12:00:00 or 2h.")
@click.option("-N", "--nodes", type=_COUNT, metavar="N", help="Slurm: how many nodes.")
@click.option("--tasks", "--ntasks", "tasks", type=_COUNT, metavar="N", help="Slurm: how many tasks in all.")
@click.option("--ntasks-per-node", "tasks_per_node", type=_COUNT, metavar="N", help="Slurm: tasks on each node.")
@click.option("--torchrun", is_flag=True, help="Slurm: COMMAND is a script for PyTorch's launcher, on each node.")
@click.option("--mpi", metavar="TYPE", help="Slurm: srun's --mpi, such as pmix or pmi2.")
@click.option("--each", metavar="LIST", help="An array such as 0-99%4, with each number in the place of {}.")
@click.option("--each-line", metavar="FILE", help="An array, with each line of FILE in the place of {}.")
@click.option("--array", metavar="LIST", help="As in sbatch. With --each or --each-line: only these tasks.")
@click.option("-J", "--name", "--job-name", "name", metavar="NAME", help="The job's name.")
@click.option("--log", metavar="FILE", help="Where the job's output goes.")
@click.option("--input", "inputs", metavar="PATH", multiple=True, help="HTCondor: one more path to send along.")
@click.option("--output", "outputs", metavar="PATH", multiple=True, help="HTCondor: bring back only these paths.")
@click.option("--transfer/--no-transfer", default=None, help="HTCondor: whether the SIF travels with the job.")
@click.option("--set", "directives", metavar="KEY=VALUE", multiple=True, help="Any other directive.")
@run_options.launch_options
@run_options.check
@run_options.entrypoint
@options.locked
@click.option("--wait", is_flag=True, help="Wait for the job, and exit with its status.")
@click.option("--dry-run", is_flag=True, help="Print the script or submit file; submit nothing.")
@options.as_json
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def submit(
    image: str,
    command: tuple[str, ...],
    scheduler_name: str | None,
    locked: bool,
    wait: bool,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Run a command in an image as a Slurm or HTCondor job.

    It pulls here, pins the digest, and prints the job's id and the path of its log. Options go before IMAGE.
    If COMMAND is a script with #SBATCH lines, they apply, and the options outrank them.

    \b
      sifman submit --partition gpu --gpus 1 --time 30:00 pytorch:24.10-py3 python train.py
      sifman submit --each 0-99 pytorch:24.10-py3 python train.py --seed {}
      sifman submit --nodes 4 --gpus 4 --torchrun pytorch:24.10-py3 train.py
    """
    job = Job(**{field: flags.pop(field) for field in OPTION_FIELDS})
    if not (flags["entrypoint"] or job.torchrun):  # which take options of their own
        require_options_first(submit, command)
    warn_of_last_option(command)
    image, command = run_options.split_command(image, command)
    launch = _job_launch(command, flags)
    session = open_session()
    require_image("submit", image, session)
    scheduler = scheduler_for_jobs(scheduler_name, session.environ)
    script = sync_and_prepare_job(image, job, launch, scheduler, session, sync_options(locked=locked))
    if dry_run:
        output.show_line(script.text.rstrip("\n"))
        return 0
    submitted = submit_job(script, pull_options())
    if as_json:
        output.show_json({"scheduler": submitted.scheduler, "id": submitted.id, "log": submitted.log})
    else:
        output.show_line(f"{submitted.id}\n{submitted.log}")
    return wait_for_job(script, submitted) if wait else 0


def _job_launch(command: tuple[str, ...], flags: Mapping[str, Any]) -> JobLaunch:
    """Return how the container is to start, from the flags that `submit` shares with `run`."""
    request, exec_options = run_options.read(**flags, command=command)
    return JobLaunch(
        request=request,
        options=exec_options,
        run_flags=list(_spelt_for_run(flags)),
        passed_variables=[assignment for assignment in flags["env"] if "=" not in assignment],
    )


def _spelt_for_run(flags: Mapping[str, Any]) -> Iterator[str]:
    """Yield the flags that were given for the container, as words for `sifman run`."""
    for parameter in submit.params:
        value = flags.get(parameter.name or "")
        if isinstance(value, tuple):
            texts = map(os.path.abspath, value) if parameter.name == "env_files" else value
            yield from (f"{parameter.opts[-1]}={text}" for text in texts)
        elif value is not None and not isinstance(value, bool):
            yield f"{parameter.opts[-1]}={value}"
        elif value:
            yield parameter.opts[-1]
        elif value is False and parameter.secondary_opts:
            yield parameter.secondary_opts[-1]
