"""The limits that login nodes put on each user's processes and memory."""

from __future__ import annotations

import errno
import resource
from pathlib import Path

EXHAUSTED = (errno.EAGAIN, errno.ENOMEM)
"""The errors of a call that one of these limits has stopped."""
_COLUMN_IN_STATM = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}


def spare_address_space() -> int | None:
    """Return how many more bytes this process may map under `ulimit -v` and `-d`, or None if neither is set."""
    spare = []
    for kind, column in _COLUMN_IN_STATM.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            spare.append(limit - int(Path("/proc/self/statm").read_bytes().split()[column]) * resource.getpagesize())
    return min(spare, default=None)


def remedy_for_limits() -> str:
    """Return what to try when memory or processes run out, with the limits in force as the shell shows them."""
    limits = {"-v": (resource.RLIMIT_AS, 1024), "-d": (resource.RLIMIT_DATA, 1024), "-u": (resource.RLIMIT_NPROC, 1)}
    in_force = [
        f"ulimit {flag} is {limit // unit}"
        for flag, (kind, unit) in limits.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return "the same command inside a job" + (f"; here {', and '.join(in_force)}" if in_force else "")
