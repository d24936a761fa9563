"""`import tensorflow` in the reference image: for the first time, again, and in four ranks at once."""

import re
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks import reference_image
from benchmarks.measure import empty_home, installed_sifman, measure, read_into_memory, start
from benchmarks.turns import forget_starts, medians_in_turns
from tests.lab.registry import distribution

IMPORT = ["python3", "-c", "import tensorflow"]
RANKS = 4
_IMPORT_AND_WAIT = ["python3", "-c", "import tensorflow, sys; print(flush=True); sys.stdin.read()"]


def used_megabytes():
    """The memory of all processes together with the page cache, which a job's limit counts too."""
    sizes = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
    return (int(sizes["AnonPages"]) + int(sizes["Cached"])) * 1024 / 1e6


def ranks_at_once(launch, home):
    """Return the seconds until all ranks have imported, and the megabytes that they then take."""
    began, before = time.perf_counter(), used_megabytes()
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    ranks = [start([*launch, *_IMPORT_AND_WAIT], home, **streams) for _ in range(RANKS)]
    assert [rank.stdout.readline() for rank in ranks] == [b"\n"] * RANKS
    seconds, megabytes = time.perf_counter() - began, used_megabytes() - before
    for rank in ranks:
        rank.communicate()
    return seconds, megabytes


def report(title, measurements, times):
    medians = medians_in_turns(measurements, times)
    peers = next(iter(medians.values()))
    for label, seconds in medians.items():
        print(f"{title}, {label}: {seconds:.1f} s, {peers / seconds:.2f} times as fast", flush=True)


def compare(sifman, name, home):
    """`home` holds the image twice: in its store, and as Apptainer's a.sif."""
    (stored,) = home.glob(".local/share/sifman/images/*/image.sif")
    apptainer, run = ["apptainer", "-q", "exec", "a.sif"], [sifman, "run", name]
    memory = {"Apptainer": [], "sifman": []}

    def from_cold(file):
        forget_starts(sifman, home)
        read_into_memory(file)

    def first(launch, file):
        from_cold(file)
        return measure([*launch, *IMPORT], home).seconds

    def ranks(label, launch, file):
        from_cold(file)
        seconds, megabytes = ranks_at_once(launch, home)
        memory[label].append(megabytes)
        return seconds

    one_import = {
        "Apptainer": lambda _: first(apptainer, home / "a.sif"),
        "sifman, the first time": lambda _: first(run, stored),
        "sifman, the second time": lambda _: measure([*run, *IMPORT], home).seconds,
        "sifman without a shared mount": lambda _: first(["env", "SIFMAN_SHARED_MOUNT=false", *run], stored),
    }
    report("one import", one_import, 5)
    many = {
        "Apptainer": lambda _: ranks("Apptainer", apptainer, home / "a.sif"),
        "sifman": lambda _: ranks("sifman", run, stored),
    }
    report(f"{RANKS} ranks from cold", many, 3)
    for label, megabytes in memory.items():
        print(f"{RANKS} ranks from cold, {label}: {statistics.median(megabytes[1:]):.0f} MB of memory")
    from_a_stage = {
        "Apptainer": lambda _: measure([*apptainer, *IMPORT], home).seconds,
        "sifman --stage": lambda _: measure([sifman, "run", "--stage", name, *IMPORT], home).seconds,
    }
    report("one import", from_a_stage, 3)
    forget_starts(sifman, home)


def main():
    with installed_sifman() as sifman, empty_home() as home:
        with empty_home() as folder, distribution(folder) as registry:
            name = reference_image.push(registry, "layers", reference_image.layers())
            measure([sifman, "pull", name], home)
            measure(["apptainer", "pull", "--disable-cache", "--no-https", "a.sif", f"docker://{name}"], home)
        compare(sifman, name, home)


if __name__ == "__main__":
    main()
