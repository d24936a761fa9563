"""A first and a repeated start beside bare Apptainer, in a store of one image and of 2,000; and a long command line.

It also compares starts with and without a record of usage, and with and without a preset for MPI.
"""

import os
import subprocess
from dataclasses import replace

from benchmarks.measure import empty_home, installed_sifman, measure
from benchmarks.turns import forget_starts, medians_in_turns
from sifman.base.oci import digest_of
from sifman.store.records import HistoryEntry
from sifman.store.store import Store
from sifman.store.workspaces import workspace
from tests.lab import software
from tests.lab.images import Image
from tests.lab.mpi import installed_as_in_conda
from tests.lab.people import account
from tests.lab.registry import distribution
from tests.lab.tools import MPI, OTHER_MPICH

IMAGES = 2000
FILE_NAMES = 10_000
STARTS = 31


def fill(store, digest):
    """Copies of one image, each with a digest, a name and a use marker of its own."""
    first = store.image(digest)
    for number in range(1, IMAGES):
        record = replace(first.record, digest=digest_of(b"%d" % number))
        with workspace(store.disk) as work:
            os.link(first.path, work / "draft.sif")
            store.add(work / "draft.sif", record)
        store.point(f"nvcr.io/bench/image{number}:1", record.platform, HistoryEntry(record.digest, record.digest))
        store.mark_use(record.digest, "found")
    subprocess.run(["chown", "-R", f"{account().pw_uid}:{account().pw_gid}", store.root], check=True)


def report(title, measurements, times=STARTS):
    """Print each median, and how it compares with the first."""
    medians = medians_in_turns(measurements, times)
    peers = next(iter(medians.values()))
    for label, seconds in medians.items():
        print(f"{title}, {label}: {seconds * 1000:.0f} ms, {seconds / peers:.2f} times", flush=True)


def report_preset(sifman, registry, home):
    """The node's MPICH takes the place of another. What sifman has read of their libraries is kept in its cache."""
    name = registry.push("bench/mpich:1", Image(installed_as_in_conda(OTHER_MPICH)))
    draft = 'mkdir -p "$1" && PATH=$2:$PATH "$0" doctor --mpi > "$1/mpi.toml"'
    measure(["sh", "-c", draft, sifman, home / ".config/sifman/presets", MPI / "bin"], home)
    measure([sifman, "pull", name], home)

    def start(*flags, is_repeated=False):
        return lambda turn: (
            measure(["env", f"TURN={0 if is_repeated else turn}", sifman, "run", *flags, name, "true"], home).seconds
        )

    print(f"the very first start with a preset: {start('--with=mpi')(-1) * 1000:.0f} ms", flush=True)
    report("a start that is planned anew", {"without a preset": start(), "with one": start("--with=mpi")})
    repeated = {"without a preset": start(is_repeated=True), "with one": start("--with=mpi", is_repeated=True)}
    report("a repeated start", repeated)


def main():
    image = Image([software.busybox()], {"Env": ["CUDA_VERSION=12.2.0"]})
    with installed_sifman() as sifman, empty_home() as home, distribution(home) as registry:
        name = registry.push("bench/busybox:1", image)
        measure([sifman, "module", "add", name, "--command", "true", "--dir", "modules"], home)
        store = Store(home / ".local/share/sifman")
        bare, run = ["apptainer", "-q", "exec", store.path(image.digest), "true"], [sifman, "run", name, "true"]
        wrapper = [next(home.glob("modules/.sifman/*/bin/true"))]
        (home / "data").mkdir()
        files = [home / f"data/sample-{number}.bam" for number in range(FILE_NAMES)]
        for file in files:
            file.touch()

        def with_new_arguments(command):
            return lambda turn: measure([*command, f"--seed={turn}", files[turn], f"out-{turn}.txt"], home).seconds

        def first(command):
            def take(turn):
                forget_starts(sifman, home)
                return with_new_arguments(command)(turn)

            return take

        def always(*command):
            return lambda _: measure(command, home).seconds

        report("a first start", {"apptainer exec": first(bare), "sifman run": first(run)})
        with_file_names = {"apptainer exec": always(*bare, *files), "sifman run": always(*run, *files)}
        report(f"{FILE_NAMES} file names", with_file_names, 11)
        repeated = {
            "apptainer exec": always(*bare),
            "sifman run": with_new_arguments(run),
            "a module's command": with_new_arguments(wrapper),
            "sifman run without a shared mount": with_new_arguments(["env", "SIFMAN_SHARED_MOUNT=false", *run]),
            "sifman run, planned anew": lambda turn: measure(["env", f"TURN={turn}", *run], home).seconds,
            "sifman ls": always(sifman, "ls"),
        }
        report("a repeated start, 1 image stored", repeated)
        measure(["install", "-d", "-m", "3773", "usage"], home)
        with_and_without = {
            "not recorded": with_new_arguments(["env", *run]),
            "recorded": with_new_arguments(["env", f"SIFMAN_USAGE_DIR={home}/usage", *run]),
        }
        report("a repeated start with a usage folder", with_and_without)
        fill(store, image.digest)
        report(f"a repeated start, {IMAGES} images stored", repeated)
        report_preset(sifman, registry, home)
        forget_starts(sifman, home)


if __name__ == "__main__":
    main()
