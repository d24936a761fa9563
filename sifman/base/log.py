"""The logger "sifman", which takes all that sifman says beside its results.

A warning or an info record is a note for the user. A debug record is for whoever must find a fault: it tells of a
request, a lease, a mount, a decision or an error that sifman went on from. No record may hold a secret.
"""

from __future__ import annotations

import functools
import logging
from contextlib import suppress
from types import TracebackType

logger = logging.getLogger("sifman")
logger.addHandler(logging.NullHandler())


@functools.cache
def warn_once(text: str) -> None:
    """Give a warning only the first time, because one command may read a faulty file several times."""
    logger.warning("%s", text)


class ignoring(suppress):
    """Like `contextlib.suppress`, but the error goes to the debug log, with the place that ignored it.

    Use it where a failure is survived. Where an exception is the ordinary answer to a question, such as
    FileNotFoundError for a file that need not exist, `suppress` keeps the log readable.
    """

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        is_ignored = bool(super().__exit__(kind, error, traceback))
        if is_ignored:
            logger.debug("ignored %s: %s", type(error).__name__, error, stacklevel=2)
        return is_ignored
