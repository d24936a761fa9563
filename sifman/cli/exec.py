"""How `run`, `shell` and the wrappers end: by becoming the runtime. Nothing here loads click."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from sifman.base.errors import wrap_os_error
from sifman.cli import output
from sifman.container.prepare import ExecOptions, prepare
from sifman.images.resolve import Session
from sifman.launch.plan import ExecRequest, Plan


def run_plainly(image: str, *words: str) -> NoReturn:
    """`sifman run` without options."""
    image, command = split_command(image, words)
    start(image, ExecRequest(command), ExecOptions())


def start(image: str, request: ExecRequest, options: ExecOptions, session: Session | None = None) -> NoReturn:
    forget_coerced_locale()
    exec_runtime(prepare(image, request, options, session=session, progress=output.progress).plan)


def exec_runtime(plan: Plan) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    with wrap_os_error(f"start {plan.runtime.program}"):
        os.execve(plan.argv[0], list(plan.argv), plan.environment(os.environ))


def forget_coerced_locale() -> None:
    """In the C locale Python sets LC_CTYPE for itself, to a locale that an old image may lack."""
    with suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            os.environ.pop("LC_CTYPE", None)


def split_command(image: str, command: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    if image in ("docker", "podman") and command[:1] == ("pull",) and len(command) > 1:  # from NGC's copy button
        image, command = command[1], command[2:]
    return image, command[1:] if command[:1] == ("--",) else command
