"""How `run`, `shell` and the wrappers end: by becoming the runtime. Nothing here loads click."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from sifman.base.errors import explained
from sifman.cli import output
from sifman.container.prepare import Options, prepare
from sifman.images.resolve import Scene
from sifman.launch.plan import Plan, Request


def run_plainly(image: str, *words: str) -> NoReturn:
    """`sifman run` without options."""
    image, command = split_command(image, words)
    start(image, Request(command), Options())


def start(image: str, request: Request, options: Options, scene: Scene | None = None) -> NoReturn:
    forget_coerced_locale()
    become(prepare(image, request, options, scene=scene, progress=output.progress).plan)


def become(plan: Plan) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    with explained(f"start {plan.runtime.program}"):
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
