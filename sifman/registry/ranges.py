"""One blob over several connections, for registries that limit each. It arrives in order, in bounded memory."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing

from sifman.base.threads import settle, start_thread

PIECE = 6 << 20
CONNECTIONS = 8
"""For all the blobs of an image together."""
WATCH_SECONDS = 0.3
_WORTH_PIECES = 4


class NoRangesError(Exception):
    """The server answered with something else than the piece, or there is no thread to ask for it."""


class Splitter:
    def __init__(self) -> None:
        self._usable = True
        self._blobs: list[object] = []

    def read(
        self,
        stream: Callable[[int], Generator[bytes, None, None]],
        piece: Callable[[int, int], list[bytes]],
        start: int,
        size: int,
    ) -> Iterator[bytes]:
        """One stream, unless we mostly wait for it: only then would more connections help."""
        while start < size:
            with closing(stream(start)) as chunks:
                waited = worked = 0.0
                mark = time.monotonic()
                for chunk in chunks:
                    waited += (came := time.monotonic()) - mark
                    start += len(chunk)
                    yield chunk
                    worked += (mark := time.monotonic()) - came
                    if self._usable and waited > max(WATCH_SECONDS, worked) and size - start > _WORTH_PIECES * PIECE:
                        break
                else:
                    return
            try:
                for chunk in self._pieces(piece, start, size):
                    start += len(chunk)
                    yield chunk
            except NoRangesError:
                self._usable = False

    def _pieces(self, piece: Callable[[int, int], list[bytes]], start: int, size: int) -> Iterator[bytes]:
        starts = deque(range(start, size, PIECE))
        pending: deque[Future[list[bytes]]] = deque()
        self._blobs.append(piece)
        try:
            while starts or pending:
                while starts and len(pending) < max(CONNECTIONS // len(self._blobs), 2):
                    at = starts.popleft()
                    pending.append(_in_background(piece, at, min(at + PIECE, size)))
                yield from pending.popleft().result()
        finally:
            self._blobs.remove(piece)


def _in_background(piece: Callable[[int, int], list[bytes]], start: int, end: int) -> Future[list[bytes]]:
    future: Future[list[bytes]] = Future()
    if not start_thread(lambda: settle(future, lambda: piece(start, end))):
        raise NoRangesError
    return future
