"""Leases, by which a process tells others on any node: "I am at work on this, wait for me".

A lease only saves work. If it cannot be made, or cannot be had in time, the caller goes on without it.

flock is of no use here, because it can succeed for everybody on Lustre and GPFS. So a lease is a folder with one file,
whose name is its owner's token. A rename puts the folder in place, and fails while the folder there has a file.
To break a lease is to unlink that one file, so of many who find its owner dead, none can break the next owner's.

The owner keeps touching the file: that is its heartbeat. No clock is compared with another. A lease is stale when its
heartbeat has not changed for some time while a waiter watched.
"""

from __future__ import annotations

import errno
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sifman._launcher.files import refresh
from sifman.base.client_cache import modified_ns
from sifman.base.files import discard_dead_drafts, discard_tree, set_mode, sha256_hex
from sifman.base.log import ignoring, logger
from sifman.base.process_id import is_alive, owner_token, user_name
from sifman.base.text import excerpt
from sifman.base.threads import start_thread
from sifman.base.waiting import Wait

HEARTBEAT_SECONDS = 1.0
"""The time between two heartbeats."""
STALE_SECONDS = 30.0
"""How long a heartbeat must stand still before a waiter breaks the lease."""
SHORT_WORK_SECONDS = 600.0
"""How long to wait for somebody who changes a few small files."""
LONG_WORK_SECONDS = 6 * 3600.0
"""How long to wait for somebody who downloads or builds an image."""

_MOST_REFUSALS = 10
"""How many times in a row a free lease may fail to be placed, before the file system is taken to be the cause."""
_FILE_LEASE_PREFIX = ".sifman-claim-"
"""Every release of sifman must use the same name, or they would not wait for each other."""


@contextmanager
def lease(
    folder: Path,
    activity: str,
    *,
    drafts: Path,
    seconds: float,
    until: Callable[[], object] = lambda: None,
) -> Iterator[None]:
    """Hold the lease `folder` during the block, after waiting for it for `seconds` at most.

    The wait also ends, without the lease, as soon as `until` returns something true: another has done the work.
    `activity` ends the note "waiting for X, who is ...". The lease is prepared in `drafts`, on the same file system.
    """
    token = owner_token()
    draft = drafts / f".sifman-{token}"
    logger.debug("asking for the lease %s, for %s", folder, activity)
    try:
        try:
            _acquire(_Waiter(folder, activity, seconds), draft, token, until)
        except OSError as error:
            logger.debug("going on without the lease %s, which the file system refuses: %s", folder, error)
        # A network file system may report a rename as failed although it took place, so act as the owner in any case.
        with heartbeat(folder / token):
            yield
    finally:
        discard_tree(draft)
        _release(folder, token)


@contextmanager
def changing(path: Path, *, seconds: float = SHORT_WORK_SECONDS) -> Iterator[None]:
    """Take turns with others who read `path`, change it and write it back. The lease lies hidden beside it."""
    folder = path.with_name(_FILE_LEASE_PREFIX + sha256_hex(path.name)[:16])
    discard_dead_drafts(path.parent)
    with lease(folder, f"changing {path}", drafts=path.parent, seconds=seconds):
        refresh(path)
        yield


def is_leased(folder: Path) -> bool:
    """Return at once whether anybody has the lease. One from another node counts until it is cleared as a leftover."""
    with ignoring(OSError):
        return not _Waiter(folder, activity="", seconds=0).is_free()
    return False


def await_release(folder: Path, activity: str) -> None:
    """Wait until nobody has the lease, without taking it. `activity` ends the note "waiting for X, who is ..."."""
    waiter = _Waiter(folder, activity, SHORT_WORK_SECONDS)
    with ignoring(OSError):
        while not waiter.is_free():
            if not waiter.pause():
                return
        if waiter.has_paused:
            logger.debug("the lease %s is free after %.3f s", folder, waiter.waited)


@contextmanager
def heartbeat(path: Path) -> Iterator[None]:
    """Keep touching `path` during the block, so that other nodes see that this process lives.

    Without a thread to spare there is no heartbeat, and others may take over.
    """
    stop = threading.Event()

    def beat() -> None:
        last_errno = None
        while not stop.wait(HEARTBEAT_SECONDS):
            try:
                os.utime(path)
            except OSError as error:
                if error.errno != last_errno:
                    logger.debug("the heartbeat fails: %s", error)
                last_errno = error.errno

    start_thread(beat)
    try:
        yield
    finally:
        stop.set()


