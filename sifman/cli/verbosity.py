"""How much sifman says on standard error: `-q`, `-v` and SIFMAN_LOG."""

from __future__ import annotations

import logging
import os
import platform
import sys

from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.base.version import VERSION
from sifman.cli import output

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class _StandardError(logging.Handler):
    """Prints a note as it is, and a debug record with its time and the place in the code that wrote it."""

    has_emitted = False

    def emit(self, record: logging.LogRecord) -> None:
        self.has_emitted = True
        if record.levelno > logging.DEBUG:
            output.write_message(record.getMessage())
            return
        package = os.path.basename(os.path.dirname(record.pathname))
        place = f"{package}/{record.filename}:{record.lineno}"
        output.write_message(record.getMessage(), f"debug: {record.relativeCreated / 1000:.3f} {place}: ")


_HANDLER = _StandardError()


def start_logging() -> None:
    """Send the logger "sifman" to standard error, at the level that SIFMAN_LOG names."""
    logger.addHandler(_HANDLER)
    logger.propagate = False
    name = os.environ.get("SIFMAN_LOG", "").strip().lower() or "info"
    logger.setLevel(_LEVELS.get(name, logging.INFO))
    if name not in _LEVELS:  # a slip here must not fail a job
        logger.warning("SIFMAN_LOG should be one of %s, not '%s'", ", ".join(_LEVELS), excerpt(name))


def apply_flags(*, verbose: bool, quiet: bool) -> None:
    """Let `-v` or `-q` outrank SIFMAN_LOG."""
    if verbose:
        logger.setLevel(logging.DEBUG)
    elif quiet:
        logger.setLevel(logging.ERROR)


def has_spoken() -> bool:
    """Return whether this process has printed a note or a line of the debug log."""
    return _HANDLER.has_emitted


def log_surroundings(command: str) -> None:
    """Start the debug log with what every report of a fault needs. Arguments are left out: they may be secret."""
    system = os.uname()
    logger.debug(
        "sifman %s %s, with Python %s at %s, on %s (Linux %s, %s), as user %d, process %d",
        VERSION,
        command,
        platform.python_version(),
        sys.executable,
        system.nodename,
        system.release,
        system.machine,
        os.getuid(),
        os.getpid(),
    )
