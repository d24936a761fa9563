"""Downloading one blob over several connections, from registries that limit the speed of each.

The blob still arrives in order, and in bounded memory.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing

from sifman.base.log import logger
from sifman.base.threads import settle, start_thread

PIECE_BYTES = 6 << 20
"""The bytes that one request for a range asks for."""
WATCH_SECONDS = 0.3
"""How long a single stream must have kept its reader waiting before it is split."""
_CONNECTIONS_FOR_AN_IMAGE = 8
_FEWEST_CONNECTIONS_FOR_A_BLOB = 2
_FEWEST_PIECES_WORTH_SPLITTING = 4

OpenStream = Callable[[int], Generator[bytes, None, None]]
"""Takes an offset, and yields a blob's bytes from there to its end."""
ReadPiece = Callable[[int, int], list[bytes]]
"""Takes a start and an end, and returns the blob's chunks between them. It may raise NoRangesError."""


class NoRangesError(Exception):
    """The server answered with something other than the piece, or there is no thread to ask for it."""


class Splitter:
    """Decides when the blobs of one image are downloaded in pieces, and shares the connections among them."""

    def __init__(self) -> None:
        self._ranges_work = True
        self._split_blobs: list[ReadPiece] = []
        """One element for each blob that is coming in pieces. Threads can change a list without a lock."""

    def read(
        self,
        open_stream: OpenStream,
        read_piece: ReadPiece,
        *,
        start: int,
        size: int,
        name: str,
    ) -> Iterator[bytes]:
        """Yield a blob's bytes from `start` on. `name` is what the debug log calls the blob.

        They come in one stream, unless the caller mostly waits for it: only then would more connections help.
        """
        position = start
        while position < size:
            with closing(open_stream(position)) as chunks:
                waited = worked = 0.0
                asked_at = time.monotonic()
                for chunk in chunks:
                    arrived_at = time.monotonic()
                    waited += arrived_at - asked_at
                    position += len(chunk)
                    yield chunk
                    asked_at = time.monotonic()
                    worked += asked_at - arrived_at
                    if waited > max(WATCH_SECONDS, worked) and self._is_worth_splitting(size - position):
                        break
                else:
                    return
            logger.debug(
                "splitting %s into ranges at byte %d of %d, after %.3f s of waiting and %.3f s of work",
                name,
                position,
                size,
                waited,
                worked,
            )
            try:
                for chunk in self._read_in_pieces(read_piece, position, size):
                    position += len(chunk)
                    yield chunk
            except NoRangesError as error:
                logger.debug("%s goes on in one stream at byte %d: %s", name, position, error)
                self._ranges_work = False

    def _is_worth_splitting(self, remaining_bytes: int) -> bool:
        return self._ranges_work and remaining_bytes > _FEWEST_PIECES_WORTH_SPLITTING * PIECE_BYTES

    def _read_in_pieces(self, read_piece: ReadPiece, start: int, size: int) -> Iterator[bytes]:
        offsets = deque(range(start, size, PIECE_BYTES))
        pending: deque[Future[list[bytes]]] = deque()
        self._split_blobs.append(read_piece)
        try:
            while offsets or pending:
                while offsets and len(pending) < self._connections_for_a_blob():
                    offset = offsets.popleft()
                    pending.append(_read_in_background(read_piece, offset, min(offset + PIECE_BYTES, size)))
                yield from pending.popleft().result()
        finally:
            self._split_blobs.remove(read_piece)

    def _connections_for_a_blob(self) -> int:
        return max(_CONNECTIONS_FOR_AN_IMAGE // len(self._split_blobs), _FEWEST_CONNECTIONS_FOR_A_BLOB)


def _read_in_background(read_piece: ReadPiece, start: int, end: int) -> Future[list[bytes]]:
    future: Future[list[bytes]] = Future()
    if not start_thread(lambda: settle(future, lambda: read_piece(start, end))):
        raise NoRangesError("no more threads can be started")
    return future
