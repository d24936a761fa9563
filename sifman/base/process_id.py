"""Owner tokens: file names that tell which process made a file, so that others can tell when it has died."""

from __future__ import annotations

import functools
import hashlib
import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from sifman.base.log import logger

_TOKEN = r"(?:\.sifman-)?(?P<node>[0-9a-f]{12})-(?P<pid>[0-9]{1,9})-(?P<start>[0-9]+)-[0-9a-f]{12}"
_DEAD_STATES = ("Z", "X")
# The fields of /proc/PID/stat, counted from the one after the program's name.
_STATE_FIELD = 0
_START_TIME_FIELD = 19


def owner_token(prefix: str = "", *, pid: int | None = None) -> str:
    """Return a unique name that tells which process made it: PREFIX, then NODE-PID-START-RANDOM."""
    pid = pid or os.getpid()
    _, start_time = _state_and_start_time(pid)
    return f"{prefix}{_node_id()}-{pid}-{start_time or 0}-{os.urandom(6).hex()}"


def is_owner_token(name: str) -> bool:
    """Return whether a name is an owner token, either bare or with the prefix of sifman's hidden files."""
    return re.fullmatch(_TOKEN, name) is not None


def is_alive(token: str) -> bool | None:
    """Return whether the process behind an owner token still runs, or None if this node cannot tell.

    It cannot tell if the process is on another node, or if the name is no owner token.
    """
    match = re.fullmatch(_TOKEN, token)
    if not match or match["node"] != _node_id():
        return None
    pid = int(match["pid"])
    try:
        with suppress(PermissionError):  # the process exists, and is another user's
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    state, start_time = _state_and_start_time(pid)
    is_pid_reused = start_time is not None and start_time != match["start"]
    return state not in _DEAD_STATES and not is_pid_reused


def processes() -> dict[int, dict[str, str]]:
    """Return the fields of /proc/PID/status for each process that this user can see, keyed by its PID."""
    statuses = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has ended meanwhile, or is hidden
            text = Path("/proc", name, "status").read_text(encoding="utf-8", errors="replace")
            if status := dict(re.findall(r"(?m)^(\w+):\s*(.*)$", text)):
                statuses[int(name)] = status
    return statuses


def user_name(uid: int | None = None) -> str:
    """Return the name of an account, by default this process's. An account without a name is shown by its number."""
    uid = os.getuid() if uid is None else uid
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


@functools.cache
def _node_id() -> str:
    """Return an ID for this boot and PID namespace. PIDs hold only within those, and a host name tells neither."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes() + os.readlink(b"/proc/self/ns/pid")
    except OSError as error:
        logger.debug("cannot identify this node, so every other process counts as one on another node: %s", error)
        identity = os.urandom(16)
    return hashlib.sha256(identity).hexdigest()[:12]


def _state_and_start_time(pid: int) -> tuple[str | None, str | None]:
    """Return a process's state and start time, or None for both: many clusters hide other users' processes."""
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[_STATE_FIELD], fields[_START_TIME_FIELD]
    return None, None
