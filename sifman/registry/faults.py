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
FIRST_WAIT = 1.0
LONGEST_WAIT = 300


class RetryableError(SifmanError):
    """A failure that may pass. `tries` is how many in a row make it final; `wait` is what the server asked for."""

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
    """No answer came."""

    code = "unreachable"


class NotTlsError(UnreachableError):
    """The server answered a TLS greeting with something else."""

    code = "not-tls"


class Retries:
    """Counts the failures in a row of one request or download."""

    def __init__(self, closed: threading.Event, most: int = TRIES) -> None:
        self._closed = closed
        self._most = most
        self._failures = 0
        self._noted = False

    def progressed(self) -> None:
        self._failures = -1  # a connection that brought data is renewed at once

    def after(self, fault: RetryableError, next_step: str = "trying again") -> None:
        """Wait before the next try, or raise if there is to be none."""
        self._failures += 1
        if fault.wait and fault.wait > LONGEST_WAIT:
            raise RetryableError(
                f"{fault}; it asks to wait {format_duration(fault.wait)}", fault.hint, tries=1, code=fault.code
            ) from fault
        if self._failures >= min(fault.tries, self._most):
            gave_up = f"; gave up after {self._failures} tries" if self._failures > 1 else ""
            raise type(fault)(f"{fault}{gave_up}", fault.hint, code=fault.code, tries=1) from fault
        # Spread out, so that the tasks of a job array do not come back together.
        backoff = FIRST_WAIT * 2 ** (self._failures - 1) * random.uniform(1, 1.25) if self._failures else 0
        wait = max(backoff, fault.wait or 0)
        if wait or not self._noted:
            logger.warning("%s; %s%s", fault, next_step, f" in {format_duration(wait)}" if wait >= 1 else "")
        self._noted = True
        if self._closed.wait(wait):
            raise fault

    def call(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except RetryableError as fault:
                self.after(fault)


def retry_after(header: str, date: str) -> float | None:
    """Seconds. A date counts from the server's own, because the clocks may differ."""
    if header.strip().isdecimal():
        return float(header.strip()[:12])
    try:
        then, now = parsedate_tz(header), parsedate_tz(date)
        return max(mktime_tz(then) - (mktime_tz(now) if now else time.time()), 0) if then else None
    except (ValueError, OverflowError):
        return None
