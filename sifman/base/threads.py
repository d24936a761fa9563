"""Threads, a pool of them, and reading ahead. Where a ulimit allows no more threads, the caller's own does the work."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from sifman.base.log import logger
from sifman.base.ulimits import spare_address_space

T = TypeVar("T")

_ROOM_FOR_A_THREAD = 320 << 20
"""A thread's stack and its own heap take up to 136 MiB of address space, and the rest is left for buffers."""


def start_thread(function: Callable[[], object]) -> threading.Thread | None:
    """Return a started thread, or None if `ulimit -u`, `-v` or `-d` leaves no room for one.

    It is a daemon, so that one which waits on a silent server cannot hold up Ctrl-C.
    """
    spare_bytes = spare_address_space()
    if spare_bytes is not None and spare_bytes < _ROOM_FOR_A_THREAD:
        logger.debug("doing without a thread: a ulimit leaves only %d bytes of address space", spare_bytes)
        return None
    thread = threading.Thread(target=function, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        logger.debug("doing without a thread: %s", error)
        return None
    return thread


def settle(future: Future[T], function: Callable[[], T]) -> None:
    """Call `function`, and give `future` its result or its error. If the future was cancelled, nothing is called."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class Pool(Executor):
    """An executor with up to `size` threads, which also works with fewer or none.

    ThreadPoolExecutor would not do: it fails, and loses a task, when one of its threads cannot start.
    """

    def __init__(self, size: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [thread for _ in range(size) if (thread := start_thread(self._serve))]
        self._is_open = True
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """Return the future of a call. Without threads, or after `shutdown`, it is made at once, and may raise."""
        future: Future[T] = Future()
        with self._lock:
            if self._threads and self._is_open:
                self._tasks.put((future, functools.partial(function, *arguments, **keywords)))
                return future
        future.set_result(function(*arguments, **keywords))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Let the threads end once they have done all submitted tasks. `cancel_futures` has no effect."""
        with self._lock:
            self._is_open = False
        for _ in self._threads:
            self._tasks.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            settle(*task)
            del task  # it holds a block of data, which would stay in memory while this thread is idle


def read_ahead(chunks: Iterator[bytes], depth: int) -> Generator[bytes, None, None]:
    """Yield the same chunks, and raise the same error. Another thread makes them, up to `depth` ahead."""
    ready: queue.SimpleQueue[bytes | BaseException | None] = queue.SimpleQueue()
    # The producer takes a permit for each chunk. A bounded Queue would do the same, at ten times the cost.
    permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
    for _ in range(depth):
        permits.put(True)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
                if not permits.get() or abandoned.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)
        finally:
            if isinstance(chunks, Generator):
                chunks.close()

    if not start_thread(produce):
        yield from chunks
        return
    try:
        while (chunk_or_error := ready.get()) is not None:
            if isinstance(chunk_or_error, BaseException):
                raise chunk_or_error
            permits.put(True)
            yield chunk_or_error
    finally:
        abandoned.set()
        permits.put(False)
