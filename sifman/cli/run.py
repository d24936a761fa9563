"""`sifman run` and `sifman shell`, which start a container in the place of this process."""

from __future__ import annotations

from typing import Any

import click

from sifman._launcher.call import Call
from sifman.base.pasted import PASTED_PROGRAMS
from sifman.cli import options, output, run_options
from sifman.cli.exec import record_and_exec
from sifman.cli.syncing import open_session_for
from sifman.container.prepare import Launch, prepare
from sifman.container.recorder import Recorder
from sifman.launch.explanation import command_line, reasons

_dry_run = click.option("--dry-run", is_flag=True, help="Print the command and its reasons; start nothing.")


@click.command(context_settings={"allow_interspersed_args": False})
@run_options.launch_options
@run_options.check
@run_options.entrypoint
@options.locked
@_dry_run
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(image: str, command: tuple[str, ...], **flags: Any) -> None:
    """Run a command in an image, with your files and the job's GPUs.

    Options go before IMAGE; all that follows is the command's. Without COMMAND, the image's ENTRYPOINT and
    CMD run. IMAGE is pulled first if need be. It may also be a SIF file, an unpacked folder, or . for the
    environment of your project.

    \b
      sifman run nvcr.io/nvidia/tensorflow:21.12-tf2-py3 python train.py
      sifman run --bind /data:/mnt:ro --env SEED=1 ./mine.sif job.sh
    """
    image, command = run_options.split_command(image, command)
    _start(image, command=command, **flags)


@click.command()
@run_options.launch_options
@run_options.check
@options.locked
@_dry_run
@click.argument("image")
def shell(image: str, **flags: Any) -> None:
    """Open a shell in an image, set up as for run.

    \b
      sifman shell nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """
    _start(image, shell=True, **flags)


def _start(image: str, *, dry_run: bool, locked: bool, **flags: Any) -> None:
    call = click.get_current_context().find_object(Call)
    # A record must not hold the values in a file, nor mistake the `pull` of a pasted `docker pull` for the program.
    may_record = not (dry_run or flags["env_files"] or image in PASTED_PROGRAMS)
    recorder = Recorder(call) if call and may_record else None
    request, exec_options = run_options.read(**flags)
    launch = prepare(
        image,
        request,
        exec_options,
        open_session_for(image, locked=locked),
        use="found" if dry_run else "started",
        progress=output.progress,
    )
    if dry_run:
        _explain(launch)
    else:
        record_and_exec(launch, request, recorder, arguments=len(request.command[1:]))


def _explain(launch: Launch) -> None:
    """Show the reasons for a launch on standard error, and the command that carries it out on standard output."""
    plan = launch.plan
    switches = " ".join(f"--{option}" for option in launch.setup.gpus.switched_on)
    gpus = (switches or "the devices") if launch.gpus.wanted else "none"
    summary = [
        ("runtime", str(plan.runtime), plan.runtime.program),
        ("image", "shared mount" if launch.mount.shared else "no shared mount", launch.mount.reason),
        ("gpus", gpus, launch.gpus.reason),
    ]
    output.show_table([*summary, *reasons(plan)], err=True)
    output.show_line(command_line(plan))
