"""Timing a command in a home of its own."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sifman.base.files import remove_tree
from tests.lab.tools import APPTAINER, TOOLS

SIFMAN = [sys.executable, "-m", "sifman"]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak resident memory of the largest process."""


@contextmanager
def empty_home():
    home = Path(tempfile.mkdtemp(prefix="sifman-bench-", dir="/var/tmp"))
    try:
        yield home
    finally:
        remove_tree(home)


def environment(home):
    path = f"{TOOLS / APPTAINER / 'bin'}:/usr/bin:/bin"
    folders = dict.fromkeys(("HOME", "TMPDIR", "APPTAINER_CACHEDIR"), str(home))
    return {"PATH": path, "SIFMAN_SITE_CONFIG": os.devnull, **folders}


def measure(command, home):
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, env=environment(home), cwd=home, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        assert status == 0, log.read().decode(errors="replace")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def median_seconds(command, home, times=15):
    measure(command, home)
    return statistics.median(measure(command, home).seconds for _ in range(times))
