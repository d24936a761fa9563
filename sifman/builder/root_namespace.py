"""Runs a command in a new user namespace, in which a root that lacks capabilities has them all.

    python root_namespace.py COMMAND...

Each user and group keeps its id, so package managers can change the owners of files. `unshare` maps more than one id
only through `newuidmap` and a range in /etc/subuid, which a container for CI does not have.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_NEW_USER_NAMESPACE = 0x10000000
_MOST_IDS = 2**32 - 2
"""One fewer than there are. The runtime takes a namespace that maps all ids for the machine's own."""


def identity_map(own_map: str) -> str:
    """Return the text of a uid_map or gid_map that keeps each id of a namespace whose map is `own_map`."""
    ranges = (line.split() for line in own_map.splitlines())
    return "".join(f"{first} {first} {min(int(count), _MOST_IDS)}\n" for first, _, count in ranges)


def map_ids(process: Path) -> None:
    """Write the maps of a process in a new namespace. Without the right to set ids, only root's own is mapped."""
    for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        try:
            (process / name).write_text(identity_map(Path("/proc/self", name).read_text()))
        except PermissionError:
            (process / "setgroups").write_text("deny")
            (process / name).write_text(f"0 {own_id} 1\n")


def enter_namespace() -> None:
    """Move this process into a new user namespace. A child writes its maps, which must be done from outside."""
    process = Path("/proc/self").resolve()
    reading_end, writing_end = os.pipe()
    child = os.fork()
    if not child:
        os.close(writing_end)
        status = 0
        try:
            if os.read(reading_end, 1):
                map_ids(process)
        except OSError as error:
            status = error.errno or 1
        os._exit(status)
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER_NAMESPACE):
        error_number = ctypes.get_errno()
    else:
        os.write(writing_end, b"\n")
        error_number = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if error_number:
        raise OSError(error_number, os.strerror(error_number))


def main(command: Sequence[str]) -> None:
    """Enter the namespace, and become the command, with mounts of its own."""
    try:
        enter_namespace()
    except OSError as error:
        cause = "the sysctl user.max_user_namespaces is too low" if error.errno == errno.ENOSPC else error.strerror
        raise SystemExit(f"root lacks capabilities here, and cannot make a user namespace instead: {cause}") from error
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp("unshare", ["unshare", "--mount", *command])


if __name__ == "__main__":
    main(sys.argv[1:])
