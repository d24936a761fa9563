"""How much reading an image's contents adds to its pull: for a small image, the reference image, and with PyTorch."""

import json
import os
import re
import statistics
import subprocess
import sys
import tarfile
import time

from benchmarks import reference_image
from benchmarks.measure import empty_home, installed_sifman, start
from benchmarks.pull import preload
from tests.lab.registry import distribution
from tests.lab.setup import scratch, step
from tests.lab.tools import SYSTEM_PYTHON, TOOLS

ROUNDS = 5
TORCH = TOOLS / "torch-layers"


def make_torch_layers(folder, packages):
    """PyTorch's default wheel in one layer, and all that it depends on, NVIDIA's libraries above all, in another."""
    with scratch() as work:
        pip = [sys.executable, "-m", "pip", "--python", SYSTEM_PYTHON, "install", "-qq", "--no-cache-dir"]
        subprocess.run([*pip, "-t", work / "rest", *packages], check=True)
        (work / "torch").mkdir()
        for path in work.glob("rest/torch*"):
            path.rename(work / "torch" / path.name)
        layers = []
        for name in ("torch", "rest"):
            with tarfile.open(work / "layer.tar", "w") as archive:
                archive.add(work / name, "opt/python/site-packages")
            layers.append(reference_image.keep(work / "layer.tar", folder))
        (folder / "layers.json").write_text(json.dumps(layers))


def pull(sifman, name):
    """Return the seconds of a first pull, and how many of them went into the contents, by sifman's debug log."""
    with empty_home() as home:
        os.sync()
        began = time.perf_counter()
        log = start(
            [sifman, "-v", "pull", name], home, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ).communicate()[1]
        return time.perf_counter() - began, float(re.search(rb"recording its contents took ([0-9.]+) s", log)[1])


def main():
    os.umask(0o022)
    step(TORCH, ["torch==2.14.1"], make_torch_layers)
    debian = reference_image.layers("debian")
    torch, dependencies = json.loads((TORCH / "layers.json").read_text())
    images = {
        "debian": debian,
        "reference": reference_image.layers(),
        "torch": [*debian, torch, dependencies],
        "torch-alone": [*debian, torch],
    }
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        for tag, layers in images.items():
            name = reference_image.push(registry, tag, layers)
            preload(registry)
            whole, reading = map(statistics.median, zip(*(pull(sifman, name) for _ in range(ROUNDS))))
            megabytes = sum(item["descriptor"]["size"] for item in layers) / 1e6
            print(
                f"{tag}, {megabytes:.0f} MB: {whole:.2f} s, of which {reading:.2f} s: {reading / (whole - reading):.1%}"
            )


if __name__ == "__main__":
    main()
