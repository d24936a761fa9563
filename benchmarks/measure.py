"""Timing a command as an ordinary user, in a home of its own. Under root, that user is one of the lab's."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sifman.base.files import remove_tree
from tests.lab import installation
from tests.lab.people import FUSE, account
from tests.lab.tools import APPTAINER, TOOLS

_CLONE_NEWNS = 0x20000


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak resident memory of the largest process."""
    disk: float
    """The most megabytes that were in use at once, beyond what was before."""


@contextmanager
def empty_home():
    home = Path(tempfile.mkdtemp(prefix="sifman-bench-", dir="/var/tmp"))
    os.chown(home, account().pw_uid, account().pw_gid)
    try:
        yield home
    finally:
        remove_tree(home)


@contextmanager
def installed_sifman():
    """As users have it: a wheel in a virtual environment of the system's Python."""
    if os.geteuid() == 0:
        _open_fuse_to_users()
    with empty_home() as folder:
        yield installation.install(installation.build(folder)[1], folder / "venv")


def _open_fuse_to_users():
    """Move this process to a mount namespace in which /dev/fuse has the mode that it has on a cluster."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sh", "-c", f'mount --make-rslave / && {FUSE} && umount "$0"', folder, "666"], check=True)


def start(command, home, **options):
    """Start a command as the ordinary user."""
    if os.geteuid() == 0:
        options = {"user": account().pw_uid, "group": account().pw_gid, "extra_groups": [], **options}
    return subprocess.Popen(command, **{"env": environment(home), "cwd": home, **options})


def environment(home):
    path = f"{TOOLS / APPTAINER / 'bin'}:/usr/bin:/bin"
    folders = dict.fromkeys(("HOME", "TMPDIR", "APPTAINER_CACHEDIR"), str(home))
    kept = {name: value for name, value in os.environ.items() if name == "OPENSSL_ia32cap"}  # can hide SHA instructions
    return {"PATH": path, "SIFMAN_SITE_CONFIG": os.devnull, **folders, **kept}


def measure(command, home):
    with tempfile.TemporaryFile() as log:
        began, used, ended = time.perf_counter(), [shutil.disk_usage(home).used], threading.Event()

        def watch():
            while not ended.wait(0.1):
                used.append(shutil.disk_usage(home).used)

        process = start(command, home, stdout=log, stderr=log)
        threading.Thread(target=watch).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        ended.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        assert status == 0, log.read().decode(errors="replace")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, (max(used) - used[0]) / 1e6)


def read_into_memory(file):
    """A kernel may drop idle files from memory, and the comparison is not about the disk."""
    with open(file, "rb") as data:
        while data.read(1 << 20):
            pass


def cold(command, times=3, before=None):
    """The median run, each in an empty home, and the megabytes of its SIF."""
    costs = []
    for _ in range(times):
        with empty_home() as home:
            if before:
                measure(before, home)
            os.sync()
            costs.append(measure(command, home))
            size = max(path.stat().st_size for path in home.rglob("*.sif")) / 1e6
    return sorted(costs)[len(costs) // 2], size


def show(label, cost, size):
    usage = f"{cost.cpu_seconds:.1f} CPU s, {cost.megabytes:.0f} MB of memory, {cost.disk:.0f} MB of disk"
    print(f"{label}: {cost.seconds:.1f} s, {usage}, SIF {size:.0f} MB", flush=True)
