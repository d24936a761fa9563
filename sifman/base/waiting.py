"""Waiting for somebody else: never without a word, and never for ever."""

from __future__ import annotations

import time
from collections.abc import Callable

from sifman.base.log import logger
from sifman.base.text import format_duration

FIRST_NOTE_SECONDS = 1.0
_NEXT_NOTE_SECONDS = 600.0
_LONGEST_POLL = 0.5


class Wait:
    """The pauses of one polling loop, which may last for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._began = time.monotonic()
        self._poll = 0.01
        self._next_note = FIRST_NOTE_SECONDS

    def pause(self, awaited: Callable[[], str]) -> bool:
        """Sleep a little, and return False once the time is up. `awaited` ends the note "waiting for ..."."""
        waited = time.monotonic() - self._began
        if waited > self._seconds:
            return False
        if waited >= self._next_note:
            logger.info("waiting for %s%s", awaited(), f" ({format_duration(waited)} so far)" if waited >= 60 else "")
            self._next_note = waited + _NEXT_NOTE_SECONDS
        time.sleep(self._poll)
        self._poll = min(self._poll * 1.5, _LONGEST_POLL)
        return True
