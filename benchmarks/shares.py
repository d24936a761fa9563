"""Where all the cores' time goes in a pull and in an update, by `perf record -a`. Needs root and perf."""

import os
import re
import shutil
import statistics
import subprocess
from collections import Counter, defaultdict
from subprocess import DEVNULL

from benchmarks import reference_image
from benchmarks.measure import empty_home, installed_sifman, start
from benchmarks.pull import HIDING_SHA, preload, top_layer
from tests.lab.people import account
from tests.lab.registry import distribution

_RATE = 499
_PARTS = {
    "idle": r"^swapper ",
    "the registry": r"^(docker-)?registry ",
    "the kernel": r" \[kernel",
    "ISA-L": r"isal|igzip",
    "SHA-256": r"libcrypto",
    "Python": r" python3",
    "libc": r" libc\.",
}


def seconds_by_part(command, home):
    perf, data = shutil.which("perf"), home / "perf.data"
    os.sync()
    record = [perf, "record", "-qaBN", "-F", str(_RATE), "-e", "cpu-clock", "-o", data, "--"]
    # Only root may watch all cores. The command itself runs as the ordinary user.
    as_user = ["setpriv", f"--reuid={account().pw_uid}", f"--regid={account().pw_gid}", "--clear-groups"]
    assert start([*record, *as_user, *command], home, user=0, stdout=DEVNULL, stderr=DEVNULL).wait() == 0, command
    report = [perf, "report", "-i", data, "--stdio", "-qn", "--sort", "comm,dso", "--fields", "sample,comm,dso"]
    seconds = Counter()
    for line in filter(None, subprocess.run(report, check=True, capture_output=True, text=True).stdout.splitlines()):
        samples, *place = line.split()
        part = next((part for part, pattern in _PARTS.items() if re.search(pattern, " ".join(place))), "other")
        seconds[part] += int(samples) / _RATE
    return seconds


def show(label, rounds):
    print(f"{label}, as medians of {len(rounds)}, in seconds of one core:")
    for part, _ in sum(rounds, Counter()).most_common():
        each = [seconds[part] for seconds in rounds]
        print(f"  {part}: {statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})", flush=True)


def main():
    if not shutil.which("perf"):
        raise SystemExit("perf is not installed")
    layers, rounds = reference_image.layers(), defaultdict(list)
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        old = reference_image.push(registry, "old", layers)
        new = reference_image.push(registry, "new", [*layers, top_layer(folder, "new")])
        for _ in range(3):
            for remark, prefix in {"": [], ", SHA hidden": HIDING_SHA}.items():
                with empty_home() as home:
                    for label, name in {"A cold pull": old, "A new top layer": new}.items():
                        preload(registry)
                        rounds[label + remark].append(seconds_by_part([*prefix, sifman, "pull", name], home))
    for label, found in rounds.items():
        show(label, found)


if __name__ == "__main__":
    main()
