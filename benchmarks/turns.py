"""Comparing starts: measurements that take turns, and a node that has forgotten the earlier ones."""

import shutil
import statistics
import time

from benchmarks.measure import measure
from tests.lab.keepers import helpers_below
from tests.lab.people import account, wait_for


def medians_in_turns(measurements, times):
    """Return the median of each function's results. Each gets the number of the round, and the first only warms up.

    They take turns, so that a slow spell of the machine hits all alike.
    """
    rounds = [[take(turn) for take in measurements.values()] for turn in range(times + 1)]
    return dict(zip(measurements, map(statistics.median, zip(*rounds[1:]))))


def forget_starts(sifman, home):
    """End the shared mounts of the images in a home, and remove the launcher's records."""
    measure([sifman, "stage", "--clean"], home)
    wait_for(lambda: not helpers_below(home))
    shutil.rmtree(f"/tmp/sifman-{account().pw_uid}/starts", ignore_errors=True)
    time.sleep(0.2)  # the kernel is still freeing the mount's pages
