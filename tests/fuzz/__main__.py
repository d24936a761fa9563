"""python -m tests.fuzz SECONDS [TARGET]..."""

import itertools
import os
import sys
import tempfile
import time

from tests.fuzz.mutation import findings
from tests.fuzz.targets import TARGETS


def fuzz(name, seconds):
    end, numbers = time.monotonic() + seconds, itertools.count()
    with tempfile.TemporaryDirectory() as home:
        os.environ.clear()
        os.environ.update(HOME=home, SIFMAN_OFFLINE="1", SIFMAN_SITE_CONFIG=os.devnull)
        os.chdir(home)
        crashes = list(findings(TARGETS[name], itertools.takewhile(lambda _: time.monotonic() < end, numbers)))
    print(f"{name}: {next(numbers):,} cases", *crashes, sep="\n  ", flush=True)
    return len(crashes)


sys.exit(bool(sum(fuzz(name, float(sys.argv[1])) for name in sys.argv[2:] or TARGETS)))