def _acquire(waiter: _Waiter, draft: Path, token: str, until: Callable[[], object]) -> None:
    """Return when the lease is ours, is no longer needed, or is given up."""
    folder = waiter.folder
    refusals = 0
    while not until():
        was_free = waiter.is_free()
        if was_free and _place(draft, folder, token):
            logger.debug("took the lease %s after %.3f s, as %s", folder, waiter.waited, token)
            return
        # If it is still free, then no rival has won it, and the file system is to blame.
        refusals = refusals + 1 if was_free and waiter.is_free() else 0
        if refusals == _MOST_REFUSALS:
            logger.warning("the file system refuses the lease %s, so sifman goes on without it", folder)
            return
        if not waiter.pause():
            return
    logger.debug("the lease %s is not needed after %.3f s: the work is done", folder, waiter.waited)


def _place(draft: Path, folder: Path, token: str) -> bool:
    """Try once to rename our draft to the lease's folder, and return whether that made the lease ours."""
    if not draft.exists():
        mode = folder.parent.stat().st_mode & 0o2775 | 0o700  # whoever can write there must be able to break it
        draft.mkdir(0o700)
        set_mode(draft, mode)
        owner = {"user": user_name(), "host": os.uname().nodename, "pid": os.getpid()}
        (draft / token).write_text(json.dumps(owner), encoding="utf-8")
        set_mode(draft / token, mode & 0o664)
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        logger.debug("the lease %s looked free, but the rename failed: %s", folder, error)
    return not draft.exists()


def _release(folder: Path, token: str) -> None:
    try:
        (folder / token).unlink()
    except FileNotFoundError:
        logger.debug("the lease %s is not ours to release: it was never taken, or another has broken it", folder)
        return
    except OSError as error:
        logger.debug("cannot release the lease %s: %s", folder, error)
        return
    with suppress(OSError):  # the next owner may be there already
        folder.rmdir()
    logger.debug("released the lease %s", folder)


class _Waiter:
    """Watches one lease for `seconds` at most, and breaks it if its owner is gone."""

    def __init__(self, folder: Path, activity: str, seconds: float) -> None:
        self.folder = folder
        self.has_paused = False
        self._activity = activity
        self._wait = Wait(seconds)
        self._tokens: list[str] = []
        """The files in the folder at the last look."""
        self._logged_tokens: list[str] = []
        self._heartbeats: dict[str, tuple[int | None, float]] = {}
        """Each owner's latest heartbeat, and when we first saw that by our own clock."""

    @property
    def waited(self) -> float:
        """The seconds since the watch began."""
        return self._wait.elapsed

    def pause(self) -> bool:
        """Sleep a little, and return whether to go on waiting."""
        self.has_paused = True
        if self._tokens and self._tokens != self._logged_tokens:
            logger.debug("waiting for the lease %s, which %s has", self.folder, self._describe_owner(self._tokens[0]))
            self._logged_tokens = self._tokens
        if self._wait.pause(self._describe_awaited):
            return True
        logger.debug("gave up the lease %s after %.3f s", self.folder, self.waited)
        logger.warning("stopped waiting for %s", self._describe_awaited())
        return False

    def is_free(self) -> bool:
        """Return whether nobody has the lease, after breaking that of an owner who is gone."""
        refresh(self.folder)
        try:
            self._tokens = os.listdir(self.folder)
        except FileNotFoundError:
            return True
        is_held = False
        for token in self._tokens:
            if reason := self._why_gone(token):
                logger.debug("breaking the lease %s of %s: %s", self.folder, self._describe_owner(token), reason)
                (self.folder / token).unlink(missing_ok=True)
            else:
                is_held = True
        if is_held:
            return False
        # On BeeGFS a rename replaces no folder, not even an empty one. This fails if the next owner is there already.
        with suppress(OSError):
            self.folder.rmdir()
        return True

    def _why_gone(self, token: str) -> str | None:
        """Return why an owner counts as dead, or None if it may still be at work."""
        if is_alive(token) is False:
            return "its process has ended"
        beat, now = modified_ns(self.folder / token), time.monotonic()
        if token not in self._heartbeats or self._heartbeats[token][0] != beat:
            self._heartbeats[token] = beat, now
        _, first_seen = self._heartbeats[token]
        if now - first_seen <= STALE_SECONDS:
            return None
        state = "been unreadable" if beat is None else "stood still"
        return f"its heartbeat has {state} for {now - first_seen:.0f} s"

    def _describe_awaited(self) -> str:
        owner = self._describe_owner(self._tokens[0]) if self._tokens else "another process"
        return f"{owner}, who is {self._activity}"

    def _describe_owner(self, token: str) -> str:
        with ignoring(OSError, ValueError, LookupError, TypeError):
            owner = json.loads((self.folder / token).read_bytes())
            return excerpt(f"{owner['user']} on {owner['host']} (process {owner['pid']})")
        return "another process"
