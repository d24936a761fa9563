"""Names that tell which process made a file, so that others can tell when it has died."""

from __future__ import annotations

import functools
import hashlib
import os
import pwd
import re
from pathlib import Path

from sifman.base.log import ignoring

_NAME = r"(?:\.sifman-)?([0-9a-f]{12})-([0-9]{1,9})-([0-9]+)-[0-9a-f]{12}"


def owner_token(prefix: str = "", *, pid: int | None = None) -> str:
    """Return a unique name that tells which process made it: PREFIX, then MACHINE-PID-START-RANDOM."""
    pid = pid or os.getpid()
    return f"{prefix}{_machine()}-{pid}-{_status(pid)[1] or 0}-{os.urandom(6).hex()}"


def is_owner_token(name: str) -> bool:
    return re.fullmatch(_NAME, name) is not None


def is_alive(name: str) -> bool | None:
    """Whether the process behind a private name still runs. None if it is on another machine."""
    found = re.fullmatch(_NAME, name)
    if not found or found[1] != _machine():
        return None
    try:
        os.kill(int(found[2]), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    state, start = _status(int(found[2]))
    return state not in ("Z", "X") and start in (None, found[3])  # else the number has gone to another process


def processes() -> dict[int, dict[str, str]]:
    """The status of each one that can be seen."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with ignoring(OSError):
            text = Path("/proc", name, "status").read_text(errors="replace")
            found[int(name)] = dict(re.findall(r"(?m)^(\w+):\s*(.*)$", text))
    return {number: status for number, status in found.items() if status}


def user_name(uid: int | None = None) -> str:
    uid = os.getuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@functools.cache
def _machine() -> str:
    """Process numbers hold within one boot and one namespace. Host names tell neither."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes() + os.readlink(b"/proc/self/ns/pid")
    except OSError:
        identity = os.urandom(16)
    return hashlib.sha256(identity).hexdigest()[:12]


def _status(pid: int) -> tuple[str | None, str | None]:
    """State and start time. Many clusters hide other users' processes."""
    with ignoring(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    return None, None
