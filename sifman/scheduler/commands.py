"""Running a scheduler's commands, such as sbatch and condor_q."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from threading import Event

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.programs import CommandResult, find_program, run_command
from sifman.base.text import excerpt

_PAUSE_GROWTH = 1.2
_PATIENT_SECONDS = 120
BRIEF_SECONDS = 5
"""How long to wait for an answer that sifman can do without."""


def run(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    input: bytes = b"",
    seconds: float = _PATIENT_SECONDS,
    stop: Event | None = None,
) -> CommandResult:
    """Run a scheduler's command, and return its result, whether it has failed or not."""
    program = argv[0]
    if not find_program(program, environ):
        raise SifmanError(
            f"there is no {program} on PATH", "a login node of the cluster, or --scheduler", code="no-scheduler"
        )
    result = run_command(argv, seconds, env=environ, input=input, stop=stop)
    # The arguments and the input are left out, because they may hold the user's secrets.
    if result.status is None:
        logger.debug("%s was stopped before it answered; its limit was %s s", program, seconds)
    else:
        logger.debug("%s ended with status %d", program, result.status)
    return result


def output_of(program: str, result: CommandResult) -> str:
    """Return what a command printed. If it has failed, raise an error that repeats its complaint."""
    if result.status == 0:
        return result.out
    without_prefixes = re.sub(rf"(?m)^{program}: (error: )?", "", result.err)
    complaint = " ".join(without_prefixes.split()) or result.last_message
    raise SifmanError(f"{program} failed: {excerpt(complaint, 400)}", code="scheduler-failed")


def call(
    argv: Sequence[str], environ: Mapping[str, str], *, input: bytes = b"", seconds: float = _PATIENT_SECONDS
) -> str:
    """Run a scheduler's command that must succeed, and return what it printed."""
    return output_of(argv[0], run(argv, environ, input=input, seconds=seconds))


def growing_pauses(first: float, longest: float) -> Iterator[float]:
    """Yield the seconds to sleep between questions, so that a short job is seen to end soon and a long one is cheap."""
    pause = first
    while True:
        yield pause
        pause = min(pause * _PAUSE_GROWTH, longest)
