"""Claims: "I am at work on this, wait for me". One that cannot be made, or had in time, is done without.

flock can succeed for everybody on Lustre and GPFS. A claim is a folder with one file, named after its owner.
A rename puts it in place, and fails while the folder there has a file. To break a claim is to unlink that one
file, so of many who find its owner dead, none can break the next owner's. No clock is compared with another: a
claim is stale when its heartbeat has not changed while a waiter watched.
"""

from __future__ import annotations

import errno
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sifman.base.client_cache import modified_ns, refresh
from sifman.base.files import discard_tree, set_mode, sha256_hex
from sifman.base.log import ignoring, logger
from sifman.base.process_id import is_alive, owner_token, user_name
from sifman.base.text import excerpt
from sifman.base.threads import start_thread
from sifman.base.waiting import Wait

BEAT_SECONDS = 1.0
STALE_SECONDS = 30.0
SHORT_WORK_SECONDS = 600.0
"""How long to wait for somebody who changes a few small files."""
LONG_WORK_SECONDS = 6 * 3600.0
"""How long to wait for somebody who downloads or builds an image."""
_MOST_REFUSALS = 10


@contextmanager
def heartbeat(path: Path) -> Iterator[None]:
    """Keep touching `path`, so that other nodes see that we live. Without a thread to spare, they may take over."""

    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            with ignoring(OSError):
                os.utime(path)

    start_thread(beat)
    try:
        yield
    finally:
        stop.set()


@contextmanager
def lease(
    folder: Path, work: str, *, drafts: Path, seconds: float, until: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Wait for our turn, or until `until` gives something true, but for `seconds` at most.

    `work` ends the note "waiting for X, who is ...". The claim is prepared in `drafts`, on the same file system.
    """
    name = owner_token()
    draft, watch = drafts / f".sifman-{name}", _Watch(folder, work, seconds)
    refusals = 0
    try:
        with ignoring(OSError):
            while not until():
                is_free = watch.is_free()
                if is_free and _place(draft, folder, name):
                    break
                refusals = refusals + 1 if is_free and watch.is_free() else 0
                if refusals == _MOST_REFUSALS:
                    logger.warning("the file system refuses the claim %s, so sifman goes on without it", folder)
                    break
                if not watch.pause():
                    break
        with heartbeat(folder / name):
            yield
    finally:
        discard_tree(draft)
        with ignoring(OSError):
            (folder / name).unlink()
            folder.rmdir()


@contextmanager
def changing(path: Path, *, seconds: float = SHORT_WORK_SECONDS) -> Iterator[None]:
    """Take turns with others who read `path`, change it and write it back. The claim lies hidden beside it."""
    folder = path.with_name(f".sifman-claim-{sha256_hex(path.name)[:16]}")
    with lease(folder, f"changing {path}", drafts=path.parent, seconds=seconds):
        refresh(path)
        yield


def is_leased(folder: Path) -> bool:
    """Return at once whether anybody has the claim. One from another node counts until it is cleared as a leftover."""
    with ignoring(OSError):
        return not _Watch(folder, "", 0).is_free()
    return False


def await_release(folder: Path, work: str) -> None:
    """Wait until nobody has the claim, without taking it."""
    watch = _Watch(folder, work, SHORT_WORK_SECONDS)
    with ignoring(OSError):
        while not watch.is_free() and watch.pause():
            pass


def _place(draft: Path, folder: Path, name: str) -> bool:
    if not draft.exists():
        mode = folder.parent.stat().st_mode & 0o2775 | 0o700  # whoever can write there must be able to break it
        draft.mkdir(0o700)
        set_mode(draft, mode)
        (draft / name).write_text(json.dumps({"user": user_name(), "host": os.uname().nodename, "pid": os.getpid()}))
        set_mode(draft / name, mode & 0o664)
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    return not draft.exists()


class _Watch:
    """A waiter's view of one claim."""

    def __init__(self, folder: Path, work: str, seconds: float) -> None:
        self._folder = folder
        self._work = work
        self._wait = Wait(seconds)
        self._owners: list[str] = []
        self._seen: dict[str, tuple[int | None, float]] = {}

    def pause(self) -> bool:
        """Sleep a little, and return whether to go on waiting."""
        if self._wait.pause(self._awaited):
            return True
        logger.warning("stopped waiting for %s", self._awaited())
        return False

    def is_free(self) -> bool:
        """Return whether nobody has the claim, after breaking that of an owner who is gone."""
        refresh(self._folder)
        try:
            self._owners = os.listdir(self._folder)
        except FileNotFoundError:
            return True
        gone = [name for name in self._owners if self._is_gone(name)]
        for name in gone:
            (self._folder / name).unlink(missing_ok=True)
        if gone != self._owners:
            return False
        # On BeeGFS a rename replaces no folder, not even an empty one. This fails if the next owner is there already.
        with ignoring(OSError):
            self._folder.rmdir()
        return True

    def _awaited(self) -> str:
        who = "another process"
        with ignoring(OSError, ValueError, LookupError, TypeError):
            owner = json.loads((self._folder / self._owners[0]).read_bytes())
            who = excerpt(f"{owner['user']} on {owner['host']} (process {owner['pid']})")
        return f"{who}, who is {self._work}"

    def _is_gone(self, name: str) -> bool:
        if is_alive(name) is False:
            return True
        beat, now = modified_ns(self._folder / name), time.monotonic()
        if name not in self._seen or self._seen[name][0] != beat:
            self._seen[name] = beat, now
        return now - self._seen[name][1] > STALE_SECONDS
