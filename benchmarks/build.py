"""Building a Dockerfile of ten steps on the reference image: from nothing, and again after a change."""

import argparse
import random
import shutil
import statistics
import subprocess
import tarfile
import time
from collections import defaultdict

from benchmarks import reference_image
from benchmarks.measure import empty_home, installed_sifman, measure
from benchmarks.pull import from_disk, preload, top_layer
from tests.lab.buildah import Buildah
from tests.lab.registry import distribution
from tests.lab.tools import CHECKOUT, WHEELS

ROUNDS = 3
DOCKERFILE = """\
FROM {base}
RUN echo app:x:1000:1000::/app:/bin/sh >> /etc/passwd && mkdir /app && chown 1000 /app
COPY wheels /wheels
RUN for wheel in /wheels/*.whl; do python3 -m zipfile -e $wheel /opt/packages; done
RUN python3 -m compileall -q /opt/packages
RUN rm -r /wheels
ADD docs.tar.gz /usr/share/doc/app/
WORKDIR /app
COPY src src
USER app
RUN python3 -c "import numpy; numpy.save('table', numpy.arange(1e6))"
COPY weights .
"""
_PEER_PARTS = ("buildah build", "buildah push, to a folder", "apptainer build, from that folder")


def write_project(folder, base):
    shutil.copytree(WHEELS, folder / "wheels")
    shutil.copytree(CHECKOUT / "sifman/builder", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    with tarfile.open(folder / "docs.tar.gz", "w:gz") as archive:
        archive.add(CHECKOUT / "docs", ".")
    (folder / "Dockerfile").write_text(DOCKERFILE.format(base=base))
    write_weights(folder, "first")


def write_weights(folder, seed):
    """They are as large as the new top layer that is pulled for comparison."""
    (folder / "weights").write_bytes(random.Random(seed).randbytes(50_000_000))


def sifman_round(sifman, registry, names):
    """Yields each label with its seconds. A base's SIF is out of memory before a rebuild, and before the pull too."""
    with empty_home() as home:
        write_project(home / "app", names["base"])
        preload(registry)
        yield "sifman build, cold", measure([sifman, "build", "app"], home).seconds
        base = min(home.rglob("*.sif"), key=lambda sif: sif.stat().st_size)
        write_weights(home / "app", "second")
        yield "sifman build, after a change to the last COPY", from_disk([sifman, "build", "app"], base, home).seconds
        preload(registry)
        yield "sifman pull, new top layer", from_disk([sifman, "pull", names["new"]], base, home).seconds
        (home / "app/src/new.py").touch()
        yield "sifman build, with a RUN to do again", from_disk([sifman, "build", "app"], base, home).seconds


def peer_round(registry, names):
    """The same for buildah, as root and with overlayfs, and for Apptainer. They hand over uncompressed layers."""
    with empty_home() as home:
        write_project(home / "app", names["base"])
        buildah = Buildah(home / "buildah", driver="overlay")
        preload(registry)
        began = time.perf_counter()
        image = buildah.build(home / "app")
        built = time.perf_counter()
        buildah.save(image, home / "layout")
        saved = time.perf_counter()
        subprocess.run(["chmod", "-R", "a+rX", home / "layout"], check=True)
        converting = measure(["apptainer", "build", "app.sif", "oci:layout"], home).seconds
        yield from zip(_PEER_PARTS, (built - began, saved - built, converting))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-rounds", type=int, choices=range(ROUNDS + 1), default=1, help="each takes minutes")
    options = parser.parse_args()
    layers, runs = reference_image.layers(), defaultdict(list)
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        images = {"base": layers, "new": [*layers, top_layer(folder, "new")]}
        names = {tag: reference_image.push(registry, tag, chosen) for tag, chosen in images.items()}
        for number in range(ROUNDS):
            figures = list(sifman_round(sifman, registry, names))
            if number < options.peer_rounds:
                figures += peer_round(registry, names)
            for label, seconds in figures:
                runs[label].append(seconds)

    medians = {label: statistics.median(found) for label, found in runs.items()}
    for label, found in runs.items():
        print(f"{label}: {medians[label]:.1f} s; each:", *(f"{seconds:.1f}" for seconds in found))
    extra = medians["sifman build, after a change to the last COPY"] - medians["sifman pull, new top layer"]
    print(f"that rebuild less that pull: {extra:.1f} s")
    if options.peer_rounds:
        peers = sum(medians[label] for label in _PEER_PARTS)
        print(f"buildah and Apptainer / sifman, cold: {peers / medians['sifman build, cold']:.2f}")


if __name__ == "__main__":
    main()
