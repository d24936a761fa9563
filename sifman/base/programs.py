"""Finding an outside program, and running one that may hang."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Event
from types import ModuleType
from typing import BinaryIO, NamedTuple

from sifman.base.errors import wrap_os_error
from sifman.base.log import ignoring, logger

_POLL_SECONDS = 0.1
_SECONDS_AFTER_SIGNAL = 1


class CommandResult(NamedTuple):
    """How an outside command ended, and what it printed."""

    status: int | None
    """The exit status, or None if the command did not end in time."""
    out: str
    err: str

    @property
    def last_message(self) -> str:
        """The last line that the program printed, or else why it gave no answer."""
        lines = [line.strip() for line in (self.err.strip() or self.out).splitlines() if line.strip()]
        if lines:
            return lines[-1]
        return "no answer in time" if self.status is None else f"exit status {self.status}"


def find_program(name: str, environ: Mapping[str, str]) -> str | None:
    """Return the path of a program on the PATH of `environ`, if it is there."""
    return shutil.which(name, path=environ.get("PATH", os.defpath))


def own_program(module: ModuleType) -> list[str]:
    """Return the command that calls `main` in a module of sifman's, which needs only the standard library."""
    code = f"import sys; sys.path.append(sys.argv.pop(1)); from {module.__name__} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, str(Path(__file__).parents[2])]


def run_command(
    argv: Sequence[str],
    seconds: float,
    *,
    env: Mapping[str, str],
    input: bytes = b"",
    stop: Event | None = None,
    umask: int = -1,
) -> CommandResult:
    """Run a command for `seconds` at most, or until `stop` is set, and return its status and output.

    A process that is stuck in a driver does not even die of SIGKILL. So, unlike `subprocess.run`, this never waits
    without a limit for the process, and it uses files in place of pipes.
    """
    with wrap_os_error(f"start {argv[0]}"), _spool() as stdin, _spool() as stdout, _spool() as stderr:
        stdin.write(input)
        stdin.seek(0)
        logger.debug("running %s, for %g s at most", argv[0], seconds)  # its arguments may hold a secret
        process = subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, umask=umask)
        began = time.monotonic()
        try:
            status = _wait_for(process, began + seconds, stop)
        finally:
            _end(process)
        outcome = "was stopped" if status is None else f"ended with status {status}"
        logger.debug("%s %s after %.3f s", argv[0], outcome, time.monotonic() - began)
        return CommandResult(status=status, out=_text_of(stdout), err=_text_of(stderr))


def _wait_for(process: subprocess.Popen[bytes], deadline: float, stop: Event | None) -> int | None:
    """Return the exit status, or None if the deadline passes or `stop` is set first."""
    while process.poll() is None and time.monotonic() < deadline and not (stop and stop.is_set()):
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
    return process.returncode


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the process if it still runs. SIGTERM comes first, because srun withdraws its job on that."""
    for send_signal in (process.terminate, process.kill):
        send_signal()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_AFTER_SIGNAL)
    if process.returncode is None:
        logger.debug("process %d has survived SIGKILL, and is left behind", process.pid)


def _spool() -> BinaryIO:
    """Return a nameless file. It is in memory if possible, because the temporary folder may be full."""
    with ignoring(OSError, AttributeError):
        return open(os.memfd_create("sifman"), "r+b")
    return tempfile.TemporaryFile()


def _text_of(spool: BinaryIO) -> str:
    descriptor = spool.fileno()
    return os.fsdecode(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
