"""`sifman run` and `sifman shell`."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from sifman.base.errors import explained
from sifman.cli import output
from sifman.launch.binds import parse_bind
from sifman.launch.envfile import parse_assignment, read_env_file
from sifman.launch.explanation import command_line, reasons
from sifman.launch.plan import Plan, Request
from sifman.launching import Launch, prepare

_OPTIONS = (
    click.option("-B", "--bind", "binds", metavar="SRC[:DST[:ro]]", multiple=True, help="Mount one more path."),
    click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or pass on your own."),
    click.option("--env-file", "env_files", metavar="FILE", multiple=True, help="Set the NAME=VALUE lines of FILE."),
    click.option("--clean-env", is_flag=True, help="Pass on only the job's variables."),
    click.option("--gpu/--no-gpu", default=None, help="Override whether the container gets the GPUs."),
    click.option("--stage", is_flag=True, help="Run from a copy unpacked on the node's local disk."),
    click.option("--runtime-arg", "runtime_args", metavar="ARG", multiple=True, help="Pass ARG to the runtime."),
    click.option("--dry-run", is_flag=True, help="Print the command and its reasons; start nothing."),
)


def _launch_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@click.command(context_settings={"allow_interspersed_args": False})
@_launch_options
@click.option("--entrypoint", is_flag=True, help="Start COMMAND through the image's entrypoint.")
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(image: str, command: tuple[str, ...], entrypoint: bool, **options: Any) -> None:
    """Run a command in an image, with your files and the job's GPUs.

    Options go before IMAGE; all that follows is the command's. Without COMMAND, the image's ENTRYPOINT and
    CMD run. IMAGE is pulled first if need be, and may also be a SIF file or an unpacked folder.

    \b
      sifman run nvcr.io/nvidia/tensorflow:21.12-tf2-py3 python train.py
      sifman run --bind /data:/mnt:ro --env SEED=1 ./mine.sif job.sh
    """
    if image in ("docker", "podman") and command[:1] == ("pull",) and len(command) > 1:  # from NGC's copy button
        image, command = command[1], command[2:]
    _start(image, {"command": command[1:] if command[:1] == ("--",) else command, "entrypoint": entrypoint}, **options)


@click.command()
@_launch_options
@click.argument("image")
def shell(image: str, **options: Any) -> None:
    """Open a shell in an image, set up as for run.

    \b
      sifman shell nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """
    _start(image, {"shell": True}, **options)


def _start(
    image: str,
    what: dict[str, Any],
    *,
    binds: tuple[str, ...],
    env: tuple[str, ...],
    env_files: tuple[str, ...],
    clean_env: bool,
    gpu: bool | None,
    stage: bool,
    runtime_args: tuple[str, ...],
    dry_run: bool,
) -> None:
    _forget_coerced_locale()
    values: dict[str, str] = {}
    for file in env_files:
        values |= read_env_file(Path(file), os.environ)
    for assignment in env:
        values |= parse_assignment(assignment, os.environ)
    mounts = [mount for bind in binds for mount in parse_bind(bind)]
    request = Request(**what, binds=mounts, env=values, clean_env=clean_env, runtime_args=runtime_args)
    launch = prepare(
        image, request, gpu=gpu, stage=stage, use="found" if dry_run else "started", progress=output.progress
    )
    if dry_run:
        _explain(launch)
    else:
        _become(launch.plan)


def _explain(launch: Launch) -> None:
    plan = launch.plan
    gpus = "--nv" if launch.gpus.wanted else "none"
    summary = [("runtime", str(plan.runtime), plan.runtime.program), ("gpus", gpus, launch.gpus.reason)]
    output.show_table([*summary, *reasons(plan)], err=True)
    click.echo(command_line(plan, os.environ))


def _become(plan: Plan) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    with explained(f"start {plan.runtime.program}"):
        os.execve(plan.argv[0], list(plan.argv), plan.environment(os.environ))


def _forget_coerced_locale() -> None:
    """In the C locale Python sets LC_CTYPE for itself, to a locale that an old image may lack."""
    with suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            os.environ.pop("LC_CTYPE", None)
