"""The pauses of a loop that waits for another process. Every such wait has a time limit, and the user is told of it."""

from __future__ import annotations

import time
from collections.abc import Callable

from sifman.base.log import logger
from sifman.base.text import format_duration

FIRST_NOTE_SECONDS = 1.0
"""How long a wait may last before the user is told of it."""
_NEXT_NOTE_SECONDS = 600.0
_SHOW_DURATION_SECONDS = 60.0
_FIRST_POLL_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 0.5
_POLL_GROWTH = 1.5


class Wait:
    """The pauses of one polling loop, which may last for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._began = time.monotonic()
        self._poll_seconds = _FIRST_POLL_SECONDS
        self._next_note = FIRST_NOTE_SECONDS

    @property
    def elapsed(self) -> float:
        """The seconds since the wait began."""
        return time.monotonic() - self._began

    def pause(self, awaited: Callable[[], str]) -> bool:
        """Sleep a little, and return False once the time is up. `awaited` ends the note "waiting for ..."."""
        elapsed = self.elapsed
        if elapsed > self._seconds:
            return False
        if elapsed >= self._next_note:
            so_far = f" ({format_duration(elapsed)} so far)" if elapsed >= _SHOW_DURATION_SECONDS else ""
            logger.info("waiting for %s%s", awaited(), so_far)
            self._next_note = elapsed + _NEXT_NOTE_SECONDS
        time.sleep(self._poll_seconds)
        self._poll_seconds = min(self._poll_seconds * _POLL_GROWTH, _LONGEST_POLL_SECONDS)
        return True
