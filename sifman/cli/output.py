"""Results on stdout; notes, progress and errors on stderr."""

from __future__ import annotations

import errno
import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from tqdm import tqdm

from sifman.base.errors import SifmanError, code_of_os_error
from sifman.base.log import ignoring, logger
from sifman.base.text import format_size, printable
from sifman.cli.tables import layout

_LOG_SECONDS = 15


class _Progress:
    """A bar on a terminal, and now and then a plain line in a log."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._began: float | None = None
        self._reported = 0.0

    def __call__(self, done: int, total: int) -> None:
        if done >= total or not logger.isEnabledFor(logging.INFO):
            self.close()
        elif sys.stderr and sys.stderr.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}% |{bar}| {n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"
                self._bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, bar_format=layout, smoothing=0.1)
            self._bar.update(done - self._bar.n)
        else:
            self._log(done, total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._began = None

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _log(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._began is None:
            self._began = self._reported = now
        # The pauses grow, so that a pull of hours still takes only a few lines.
        elif done and now - self._reported >= max(_LOG_SECONDS, (now - self._began) / 3):
            self._reported = now
            rate = done / (now - self._began)
            minutes, seconds = divmod(round((total - done) / rate), 60)
            say(f"{100 * done // total}% of {format_size(total)}, {format_size(rate)}/s, {minutes}:{seconds:02} left")


progress = _Progress()


def say(message: str, label: str = "sifman: ") -> None:
    """Write a note to stderr, unless the user has asked for less."""
    if logger.isEnabledFor(logging.INFO):
        write_message(message, label)


def write_message(message: str, label: str = "sifman: ") -> None:
    """Write a line to stderr, with any control codes spelt out."""
    progress.clear()
    with suppress(OSError):  # a log that is full or closed must not stop the work
        _write(label + printable(message) + "\n", sys.stderr)


def fail(message: str, hint: str | None = None) -> None:
    """Write what has gone wrong, and what to try. Even `-q` shows it."""
    progress.close()
    write_message(message)
    if hint:
        write_message(hint, "try: ")


def show_error(error: SifmanError, about: str = "") -> None:
    """Write an error, after `about` if that is given. The debug log gets its code, and the types of its causes."""
    causes = []
    cause = error.__cause__
    while cause:  # their messages may hold a signed address
        number = getattr(cause, "errno", None)
        causes.append(type(cause).__name__ + (f" {errno.errorcode.get(number, number)}" if number else ""))
        cause = cause.__cause__
    logger.debug("error code %s (%s)", error.code, " from ".join([type(error).__name__, *causes]))
    fail(f"{about}: {error}" if about else str(error), error.hint)


def show_path(path: os.PathLike[str]) -> None:
    show_line(os.fspath(path))


def show_line(text: str) -> None:
    """Write a line to stdout unescaped, so that a path in any encoding keeps its bytes."""
    show_bytes(os.fsencode(text) + b"\n")


def show_bytes(data: bytes) -> None:
    """Write to stdout at once. A caller who has closed it wants no results."""
    if sys.stdout:
        with _writing_results():
            sys.stdout.buffer.write(data)
            sys.stdout.flush()


def flush_results() -> None:
    show_bytes(b"")


def drop_unwritable() -> None:
    """Forget what a full stream did not take. Python would try it again as it exits, and change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _writing_results() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SifmanError(f"cannot write to standard output: {error.strerror}", code=code_of_os_error(error)) from error


def show_json(result: object) -> None:
    def plain(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value.strftime("%Y-%m-%dT%H:%M:%SZ") if hasattr(value, "strftime") else vars(value)

    show_line(json.dumps(result, indent=2, default=plain))


def show_table(rows: Iterable[Sequence[str]], *, err: bool = False) -> None:

    stream = sys.stderr if err else sys.stdout
    lines = layout([[printable(cell) for cell in row] for row in rows], _width(stream))
    with ignoring(OSError) if err else _writing_results():
        _write("".join(f"{line}\n" for line in lines), stream)


def _width(stream: TextIO | None) -> int:
    """In a pipe each row stays one line, for grep and awk, unless COLUMNS says otherwise."""
    with suppress(ValueError):
        return max(int(os.environ.get("COLUMNS", "")), 40)
    with ignoring(OSError, ValueError):
        if stream and (columns := os.get_terminal_size(stream.fileno()).columns):
            return max(columns, 40)
    return sys.maxsize


def _write(text: str, stream: TextIO | None) -> None:
    if stream:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
