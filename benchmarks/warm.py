"""A warm start against bare Apptainer, and `ls`, in a store of one image and of 2,000; and a long command line."""

import os
from dataclasses import replace

from benchmarks.measure import empty_home, installed_sifman, measure, median_seconds
from sifman.base.oci import digest_of
from sifman.store.records import HistoryEntry
from sifman.store.store import Store
from sifman.store.workspaces import workspace
from tests.lab import software
from tests.lab.images import Image
from tests.lab.registry import distribution

IMAGES = 2000
FILE_NAMES = 10_000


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


def with_file_names(bare, run, home):
    (home / "data").mkdir()
    names = [home / f"data/sample-{number}.bam" for number in range(FILE_NAMES)]
    for name in names:
        name.touch()
    theirs, ours = median_seconds([[*bare, *names], [*run, *names]], home, 11)
    print(f"{FILE_NAMES} file names: apptainer exec {theirs * 1000:.0f} ms, sifman run {ours * 1000:.0f} ms")


def main():
    image = Image([software.busybox()], {"Env": ["CUDA_VERSION=12.2.0"]})
    with installed_sifman() as sifman, empty_home() as home, distribution(home) as registry:
        name = registry.push("bench/busybox:1", image)
        measure([sifman, "module", "add", name, "--command", "true", "--dir", "modules"], home)
        store = Store(home / ".local/share/sifman")
        commands = {
            "apptainer exec": ["apptainer", "-q", "exec", store.path(image.digest), "true"],
            "sifman run": [sifman, "run", name, "true"],
            "a module's wrapper": [next(home.glob("modules/.sifman/*/bin/true"))],
            "sifman ls": [sifman, "ls"],
        }
        with_file_names(commands["apptainer exec"], commands["sifman run"], home)
        for count in (1, IMAGES):
            if count > 1:
                fill(store, image.digest)
            times = median_seconds(commands.values(), home, 31)
            for label, seconds in zip(commands, times):
                print(f"{count} in the store, {label}: {seconds * 1000:.0f} ms, {seconds / times[0]:.2f} times")


if __name__ == "__main__":
    main()
