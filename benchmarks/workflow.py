"""A workflow with ten images under real Snakemake, with the shim and without, and what the shim costs each task."""

import json
import os
import statistics
import subprocess
import tarfile
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks import reference_image
from benchmarks.measure import empty_home, environment, installed_sifman, start
from benchmarks.pull import preload
from tests.lab import engines
from tests.lab.images import file, tar
from tests.lab.registry import distribution
from tests.lab.setup import scratch, step
from tests.lab.tools import ENGINES, TOOLS

IMAGES = 10
ROUNDS = 3
TASKS = 40
TOOL_LAYERS = TOOLS / "tool-layers"


def make_tool_layers(folder, count):
    """The reference image's TensorFlow layer, dealt out file by file, as real software for that many tools."""
    (source,) = reference_image.layers("tensorflow")
    with scratch() as work:
        with ExitStack() as stack:
            parts = [stack.enter_context(tarfile.open(work / f"{number}.tar", "w")) for number in range(count)]
            whole = stack.enter_context(tarfile.open(source["path"], "r|gz"))
            for member in filter(tarfile.TarInfo.isfile, whole):
                min(parts, key=lambda part: part.offset).addfile(member, whole.extractfile(member))
        (work / "mark.tar").write_bytes(tar(file("mark", "ran")))
        layers = [reference_image.keep(work / f"{name}.tar", folder) for name in ("mark", *range(count))]
    (folder / "layers.json").write_text(json.dumps(layers))


def seconds_of(command, home, env):
    began = time.perf_counter()
    process = start(command, home, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = process.communicate()[0]
    assert process.returncode == 0, said.decode(errors="replace")
    return time.perf_counter() - began


def one_round(sifman, registry, names, seconds):
    """Add the times of one round to `seconds`. The single tasks of the two sides take turns."""
    snakemake = [engines.program("snakemake"), "--sdm", "apptainer", "--cores", "2"]
    with empty_home() as plain, empty_home() as shimmed:
        homes = {"without": plain, "with": shimmed}
        sides = {side: (home, {**environment(home), "APPTAINER_NOHTTPS": "1"}) for side, home in homes.items()}
        seconds_of([sifman, "shim", "shim"], *sides["with"])
        sides["with"][1]["PATH"] = f"{shimmed}/shim:{sides['with'][1]['PATH']}"
        for side, (home, env) in sides.items():
            (home / "Snakefile").write_text(engines.snakefile(names))
            preload(registry)
            os.sync()
            seconds["first run", side].append(seconds_of(snakemake, home, env))
            seconds["second run", side].append(seconds_of([*snakemake, "--forceall"], home, env))
        for _ in range(TASKS):
            for side, (home, env) in sides.items():
                images = {"file": min(home.rglob("*.simg")), "docker://": f"docker://{names[0]}"}
                for kind, image in images.items():
                    task = ["apptainer", "-q", "exec", "--no-home", image, "true"]
                    seconds[f"a task, {kind}", side].append(seconds_of(task, home, env))


def main():
    os.umask(0o022)
    step(TOOL_LAYERS, IMAGES, make_tool_layers)
    subprocess.run([ENGINES / "bin/python", "-m", "compileall", "-qq", ENGINES / "lib"], check=False)
    mark, *tools = json.loads((TOOL_LAYERS / "layers.json").read_text())
    (debian,) = reference_image.layers("debian")
    sizes = sorted((debian["descriptor"]["size"] + tool["descriptor"]["size"]) / 1e6 for tool in tools)
    print(f"{IMAGES} images of {sizes[0]:.0f} to {sizes[-1]:.0f} MB, and {statistics.mean(sizes):.0f} MB on average")
    seconds = defaultdict(list)
    with installed_sifman() as sifman, empty_home() as folder, distribution(folder) as registry:
        names = [reference_image.push(registry, f"tool{n}", [debian, tool, mark]) for n, tool in enumerate(tools)]
        for _ in range(ROUNDS):
            one_round(sifman, registry, names, seconds)
    for label in dict.fromkeys(label for label, _ in seconds):
        without, shimmed = (statistics.median(seconds[label, side]) for side in ("without", "with"))
        print(
            f"{label}: {without:.3f} s without the shim, {shimmed:.3f} s with it: {without / shimmed:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
