"""Pipelines of threads."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress


def read_ahead(chunks: Iterator[bytes], depth: int) -> Generator[bytes, None, None]:
    """The same chunks and the same error. A daemon makes them, so that a silent server cannot hold up Ctrl-C."""
    ready: queue.Queue[bytes | BaseException | None] = queue.Queue(depth)
    unwanted = threading.Event()

    def work() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
                if unwanted.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)
        finally:
            if isinstance(chunks, Generator):
                chunks.close()

    threading.Thread(target=work, daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        unwanted.set()
        with suppress(queue.Empty):  # which makes room for its last chunk
            while True:
                ready.get_nowait()


@contextmanager
def busy_threads() -> Iterator[None]:
    """Tune the process for threads that pass large buffers around."""
    # Having freed a block this large, glibc keeps freed memory rather than faulting it in again and again.
    bytes(12 << 20)
    # A thread that parses headers would otherwise keep the deflating ones waiting for 5 ms after each block.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
