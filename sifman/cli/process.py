"""The life of a sifman process: how it is set up, its signals, and how an error becomes a message and a status."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

from sifman.base.errors import SifmanError, code_of_os_error
from sifman.base.folders import current_folder, is_wrappers_folder
from sifman.base.log import ignoring
from sifman.base.ulimits import EXHAUSTED, remedy_for_limits
from sifman.cli import output, verbosity

FAILED_TO_START = 125
"""The exit status of a command that should have started a program, if sifman failed first."""


class _Stopped(BaseException):
    """A signal has arrived. Unwinding the stack removes what was half written."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def guarded(work: Callable[[], int | None], *, failure: int, show_traceback: bool = False) -> NoReturn:
    """Set the process up, call `work`, and exit with its result. After an error the status is `failure`."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    output.prepare_streams()
    verbosity.start_logging()
    _drop_wrappers_from_path()
    _drop_coerced_locale()
    _tune_for_conversion()
    try:
        status = work()
        output.flush_results()
    except _Stopped as stopped:
        output.fail("interrupted" if stopped.number == signal.SIGINT else "stopped by a signal")
        _die_of(stopped.number)
    except BrokenPipeError:
        _die_of(signal.SIGPIPE)
    except Exception as error:
        if show_traceback:
            traceback.print_exc()
        output.show_error(_for_the_user(error))
        status = failure
    output.drop_unwritable()
    sys.exit(status or 0)


def _for_the_user(error: Exception) -> SifmanError:
    """Return the error to show, which names the cause where the exception itself does not."""
    try:
        if isinstance(error.__cause__ or error, FileNotFoundError):
            current_folder()
        if isinstance(error, OSError):
            output.flush_results()  # click's own output, such as --help, may be what failed
    except SifmanError as cause:
        return cause
    except BrokenPipeError:
        pass
    if isinstance(error, SifmanError):
        return error
    if isinstance(error, MemoryError):
        shown = SifmanError("out of memory", remedy_for_limits(), code="ulimit-reached")
    elif isinstance(error, OSError):
        hint = remedy_for_limits() if error.errno in EXHAUSTED else None
        shown = SifmanError(str(error), hint, code=code_of_os_error(error))
    else:
        shown = SifmanError(
            f"internal error: {error!r}", "sifman --debug ..., and report the traceback", code="internal-error"
        )
    shown.__cause__ = error
    return shown


def _drop_wrappers_from_path() -> None:
    """Make the programs that sifman calls the host's, although a module's python or nvidia-smi may lead PATH."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    kept = [folder for folder in folders if not is_wrappers_folder(Path(folder))]
    if kept != folders:
        os.environ["PATH"] = os.pathsep.join(kept)


def _drop_coerced_locale() -> None:
    """Undo what Python does in the C locale: it sets LC_CTYPE for itself, to a locale that an old image may lack."""
    with ignoring(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            os.environ.pop("LC_CTYPE", None)


def _tune_for_conversion() -> None:
    """Suit the process to threads that pass large buffers around. The library may not do that to its caller."""
    # Having freed a block this large, glibc keeps freed memory rather than faulting it in again and again.
    with ignoring(MemoryError):
        bytes(12 << 20)
    # A thread that parses headers would otherwise keep the deflating ones waiting for 5 ms after each block.
    sys.setswitchinterval(0.0002)


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise _Stopped(number)


def _die_of(number: int) -> NoReturn:
    """End by the signal itself, so that a calling script's loop stops too."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)
