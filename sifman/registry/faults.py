"""Faults of the network or of a registry, and how often each kind is worth another try."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import format_duration

T = TypeVar("T")

TRIES = 6
FIRST_WAIT_SECONDS = 1.0
"""The seconds between the first try and the second. Each later wait is twice as long."""
_LONGEST_WAIT_SECONDS = 300
_MOST_JITTER = 1.25
_MOST_DIGITS = 12


class RetryableError(SifmanError):
    """A failure that may pass.

    `tries` is how many failures in a row make it final. `wait` is how many seconds the server has asked to wait.
    """

    code = "registry-unavailable"

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        code: str | None = None,
        tries: int = TRIES,
        wait: float | None = None,
    ) -> None:
        super().__init__(message, hint, code=code)
        self.tries = tries
        self.wait = wait


class UnreachableError(RetryableError):
    """No response came from the server."""

    code = "unreachable"


class NotTlsError(UnreachableError):
    """The server answered a TLS greeting with something else."""

    code = "not-tls"


class Retries:
    """The count of the failures in a row of one request or download, and the waits between its tries.

    Setting `closed` ends a wait, and with it the tries.
    """

    def __init__(self, closed: threading.Event, most_tries: int = TRIES) -> None:
        self._closed = closed
        self._most_tries = most_tries
        self._failures = 0
        self._has_warned = False

    def call(self, action: Callable[[], T]) -> T:
        """Return the result of `action`, which is tried again after each RetryableError until that is final."""
        while True:
            try:
                return action()
            except RetryableError as fault:
                self.wait_or_raise(fault)

    def note_progress(self) -> None:
        """Start the count again, and leave the next failure out: a connection that brought data is renewed at once."""
        self._failures = -1

    def wait_or_raise(self, fault: RetryableError, next_step: str = "trying again") -> None:
        """Count a failure, and wait for the next try. If there is to be none, raise the failure as final."""
        self._failures += 1
        if fault.wait and fault.wait > _LONGEST_WAIT_SECONDS:
            message = f"{fault}; it asks to wait {format_duration(fault.wait)}"
            raise RetryableError(message, fault.hint, code=fault.code, tries=1) from fault
        allowed = min(fault.tries, self._most_tries)
        if self._failures >= allowed:
            gave_up = f"; gave up after {self._failures} tries" if self._failures > 1 else ""
            raise type(fault)(f"{fault}{gave_up}", fault.hint, code=fault.code, tries=1) from fault

        wait = max(self._backoff(), fault.wait or 0)
        logger.debug(
            "%s (%s); %d of %d tries used, the next in %.3f s", fault, fault.code, self._failures, allowed, wait
        )
        if wait or not self._has_warned:
            when = f" in {format_duration(wait)}" if wait >= 1 else ""
            logger.warning("%s; %s%s", fault, next_step, when)
        self._has_warned = True
        if self._closed.wait(wait):
            raise fault

    def _backoff(self) -> float:
        if not self._failures:
            return 0
        # The waits are spread out, so that the tasks of a job array do not come back together.
        return FIRST_WAIT_SECONDS * 2.0 ** (self._failures - 1) * random.uniform(1, _MOST_JITTER)


def parse_retry_after(header: str, server_date: str) -> float | None:
    """Return the seconds that a `Retry-After` header asks to wait, or None if it is missing or malformed.

    A date in it counts from the server's own `Date` header, because the clocks may differ.
    """
    if header.strip().isdecimal():
        return float(header.strip()[:_MOST_DIGITS])
    try:
        until, server_now = parsedate_tz(header), parsedate_tz(server_date)
        if not until:
            return None
        now = mktime_tz(server_now) if server_now else time.time()
        return max(mktime_tz(until) - now, 0)
    except (ValueError, OverflowError) as error:
        logger.debug("ignored a malformed Retry-After header: %s", type(error).__name__)
        return None
