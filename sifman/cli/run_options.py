"""The options of every verb that starts a container."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from sifman.base.pasted import PASTED_PROGRAMS
from sifman.cli.options import together
from sifman.container.prepare import ExecOptions
from sifman.launch.binds import parse_bind
from sifman.launch.envfile import parse_assignment, read_env_file
from sifman.launch.request import ExecRequest

bind = click.option("-B", "--bind", "binds", metavar="SRC[:DST[:ro]]", multiple=True, help="Mount one more path.")
env = click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or pass on your own.")
gpu = click.option("--gpu/--no-gpu", default=None, help="Override whether the container gets the GPUs.")
runtime_arg = click.option(
    "--runtime-arg",
    "runtime_args",
    metavar="ARG",
    multiple=True,
    help="Pass ARG to the runtime.",
)
presets = click.option("--with", "presets", metavar="PRESET", multiple=True, help="Apply a preset, such as mpi.")
launch_options = together(
    bind,
    env,
    presets,
    click.option("--env-file", "env_files", metavar="FILE", multiple=True, help="Set the NAME=VALUE lines of FILE."),
    click.option("--clean-env", is_flag=True, help="Pass on only the job's variables."),
    gpu,
    click.option(
        "--cuda-compat/--no-cuda-compat",
        "compat",
        default=None,
        help="Force or forbid forward compatibility.",
    ),
    click.option("--stage", is_flag=True, help="Run from a copy unpacked on the node's local disk."),
    runtime_arg,
)
entrypoint = click.option("--entrypoint", is_flag=True, help="Go through the image's entrypoint.")
check = click.option("--check/--no-check", default=None, help="Whether to refuse an image that is certain to fail.")


def read(
    *,
    binds: tuple[str, ...],
    env: tuple[str, ...],
    env_files: tuple[str, ...] = (),
    read_file: Callable[[Path, Mapping[str, str]], dict[str, str]] = read_env_file,
    gpu: bool | None = None,
    compat: bool | None = None,
    stage: bool = False,
    check: bool | None = None,
    **request_fields: Any,
) -> tuple[ExecRequest, ExecOptions]:
    """Return the request and the options that a verb's flags stand for. Other keywords are fields of the request.

    `--env` outranks `--env-file`, whose variables `read_file` returns.
    """
    values: dict[str, str] = {}
    for file in env_files:
        values |= read_file(Path(file), os.environ)
    for assignment in env:
        values |= parse_assignment(assignment, os.environ)
    parsed_binds = [parsed for text in binds for parsed in parse_bind(text)]
    request = ExecRequest(**request_fields, binds=parsed_binds, env=values)
    return request, ExecOptions(gpu=gpu, compat=compat, check=check, stage=stage)


def split_command(image: str, command: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Return IMAGE and COMMAND without a pasted `docker pull` before them, and without a `--` between them."""
    if image in PASTED_PROGRAMS and command[:1] == ("pull",) and len(command) > 1:  # from NGC's copy button
        image, command = command[1], command[2:]
    if command[:1] == ("--",):
        command = command[1:]
    return image, command
