"""Reading the records that starts have left in the usage folder or in the system log.

Any user can put anything into either place. So what is no record is passed over, and nothing is read without a limit.
"""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from typing import BinaryIO

from sifman._launcher.usage import LARGEST_FILE_BYTES, LOG_BATCH
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.process_id import user_name
from sifman.base.text import format_list
from sifman.container.usage import LONGEST_NAME

_FOLDER_MODE = 0o3773
"""Users can add to the folder, but cannot list it or remove what is another's. What they add gets its group."""
_DAY = r"(?P<day>[0-9]{4}-[0-9]{2}-[0-9]{2})"
_FILE_NAME = re.compile(rf"{_DAY}\.[0-9a-f]{{16}}")
_LOG_LINE = re.compile(
    rf"\busage day={_DAY} uid=(?P<uid>[0-9]{{1,10}}) starts=(?P<starts>[0-9]{{1,9}}) (?P<kind>{{.*}})"
)
_LONGEST_LINE_BYTES = 1 << 16
_MOST_ENTRIES_OF_A_USER = 200_000
_CLOCK_SLACK = timedelta(days=1)


@dataclass(frozen=True)
class UsageRecord:
    """Some starts of one kind, by one user on one day."""

    day: date
    uid: int
    image: str
    digest: str | None
    module: str | None
    in_job: bool
    starts: int


def read_folder(folder: Path, first_day: date) -> Iterator[UsageRecord]:
    """Yield the records in a usage folder from a day on. A record's user is its file's owner, whatever it says."""
    with wrap_os_error(f"read the usage folder {folder}", when_unusable="as a member of the folder's group"):
        if not os.path.lexists(folder):
            raise SifmanError(
                f"the usage folder {folder} does not exist",
                f"install -d -m {_FOLDER_MODE:o} -g ADMINISTRATORS {shlex.quote(str(folder))}",
                code="no-such-file",
            )
        reader = _FolderReader(first_day)
        with os.scandir(folder) as entries:
            _warn_of_wrong_mode(folder)
            for entry in entries:
                yield from reader.records_below(entry)
    reader.warn_of_gaps()


def read_log(log: BinaryIO, first_day: date) -> Iterator[UsageRecord]:
    """Yield the records in the lines of a system log from a day on. They may be text, or journalctl's JSON."""
    while data := log.readline(_LONGEST_LINE_BYTES):
        if b"usage day=" not in data:
            continue
        with ignoring(SifmanError, ValueError):
            record = _record_in_line(data)
            if record and _is_in_period(record.day, first_day):
                yield record


class _FolderReader:
    """Reads the users' parts of a usage folder, and remembers whose records it had to leave out."""

    def __init__(self, first_day: date) -> None:
        self._first_day = first_day
        self._entries_by_user: Counter[int] = Counter()
        self._unreadable_users: set[int] = set()

    def records_below(self, part: os.DirEntry[str]) -> Iterator[UsageRecord]:
        """Yield the records in one entry of the usage folder, if that is a folder."""
        with ignoring(OSError):
            if not part.is_dir(follow_symlinks=False):
                return
            with self._opened(part.path, None, os.O_DIRECTORY) as folder, os.scandir(folder) as entries:
                uid = os.fstat(folder).st_uid
                for entry in entries:
                    self._entries_by_user[uid] += 1
                    if self._entries_by_user[uid] > _MOST_ENTRIES_OF_A_USER:
                        return
                    with ignoring(OSError, SifmanError, ValueError):
                        if record := self._record_in(entry, folder, uid):
                            yield record

    def warn_of_gaps(self) -> None:
        """Say whose records are missing from what has been read."""
        if self._unreadable_users:
            users = format_list(sorted(map(user_name, self._unreadable_users)))
            logger.warning("some records of %s are closed to you, and are left out", users)
        for uid, entries in self._entries_by_user.items():
            if entries > _MOST_ENTRIES_OF_A_USER:
                logger.warning("only %d of the files of %s were read", _MOST_ENTRIES_OF_A_USER, user_name(uid))

    def _record_in(self, entry: os.DirEntry[str], folder: int, uid: int) -> UsageRecord | None:
        named = _FILE_NAME.fullmatch(entry.name)
        if not named or not entry.is_file(follow_symlinks=False):
            return None
        day = date.fromisoformat(named["day"])
        if not _is_in_period(day, self._first_day):
            return None
        with self._opened(entry.name, folder) as file:
            status = os.fstat(file)
            is_too_large = status.st_size > LARGEST_FILE_BYTES + _LONGEST_LINE_BYTES
            if not stat.S_ISREG(status.st_mode) or status.st_uid != uid or is_too_large:
                return None
            head = os.read(file, _LONGEST_LINE_BYTES)
        # Writers who came at the same moment may each have written the JSON. Past the head there are only newlines.
        starts = head.count(b"\n") + max(status.st_size - len(head), 0)
        return _record(head.partition(b"\n")[0], day=day, uid=uid, starts=starts) if starts else None

    @contextmanager
    def _opened(self, path: str, folder: int | None, flags: int = 0) -> Iterator[int]:
        """Yield a descriptor for reading, without following a link or waiting for a pipe that was just put there."""
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=folder)
        except PermissionError:
            self._unreadable_users.add(os.lstat(path, dir_fd=folder).st_uid)
            raise
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _warn_of_wrong_mode(folder: Path) -> None:
    mode = folder.stat().st_mode
    if not mode & stat.S_IWOTH or not mode & stat.S_IXOTH:
        fault = "users cannot leave records in it"
    elif not mode & stat.S_ISVTX:
        fault = "users can move one another's records away"
    elif not mode & stat.S_ISGID:
        fault = "only root can read the records"
    else:
        return
    logger.warning("%s has mode %o, so %s; it should have %o", folder, stat.S_IMODE(mode), fault, _FOLDER_MODE)


def _record_in_line(data: bytes) -> UsageRecord | None:
    text, sender = data.decode(errors="replace"), ""
    if text.startswith("{"):
        entry = JsonObject.parse(data, "a line of the journal")
        text, sender = entry.get("MESSAGE", str), entry.get("_UID", str, "")  # the kernel vouches for _UID
    line = _LOG_LINE.search(text)
    if not line or not 0 < int(line["starts"]) <= LOG_BATCH:
        return None
    day, uid = date.fromisoformat(line["day"]), int(sender or line["uid"])
    return _record(line["kind"].encode(), day=day, uid=uid, starts=int(line["starts"]))


def _record(kind: bytes, *, day: date, uid: int, starts: int) -> UsageRecord:
    fields = JsonObject.parse(kind, "a record of usage")
    return UsageRecord(
        day=day,
        uid=uid,
        image=fields.get("image", str)[:LONGEST_NAME],
        digest=fields.get("digest", str, "")[:LONGEST_NAME] or None,
        module=fields.get("module", str, "")[:LONGEST_NAME] or None,
        in_job=fields.get("job", bool),
        starts=starts,
    )


def _is_in_period(day: date, first_day: date) -> bool:
    """Return whether a day counts. One in the future would make a module look used for ever."""
    return first_day <= day <= datetime.now(timezone.utc).date() + _CLOCK_SLACK
