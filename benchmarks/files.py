"""Reading each kind of file that people write, at a usual size and at ten times that size."""

import re
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

from sifman.base.text import format_size
from tests.lab.user_files import KINDS

TIMES = 3


def seconds_to_read(kind, file):
    re.purge()  # a real start has compiled none of a file's own patterns
    began = time.perf_counter()
    kind.read(file)
    return time.perf_counter() - began


def peak_bytes_to_read(kind, file):
    """The most memory that Python holds for the reading. Tracing slows it, so this is a run of its own."""
    tracemalloc.start()
    try:
        kind.read(file)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cost(kind, count, folder):
    """The median time and the peak memory, after a small reading that loads the modules."""
    kind.read(kind.save(folder, kind.sample(1)))
    file = kind.save(folder, kind.sample(count))
    seconds = statistics.median(seconds_to_read(kind, file) for _ in range(TIMES))
    memory = format_size(peak_bytes_to_read(kind, file))
    return f"{count:,} {kind.entries} ({format_size(file.stat().st_size)}) in {seconds * 1000:.1f} ms and {memory}"


def main():
    for title, kind in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            costs = [cost(kind, count, Path(folder)) for count in (kind.usual_count, 10 * kind.usual_count)]
        print(f"{title}: {'; '.join(costs)}", flush=True)


if __name__ == "__main__":
    main()
