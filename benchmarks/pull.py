"""Pulling the reference image from a Distribution registry on loopback, beside Apptainer."""

import argparse
import hashlib
import os
import random
import resource
import statistics
import tarfile
from contextlib import ExitStack
from pathlib import Path

from isal import igzip, isal_zlib

from benchmarks import reference_image
from benchmarks.chart import bar_chart
from benchmarks.measure import cold, empty_home, installed_sifman, measure, median_seconds, show
from tests.lab.registry import distribution

_IMPORT = ["python3", "-c", "import tensorflow"]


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
        with open(file, "rb") as data:
            while data.read(1 << 20):
                pass


def cold_figures(sifman, registry, names, with_apptainer):
    """Medians of three, taken in turns, so that a slow spell of the machine hits all alike."""
    commands = {
        "sifman pull": ([sifman, "pull", names["layers"]], None),
        "sifman pull, one layer": ([sifman, "pull", names["single"]], None),
        "sifman pull --compression small": ([sifman, "pull", "--compression", "small", names["layers"]], None),
        "sifman pull, new top layer": ([sifman, "pull", names["new"]], [sifman, "pull", names["old"]]),
    }
    if with_apptainer:
        zstd = ["apptainer", "build", "--no-https", "--mksquashfs-args", "-comp zstd -Xcompression-level 3"]
        commands["apptainer build, zstd 3"] = [*zstd, "x.sif", f"docker://{names['layers']}"], None
    runs = {label: [] for label in commands}
    with ExitStack() as homes:
        for _ in range(3):
            for label, (command, before) in commands.items():
                preload(registry)
                runs[label].append(cold(command, 1, before))
            if with_apptainer:
                homes.close()
                home = homes.enter_context(empty_home())
                runs.setdefault("apptainer pull", []).append(apptainer_pull(registry, home, "a.sif", names["layers"]))
        figures = {label: sorted(found)[1] for label, found in runs.items()}
        if with_apptainer:
            figures["apptainer pull, new top layer"] = apptainer_pull(registry, home, "b.sif", names["new"])
            show_imports(sifman, home, names["layers"])
    for label, figure in figures.items():
        show(label, *figure)
        print("  each:", *(f"{cost.seconds:.1f}" for cost, _ in runs.get(label, [figure])))
    return figures


def apptainer_pull(registry, home, file, name):
    preload(registry)
    os.sync()
    cost = measure(["apptainer", "pull", "--no-https", file, f"docker://{name}"], home)
    return cost, (home / file).stat().st_size / 1e6


def imports(sifman, name):
    return {
        "Apptainer's SIF": ["apptainer", "-q", "exec", "a.sif", *_IMPORT],
        "sifman's SIF": [sifman, "run", name, *_IMPORT],
    }


def show_imports(sifman, home, name):
    measure([sifman, "stage", name], home)
    starts = {**imports(sifman, name), "staged": [sifman, "run", "--stage", name, *_IMPORT]}
    times = median_seconds(starts.values(), home, 5)
    for label, seconds in zip(starts, times):
        print(f"import tensorflow, {label}: {seconds:.1f} s, {times[0] / seconds:.2f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-apptainer", action="store_true", help="skip the comparison, which takes 15 minutes")
    parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
    options = parser.parse_args()
    layers = reference_image.layers()
    sizes = (sum(item["descriptor"]["size"] for item in layers), sum(item["unpacked"] for item in layers))
    print("download: {:.0f} MB; unpacked: {:.0f} MB".format(*(size / 1e6 for size in sizes)))
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        images = {"layers": layers, "single": reference_image.layers("single")}
        images |= {name: [*layers, top_layer(folder, name)] for name in ("old", "new")}
        names = {tag: reference_image.push(registry, tag, chosen) for tag, chosen in images.items()}
        least = floor(layers)
        figures = cold_figures(sifman, registry, names, not options.no_apptainer)
        least = statistics.median([least, floor(layers), floor(layers)])
    seconds = {"the floor": least, **{label: cost.seconds for label, (cost, _) in figures.items()}}
    print(f"the floor: {least:.1f} s")
    for slower, faster in (
        ("sifman pull", "the floor"),
        ("sifman pull, one layer", "sifman pull"),
        ("apptainer pull", "sifman pull"),
        ("apptainer build, zstd 3", "sifman pull"),
        ("apptainer pull", "sifman pull --compression small"),
        ("apptainer pull, new top layer", "sifman pull, new top layer"),
    ):
        if slower in seconds:
            print(f"{slower} / {faster}: {seconds[slower] / seconds[faster]:.2f}")
    if options.chart:
        options.chart.write_text(bar_chart({label: time for label, time in seconds.items() if label != "the floor"}))


if __name__ == "__main__":
    main()
