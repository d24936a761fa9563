"""Pipelines of threads. Where a limit allows no more threads, the caller's own does the work."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from sifman.base.ulimits import spare_address_space

T = TypeVar("T")

_ROOM_FOR_A_THREAD = 320 << 20
"""A thread's stack and its own heap take up to 136 MiB of address space, and the rest is left for buffers."""


def start_thread(work: Callable[[], object]) -> threading.Thread | None:
    """Return a started thread, or None if `ulimit -u`, `-v` or `-d` leaves no room for one.

    It is a daemon, so that one which waits on a silent server cannot hold up Ctrl-C.
    """
    if (spare := spare_address_space()) is not None and spare < _ROOM_FOR_A_THREAD:
        return None
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Give `future` the result of `work`, or its error."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


class Pool(Executor):
    """Up to `size` threads. ThreadPoolExecutor fails, and loses a task, when one of its threads cannot start."""

    def __init__(self, size: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [thread for _ in range(size) if (thread := start_thread(self._serve))]
        self._is_open = True
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._threads and self._is_open:
                self._tasks.put((future, lambda: function(*arguments, **keywords)))
                return future
        future.set_result(function(*arguments, **keywords))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_open = False
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            settle(*task)
            del task  # it holds a block of data


def read_ahead(chunks: Iterator[bytes], depth: int) -> Generator[bytes, None, None]:
    """Yield the same chunks, and raise the same error. Another thread makes them, up to `depth` ahead."""
    ready: queue.SimpleQueue[bytes | BaseException | None] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()  # a bounded Queue costs ten times as much for each chunk
    for _ in range(depth):
        wanted.put(True)

    def work() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
                if not wanted.get() or unwanted.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)
        finally:
            if isinstance(chunks, Generator):
                chunks.close()

    unwanted = threading.Event()
    if not start_thread(work):
        yield from chunks
        return
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            wanted.put(True)
            yield item
    finally:
        unwanted.set()
        wanted.put(False)
