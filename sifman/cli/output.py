"""Results on stdout; notes, progress and errors on stderr."""

from __future__ import annotations

import errno
import io
import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from sifman.base.errors import RecipeError, SifmanError, code_of_os_error
from sifman.base.log import logger
from sifman.base.text import format_size, printable
from sifman.cli.tables import layout

if TYPE_CHECKING:
    from tqdm import tqdm

_LOG_SECONDS = 15
_NARROWEST_TABLE = 40


class _Progress:
    """Shows the progress of a transfer: as a bar on a terminal, and in a log as a plain line now and then."""

    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None
        self._began: float | None = None
        self._reported = 0.0

    def __call__(self, done: int, total: int) -> None:
        if done >= total or not logger.isEnabledFor(logging.INFO):
            self.close()
        elif sys.stderr and sys.stderr.isatty():
            if self._bar is None:
                from tqdm import tqdm  # noqa: PLC0415  (loading it would add an eighth to a planned start)

                bar_format = "{percentage:3.0f}% |{bar}| {n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"
                self._bar = tqdm(
                    total=total, unit="B", unit_scale=True, leave=False, bar_format=bar_format, smoothing=0.1
                )
            self._bar.update(done - self._bar.n)
        else:
            self._log(done, total)

    def close(self) -> None:
        """End the present transfer's display."""
        if self._bar is not None:
            self._bar.close()
        self._bar = self._began = None

    def clear(self) -> None:
        """Take the bar off the screen, to make room for a message."""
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
"""The `Progress` callback of every command."""


def prepare_streams() -> None:
    """Have a letter that the locale cannot show spelt out, so that it is no error. Standard error does so already."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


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
    for fault in error.faults if isinstance(error, RecipeError) else [error]:
        fail(f"{about}: {fault}" if about else str(fault), fault.hint)


def show_path(path: os.PathLike[str]) -> None:
    """Write a path to stdout, on a line of its own."""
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
    """Flush stdout, so that a failure to write is reported as such."""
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
    """Write a result to stdout as JSON. A record's fields become its keys, so they may never be renamed."""

    def plain(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, datetime):
            return value.strftime("%Y-%m-%dT%H:%M:%SZ")
        return vars(value)

    show_line(json.dumps(result, indent=2, default=plain))


def show_table(rows: Iterable[Sequence[str]], *, err: bool = False) -> None:
    """Write rows in columns, to stdout or with `err` to stderr."""
    stream = sys.stderr if err else sys.stdout
    lines = layout([[printable(cell) for cell in row] for row in rows], _width(stream))
    with suppress(OSError) if err else _writing_results():
        _write("".join(f"{line}\n" for line in lines), stream)


def _width(stream: TextIO | None) -> int:
    """Return the width for a table. In a pipe each row stays one line for grep and awk, unless COLUMNS is set."""
    with suppress(ValueError):
        return max(int(os.environ.get("COLUMNS", "")), _NARROWEST_TABLE)
    with suppress(OSError, ValueError):
        if stream and (columns := os.get_terminal_size(stream.fileno()).columns):
            return max(columns, _NARROWEST_TABLE)
    return sys.maxsize


def _write(text: str, stream: TextIO | None) -> None:
    if stream:
        stream.write(text)
        stream.flush()
