"""The limits that login nodes put on each user's processes and memory."""

from __future__ import annotations

import errno
import resource
from pathlib import Path

EXHAUSTED = (errno.EAGAIN, errno.ENOMEM)
"""The errors of a call that one of these limits has stopped."""

_COLUMN_IN_STATM = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}
"""For each limit on memory, the column of /proc/self/statm that has the pages in use."""
_SHELL_FLAGS = (("-v", resource.RLIMIT_AS, 1024), ("-d", resource.RLIMIT_DATA, 1024), ("-u", resource.RLIMIT_NPROC, 1))
"""The flag of the shell's `ulimit` for each limit, and the unit in which the shell shows it."""


def spare_address_space() -> int | None:
    """Return how many more bytes this process may map under `ulimit -v` and `-d`, or None if neither is set."""
    spare_bytes = []
    for kind, column in _COLUMN_IN_STATM.items():
        limit = _soft_limit(kind)
        if limit is not None:
            used_pages = int(Path("/proc/self/statm").read_bytes().split()[column])
            spare_bytes.append(limit - used_pages * resource.getpagesize())
    return min(spare_bytes, default=None)


def remedy_for_limits() -> str:
    """Return what to try when memory or processes run out, with the limits in force as the shell shows them."""
    in_force = []
    for flag, kind, unit in _SHELL_FLAGS:
        limit = _soft_limit(kind)
        if limit is not None:
            in_force.append(f"ulimit {flag} is {limit // unit}")
    remedy = "the same command inside a job"
    return f"{remedy}; here {', and '.join(in_force)}" if in_force else remedy


def _soft_limit(kind: int) -> int | None:
    limit, _ = resource.getrlimit(kind)
    return None if limit == resource.RLIM_INFINITY else limit
