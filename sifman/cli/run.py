"""`sifman run`, `exec` and `shell`, which start a container in the place of this process."""

from __future__ import annotations

import os
from typing import Any

import click

from sifman._launcher.call import Call
from sifman.base.pasted import PASTED_PROGRAMS
from sifman.cli import options, output, run_options
from sifman.cli.exec import record_and_exec
from sifman.cli.foreign.expansion import LITERAL_FLAGS, read_env_file_of_exec
from sifman.cli.foreign.lines import TranslatingCommand, translate_exec, translate_run, translate_shell
from sifman.cli.slips import require_image, require_options_first
from sifman.cli.syncing import open_session_for
from sifman.container.prepare import Launch, prepare
from sifman.container.recorder import Recorder
from sifman.launch.explanation import command_line, reasons
from sifman.store.store import Use

_start_options = options.together(
    run_options.launch_options,
    click.option("--workdir", metavar="DIR", help="Start in DIR, which may be a folder of the image."),
    click.option("--writable-tmpfs", is_flag=True, help="Let the image's files be changed, in memory."),
    run_options.check,
    options.locked,
    click.option("--dry-run", is_flag=True, help="Print the command and its reasons; start nothing."),
)


@click.command(cls=TranslatingCommand, translate=translate_run, context_settings={"allow_interspersed_args": False})
@_start_options
@run_options.entrypoint
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(image: str, command: tuple[str, ...], **flags: Any) -> None:
    """Run a command in an image, with your files and the job's GPUs.

    Options go before IMAGE; all that follows is the command's. Without COMMAND, the image's ENTRYPOINT and
    CMD run. IMAGE is pulled first if need be. It may also be a SIF file, an unpacked folder, or . for the
    environment of your project. The flags of `docker run` work too.

    \b
      sifman run nvcr.io/nvidia/tensorflow:21.12-tf2-py3 python train.py
      sifman run --bind /data:/mnt:ro --env SEED=1 ./mine.sif job.sh
    """
    if not flags["entrypoint"]:  # which takes options of its own
        require_options_first(run, command)
    image, command = run_options.split_command(image, command)
    _start(image, command=command, **flags)


class _Exec(TranslatingCommand):
    """A verb whose help lists no options, because click gets them only after their translation."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        pass


@click.command("exec", cls=_Exec, translate=translate_exec, context_settings={"allow_interspersed_args": False})
@_start_options
@click.argument("image")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(image: str, command: tuple[str, ...], **flags: Any) -> None:
    """Run a command as sifman run does, with the flags of `apptainer exec`.

    Each flag has Apptainer's meaning, and `apptainer exec --help` lists them. The options of sifman run that
    Apptainer does not have, such as --dry-run, work too.

    \b
      sifman exec --nv -B /data --cleanenv --pwd /data x.sif python train.py
    """
    if not any(argument.partition("=")[0] in LITERAL_FLAGS for argument in flags["runtime_args"]):
        flags["read_file"] = read_env_file_of_exec
    image, command = run_options.split_command(image, command)
    _start(image, command=command, **flags)


@click.command(cls=TranslatingCommand, translate=translate_shell)
@_start_options
@click.argument("image")
def shell(image: str, **flags: Any) -> None:
    """Open a shell in an image, set up as for run.

    \b
      sifman shell nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """
    _start(image, shell=True, **flags)


def _start(image: str, *, workdir: str | None, writable_tmpfs: bool, dry_run: bool, locked: bool, **flags: Any) -> None:
    context = click.get_current_context()
    call = context.find_object(Call)
    # A record must not hold the values in a file, nor mistake the `pull` of a pasted `docker pull` for the program.
    may_record = not (dry_run or flags["env_files"] or image in PASTED_PROGRAMS)
    recorder = Recorder(call) if call and may_record else None
    if writable_tmpfs:
        flags["runtime_args"] += ("--writable-tmpfs",)
    request, exec_options = run_options.read(**flags, workdir=os.path.abspath(workdir) if workdir else None)
    session = open_session_for(image, locked=locked)
    require_image(context.command.name or "", image, session)
    use: Use = "found" if dry_run else "started"
    launch = prepare(image, request, exec_options.under(session.settings), session, use=use, progress=output.progress)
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
