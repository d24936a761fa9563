"""Leaving a record of a start for the site: in its usage folder, in the system log, or both.

A detached process does the writing, so that no fault of either place can reach the start. The folder holds

    UID/DAY.HASH    one user's starts of one kind on one day

Such a file begins with JSON that describes the kind, and each start adds one newline. So a start costs one byte, and
writers on many nodes need no lock: at worst, NFS loses one of two newlines that are added at the same moment.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would load `enum`
import _socket
import marshal
import os
import stat
import sys
import time
from _blake2 import blake2b

from sifman._launcher.files import is_private, link_target
from sifman._launcher.record import records_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LARGEST_FILE_BYTES = 1_000_000
"""The size at which a file stops counting starts."""
LOG_BATCH = 100
"""After this many starts of one kind on one node and day, one line of the system log stands for this many more."""

_LOG_SOCKET = "/dev/log"
_LOG_PRIORITY = 14  # user.info
_WRITER_SECONDS = 30
_STUCK_SECONDS = 2


class Usage:
    """What a start tells the site, and where."""

    def __init__(self, *, kind: str, folder: str | None, to_log: bool, spare_link: str) -> None:
        self.kind = kind
        """The image, the module and whether the start is in a job, as one line of JSON."""
        self.folder = folder
        self.to_log = to_log
        self.spare_link = spare_link
        """A link by which the user finds their own part of the folder, if somebody else has taken its usual name."""

    def to_bytes(self) -> bytes:
        """Return the form in which `leave_record` takes it."""
        return marshal.dumps(vars(self))


def leave_record(usage: bytes) -> None:
    """Have a start recorded by a process that is not this one's child. Nothing waits for it, and it never fails."""
    try:
        child = os.fork()
        if child == 0:
            try:
                if os.fork() == 0:
                    _detach()
                    _write(Usage(**marshal.loads(usage)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    except OSError:  # the user may have no more processes; or the caller ignores SIGCHLD, so the child has vanished
        pass


def main() -> None:
    """Record the start that standard input describes, for a caller that must not be forked."""
    leave_record(sys.stdin.buffer.read())


def _detach() -> None:
    """Let go of all that the caller may wait for, and make sure that this process ends."""
    os.setsid()
    os.chdir("/")
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        os.closerange(descriptor, descriptor + 1)  # unlike `close`, it accepts the listing's own, which is gone
    os.umask(0)  # noqa: TID251  (a chmod would cost a folder its setgid bit)
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    _signal.alarm(_WRITER_SECONDS)


def _write(usage: Usage) -> None:
    day = time.strftime("%Y-%m-%d", time.gmtime())
    name = f"{day}.{blake2b(usage.kind.encode(), digest_size=8).hexdigest()}"
    if usage.to_log:
        _attempt(lambda: _tell_log(usage.kind, day, name))
    if folder := usage.folder:
        _unless_stuck(folder, lambda: _count_in_folder(folder, name, usage))


def _attempt(action: Callable[[], object]) -> None:
    try:  # noqa: SIM105  (`contextlib` is slow to load)
        action()
    except OSError:
        pass


# The usage folder.


def _count_in_folder(folder: str, name: str, usage: Usage) -> None:
    # Without the setgid bit, the files would get the user's own group, in which other users may be.
    allowed_bits = 0o770 if os.stat(folder).st_mode & stat.S_ISGID else 0o700
    own_folder = _own_folder(folder, allowed_bits, usage.spare_link)
    _count(f"{own_folder}/{name}", usage.kind, 0o640 & allowed_bits)


def _own_folder(folder: str, mode: int, spare_link: str) -> str:
    """Return this user's part of the usage folder, after making it if need be."""
    usual = f"{folder}/{os.getuid()}"
    if _make_own(usual, mode):
        return usual
    spare = link_target(spare_link)
    if spare and os.path.dirname(spare) == folder and _make_own(spare, mode):
        return spare
    new = f"{usual}.{os.urandom(8).hex()}"
    if not _make_own(new, mode):
        os.rmdir(new)
        raise PermissionError("the file system gives this user's files another owner, as NFS does with root's")
    _attempt(lambda: os.makedirs(os.path.dirname(spare_link), 0o700))
    _attempt(lambda: os.unlink(spare_link))
    _attempt(lambda: os.symlink(new, spare_link))
    return new


def _make_own(path: str, mode: int) -> bool:
    """Make a folder unless the name is taken, and return whether it now is a folder of this user's."""
    if not os.path.lexists(path):
        _attempt(lambda: os.mkdir(path, mode))
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()


def _count(path: str, first_line: str, mode: int) -> int:
    """Add a start to a file, and return the file's size with it. A full file stays as it is, and gives 0."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, mode)
    try:
        size = os.fstat(descriptor).st_size
        if size >= LARGEST_FILE_BYTES:
            return 0
        os.write(descriptor, b"\n" if size else f"{first_line}\n".encode())
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def _unless_stuck(folder: str, write: Callable[[], None]) -> None:
    """Write, unless an earlier writer on this node hangs in the folder. They would use up the user's processes.

    One writer at a time has the lock of a file on the node, and the file is not empty while that one is at work.
    """
    try:
        name = f"writer.{blake2b(os.fsencode(folder), digest_size=8).hexdigest()}"
        watch = os.open(f"{_node_folder()}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError:
        write()
        return
    try:
        os.lockf(watch, os.F_TLOCK, 0)
    except OSError:
        status = os.fstat(watch)
        if not status.st_size or time.time() - status.st_mtime < _STUCK_SECONDS:
            write()
        return
    os.ftruncate(watch, 1)
    os.utime(watch)
    try:
        write()
    finally:
        os.ftruncate(watch, 0)


# The system log.


def _tell_log(kind: str, day: str, name: str) -> None:
    """Send a line, unless a later one will count this start. A full socket loses the line."""
    try:
        number = _number_on_node(day, name)
    except OSError:
        number = 1
    if number == 0 or (number > LOG_BATCH and number % LOG_BATCH):
        return
    starts = LOG_BATCH if number > LOG_BATCH else 1
    line = f"<{_LOG_PRIORITY}>sifman: usage day={day} uid={os.getuid()} starts={starts} {kind}"
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    connection.sendto(line.encode(), _socket.MSG_DONTWAIT, _LOG_SOCKET)


def _number_on_node(day: str, name: str) -> int:
    """Count a start on this node, and return its number among today's of its kind. Earlier days are forgotten."""
    folder = _node_folder()
    number = _count(f"{folder}/{name}", "", 0o600)
    if number == 1:
        for entry in os.listdir(folder):
            if entry < day:
                os.unlink(f"{folder}/{entry}")
    return number


def _node_folder() -> str:
    """Return the private folder in which this user's writers on the node keep notes, after making it if need be."""
    parent = os.path.dirname(records_folder())
    _attempt(lambda: os.mkdir(parent, 0o700))
    if not is_private(parent):
        raise PermissionError(f"{parent} is not private")
    os.makedirs(f"{parent}/usage", 0o700, exist_ok=True)
    return f"{parent}/usage"
