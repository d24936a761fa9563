"""The life of a sifman process: its signals, and how errors become a message and a status."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

from sifman.base.errors import SifmanError
from sifman.base.folders import WRAPPERS, current_folder
from sifman.base.ulimits import EXHAUSTED, remedy_for_limits
from sifman.cli import output

FAILED_TO_START = 125


class _Stopped(BaseException):
    """A signal arrived. Unwinding removes what was half written."""


def guarded(work: Callable[[], int | None], *, failure: int, debug: bool = False) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    _leave_wrappers()
    output.start()
    try:
        status = work()
        output.flush_results()
    except _Stopped as stopped:
        output.fail("interrupted" if stopped.args[0] == signal.SIGINT else "stopped by a signal")
        _die_of(stopped.args[0])
    except BrokenPipeError:
        _die_of(signal.SIGPIPE)
    except Exception as error:
        if debug:
            import traceback

            traceback.print_exc()
        told = _for_the_user(error)
        output.fail(str(told), told.hint)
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
        return SifmanError("out of memory", remedy_for_limits())
    if isinstance(error, OSError):
        return SifmanError(str(error), remedy_for_limits() if error.errno in EXHAUSTED else None)
    return SifmanError(f"internal error: {error!r}", "sifman --debug ..., and report the traceback")


def _leave_wrappers() -> None:
    """The programs that sifman calls are the host's, although a module's python or nvidia-smi may lead PATH."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    if len(kept := [folder for folder in folders if not _is_of_wrappers(folder)]) < len(folders):
        os.environ["PATH"] = os.pathsep.join(kept)


def _is_of_wrappers(folder: str) -> bool:
    return f"/{WRAPPERS}/" in folder and Path(folder).match(f"{WRAPPERS}/*@*/bin")


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise _Stopped(number)


def _die_of(number: int) -> NoReturn:
    """So that a calling script's loop stops too."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)
