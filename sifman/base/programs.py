"""Finding a program, and asking one that may hang."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from sifman.base.errors import wrap_os_error
from sifman.base.log import ignoring

if TYPE_CHECKING:
    from threading import Event


class CommandResult(NamedTuple):
    status: int | None
    """None if the time ran out."""
    out: str
    err: str

    @property
    def complaint(self) -> str:
        """The last line that the program printed, or else why it gave no answer."""
        lines = [line.strip() for line in (self.err.strip() or self.out).splitlines() if line.strip()]
        return lines[-1] if lines else "no answer in time" if self.status is None else f"exit status {self.status}"


def find_program(name: str, environ: Mapping[str, str]) -> str | None:
    """Return the path of a program on the PATH of `environ`, if it is there."""
    return shutil.which(name, path=environ.get("PATH", os.defpath))


def run_command(
    argv: Sequence[str],
    seconds: float,
    *,
    env: Mapping[str, str],
    input: bytes = b"",
    stop: Event | None = None,
) -> CommandResult:
    """A process that is stuck in a driver does not even die of SIGKILL, so nothing here waits for it or its pipes."""

    with wrap_os_error(f"start {argv[0]}"), _spool() as stdin, _spool() as out, _spool() as err:
        stdin.write(input)
        stdin.seek(0)
        process = subprocess.Popen(argv, env=env, stdin=stdin, stdout=out, stderr=err)
        deadline = time.monotonic() + seconds
        try:
            while process.poll() is None and time.monotonic() < deadline and not (stop and stop.is_set()):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            status = process.returncode
        finally:
            for end in (process.terminate, process.kill):  # srun withdraws its job on the first
                end()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        texts = (os.fsdecode(os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)) for file in (out, err))
        return CommandResult(status, *texts)


def _spool() -> BinaryIO:
    """In memory where that can be, because the temporary folder may be full."""
    with ignoring(OSError, AttributeError):
        return open(os.memfd_create("sifman"), "r+b")

    return tempfile.TemporaryFile()
