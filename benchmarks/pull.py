"""Pulling the reference image from a Distribution registry on loopback, beside Apptainer."""

import argparse
import hashlib
import os
import random
import resource
import statistics
import tarfile
from collections import defaultdict

from isal import igzip, isal_zlib

from benchmarks import reference_image
from benchmarks.measure import cold, empty_home, installed_sifman, measure, read_into_memory, show
from tests.lab.registry import distribution

ROUNDS = 3
HIDING_SHA = ["env", "OPENSSL_ia32cap=:~0x20000000", "GODEBUG=cpu.sha=off"]
"""Runs a command as if an x86 processor had no SHA instructions. OpenSSL reads the first variable, and Go the other."""

_COPY = "cp and sync of that SIF"
_RATIOS = (
    ("sifman pull", "the floor"),
    ("sifman pull, one layer", "the floor"),
    ("sifman pull, new top layer", _COPY),
    ("sifman pull, new top layer, SHA hidden", _COPY),
    ("apptainer pull", "sifman pull"),
    ("apptainer pull, SHA hidden", "sifman pull, SHA hidden"),
    ("apptainer build, zstd 3", "sifman pull"),
    ("apptainer pull", "sifman pull --compression small"),
    ("apptainer pull, new top layer", "sifman pull, new top layer"),
)


def floor(layers):
    """The CPU time of sha256 (of the download), inflate and deflate alone, spread over all cores."""
    began = resource.getrusage(resource.RUSAGE_SELF).ru_utime
    for item in layers:
        with open(item["path"], "rb") as data:
            found = hashlib.sha256()
            while chunk := data.read(1 << 20):
                found.update(chunk)
        with igzip.open(item["path"]) as data:
            while block := data.read(128 << 10):
                isal_zlib.compress(block, 2)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_utime - began) / len(os.sched_getaffinity(0))


def top_layer(folder, seed):
    (folder / "weights").write_bytes(random.Random(seed).randbytes(50_000_000))
    with tarfile.open(folder / "top.tar", "w") as archive:
        archive.add(folder / "weights", "weights")
    return reference_image.keep(folder / "top.tar", folder)


def preload(registry):
    """A kernel may drop idle files from memory. The first pull of a round would then pay for the server's disk."""
    for file in registry.storage.rglob("data"):
        read_into_memory(file)


def sifman_round(sifman, registry, names):
    """Yields the label of each of sifman's pulls, with its cost and the megabytes of its SIF."""
    for label, command in {
        "sifman pull": [sifman, "pull", names["layers"]],
        "sifman pull, one layer": [sifman, "pull", names["single"]],
        "sifman pull --jobs 4": [sifman, "pull", "--jobs", "4", names["layers"]],
        "sifman pull, SHA hidden": [*HIDING_SHA, sifman, "pull", names["layers"]],
        "sifman pull --compression small": [sifman, "pull", "--compression", "small", names["layers"]],
    }.items():
        preload(registry)
        yield label, cold(command, 1)

    update, before = [sifman, "pull", names["new"]], [sifman, "pull", names["old"]]
    with empty_home() as home:
        measure(before, home)
        (old,) = home.rglob("*.sif")
        preload(registry)
        cost = from_disk(update, old, home)
        (new,) = set(home.rglob("*.sif")) - {old}
        size = new.stat().st_size / 1e6
        yield "sifman pull, new top layer", (cost, size)
        yield _COPY, (from_disk(["sh", "-c", 'cp "$0" copy && sync copy', new], new, home), size)
        measure([sifman, "rm", "--force", names["new"]], home)
        assert not new.exists()
        yield "sifman pull, new top layer, SHA hidden", (from_disk([*HIDING_SHA, *update], old, home), size)


def from_disk(command, source, home):
    """The cost of a command that reads the file `source`, none of which is in memory."""
    os.sync()
    with open(source, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return measure(command, home)


def apptainer_round(registry, names, with_new_tag):
    """Yields the same as `sifman_round`, for Apptainer."""
    with empty_home() as home:
        yield "apptainer pull, SHA hidden", apptainer_pull(registry, home, "a.sif", names["layers"], HIDING_SHA)
    with empty_home() as home:
        yield "apptainer pull", apptainer_pull(registry, home, "a.sif", names["layers"])
        if with_new_tag:
            yield "apptainer pull, new top layer", apptainer_pull(registry, home, "b.sif", names["new"])
    zstd = ["apptainer", "build", "--no-https", "--mksquashfs-args", "-comp zstd -Xcompression-level 3"]
    preload(registry)
    yield "apptainer build, zstd 3", cold([*zstd, "x.sif", f"docker://{names['layers']}"], 1)


def apptainer_pull(registry, home, file, name, prefix=()):
    preload(registry)
    os.sync()
    cost = measure([*prefix, "apptainer", "pull", "--no-https", file, f"docker://{name}"], home)
    return cost, (home / file).stat().st_size / 1e6


def show_medians(runs, floors):
    seconds = {"the floor": statistics.median(floors)}
    for label, found in runs.items():
        cost, size = statistics.median_low(found)
        seconds[label] = cost.seconds
        show(label, cost, size)
        print("  each:", *(f"{cost.seconds:.1f}" for cost, _ in found))
    print(f"the floor: {seconds['the floor']:.1f} s")
    print("  each:", *(f"{least:.1f}" for least in floors))
    for slower, faster in _RATIOS:
        if slower in seconds:
            print(f"{slower} / {faster}: {seconds[slower] / seconds[faster]:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--apptainer-rounds",
        type=int,
        choices=range(ROUNDS + 1),
        default=1,
        help="in how many of the rounds Apptainer takes its turn, which lasts about 6 minutes",
    )
    options = parser.parse_args()
    layers = reference_image.layers()
    sizes = (sum(item["descriptor"]["size"] for item in layers), sum(item["unpacked"] for item in layers))
    print("download: {:.0f} MB; unpacked: {:.0f} MB".format(*(size / 1e6 for size in sizes)))
    runs, floors = defaultdict(list), []
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        images = {"layers": layers, "single": reference_image.layers("single")}
        images |= {name: [*layers, top_layer(folder, name)] for name in ("old", "new")}
        names = {tag: reference_image.push(registry, tag, chosen) for tag, chosen in images.items()}
        for number in range(ROUNDS):  # all take turns, so that a slow spell of the machine hits all alike
            floors.append(floor(layers))
            figures = list(sifman_round(sifman, registry, names))
            if number < options.apptainer_rounds:
                figures += apptainer_round(registry, names, with_new_tag=number == 0)
            for label, figure in figures:
                runs[label].append(figure)
    show_medians(runs, floors)


if __name__ == "__main__":
    main()
