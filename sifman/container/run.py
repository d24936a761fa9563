"""Running a program in an image, for Python callers."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.container.prepare import ExecOptions, prepare
from sifman.launch.binds import parse_bind
from sifman.launch.envfile import require_name
from sifman.launch.plan import ExecRequest


def run(
    image: str | os.PathLike[str],
    command: Sequence[str | os.PathLike[str]] = (),
    *,
    binds: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    gpu: bool | None = None,
    cuda_compat: bool | None = None,
    check: bool | None = None,
    entrypoint: bool = False,
    clean_env: bool = False,
    stage: bool = False,
    runtime_args: Sequence[str] = (),
    input: str | bytes | None = None,
    capture_output: bool = False,
    text: bool = False,
) -> subprocess.CompletedProcess[Any]:
    """Run `command` in `image`, which is pulled first if need be, and wait for it.

    The options are those of `sifman run`; the last three are those of `subprocess.run`. A program that fails
    is no error: its status is in the result.
    """
    for name, value in (("command", command), ("binds", binds), ("runtime_args", runtime_args)):
        if isinstance(value, (str, bytes)):
            raise TypeError(f"{name} must be a list of words, not one string")
    words = [os.fspath(word) for word in command]
    if any("\0" in word for word in (os.fspath(image), *words, *binds, *runtime_args, *(env or {}).values())):
        raise SifmanError("an argument or a variable cannot hold a NUL character")
    request = ExecRequest(
        command=words,
        entrypoint=entrypoint,
        binds=[mount for bind in binds for mount in parse_bind(bind)],
        env=dict(env or {}),
        clean_env=clean_env,
        runtime_args=runtime_args,
    )
    for name in request.env:
        require_name(name)
    launch = prepare(image, request, ExecOptions(gpu, cuda_compat, check, stage))
    with wrap_os_error(f"start {launch.plan.runtime.program}"):
        return subprocess.run(
            launch.plan.argv,
            env=launch.plan.environment(os.environ),
            input=input,
            capture_output=capture_output,
            text=text,
            close_fds=False,  # an MPI launcher's, such as PMI_FD
            check=False,
        )
