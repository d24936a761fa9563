"""A warm `sifman run` against bare Apptainer, and `run` and `ls` in a store of 2,000 images."""

import os
import shlex
import subprocess
from dataclasses import replace

from benchmarks.measure import SIFMAN, empty_home, environment, median_seconds
from sifman.base.oci import digest_of
from sifman.store.records import Pointer
from sifman.store.store import Store
from sifman.store.workspaces import workspace
from tests.lab import software
from tests.lab.images import Image
from tests.lab.registry import distribution

IMAGES = 2000


def fill(store, digest):
    """Copies of one image, each with a digest, a name and a use marker of its own."""
    first = store.image(digest)
    for number in range(1, IMAGES):
        record = replace(first.record, digest=digest_of(b"%d" % number))
        with workspace(store.disk) as work:
            os.link(first.path, work / "draft.sif")
            store.add(work / "draft.sif", record)
        store.point(f"nvcr.io/bench/image{number}:1", record.platform, Pointer(record.digest, record.digest))
        store.mark_use(record.digest, "found")


def main():
    image = Image([software.busybox()])
    with empty_home() as home, distribution(home) as registry:
        name = registry.push("bench/busybox:1", image)
        line = subprocess.check_output([*SIFMAN, "run", "--dry-run", name, "true"], env=environment(home), cwd=home)
        words = shlex.split(line.decode())
        privileges = words[words.index("--drop-caps") :][:2] if "--drop-caps" in words else []
        bare = median_seconds(["apptainer", "-q", "exec", *privileges, words[-2], "true"], home)
        print(f"apptainer exec: {bare * 1000:.0f} ms")
        for count in (1, IMAGES):
            if count > 1:
                fill(Store(home / ".local/share/sifman"), image.digest)
            run, ls = (median_seconds([*SIFMAN, *verb], home) for verb in (["run", name, "true"], ["ls"]))
            print(f"{count} in the store: run {run * 1000:.0f} ms ({run / bare:.2f} times), ls {ls * 1000:.0f} ms")


if __name__ == "__main__":
    main()
