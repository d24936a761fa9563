"""The keepers of shared mounts that a test has started. They are told from others by the folder of their image."""

import os
import signal
from contextlib import suppress
from pathlib import Path


def keepers_below(folder):
    """The process IDs of the keepers whose image lies below a folder."""
    return _processes(lambda pid: b"mount_keeper" in (words := _words(pid)) and os.fsencode(f"\0{folder}/") in words)


def helpers_below(folder):
    """The process IDs of the FUSE helpers that have an image below a folder open."""

    def serves(pid):
        if b"squashfuse" not in _words(pid).partition(b"\0")[0]:
            return False
        return any(os.readlink(link).startswith(f"{folder}/") for link in Path(f"/proc/{pid}/fd").iterdir())

    return _processes(serves)


def end_keepers_below(folder):
    for pid in keepers_below(folder):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _words(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def _processes(is_wanted):
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):  # it has ended meanwhile
            if is_wanted(pid):
                found.append(pid)
    return found
