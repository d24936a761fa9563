"""A project's environment on the reference image: `sync` beside `uv sync`, `add`, a start, and the store's files."""

import json
import shutil
import statistics
import sys
import sysconfig
from pathlib import Path

from benchmarks import reference_image
from benchmarks.measure import empty_home, installed_sifman, measure
from benchmarks.turns import forget_starts, medians_in_turns
from sifman.base.files import remove_tree, size_of_files
from tests.lab import installation
from tests.lab.indexes import package_index
from tests.lab.registry import distribution
from tests.lab.setup import download_wheels, step
from tests.lab.tools import SYSTEM_PYTHON, TOOLS

WHEELS = TOOLS / "environment-wheels"
WANTED = ["pandas==2.2.3", "scikit-learn==1.5.2", "matplotlib==3.9.2", "flask==3.0.3", "tqdm==4.67.1", "numpy==2.0.2"]
"""With what they need and the base lacks, these are about twenty packages."""
ONLY_HERE = "sys_platform == 'linux' and python_version == '3.11'"
ROUNDS = 5
STARTS = 31
MANY_MODULES = 15_000
"""With their bytecode, that is twice as many files."""


class Project:
    """A project in an ordinary user's home, which is also the working directory of every command."""

    def __init__(self, sifman, home, index):
        self.home, self.store = home, home / ".local/share/sifman"
        self._sifman = sifman
        self._variables = ["env", f"UV_DEFAULT_INDEX={index.url}"]

    def sifman(self, *arguments):
        return measure([*self._variables, self._sifman, *arguments], self.home).seconds

    def uv(self, *arguments):
        uv = self._sifman.with_name("uv")
        return measure([*self._variables, uv, *arguments, "--python", SYSTEM_PYTHON], self.home).seconds

    def locked(self):
        (lock,) = json.loads((self.home / "sifman.lock").read_text())["environments"]["default"]["platforms"].values()
        return lock

    def store_files(self):
        return [path for path in self.store.rglob("*") if path.is_file()]

    def layers(self):
        records = self.store.glob("images/*/record.json")
        return [record.parent for record in records if "base" in json.loads(record.read_text())]

    def forget_packages(self, *, caches):
        """Remove what sifman and uv have installed, and perhaps what they have downloaded."""
        folders = [*self.layers(), self.home / ".venv"]
        for folder in [*folders, *([*self.home.glob("sifman-*/cache"), self.home / ".cache/uv"] if caches else [])]:
            remove_tree(folder)


def compare_syncs(project):
    """uv is told to leave out what the base supplies, so that both install the same packages."""
    with open(project.home / "pyproject.toml", "a") as file:  # the index has no packages for other systems or Pythons
        file.write(f'[tool.uv]\nenvironments = ["{ONLY_HERE}"]\n')
    project.uv("lock")
    same_packages = [f"--no-install-package={name}" for name in project.locked()["kept"]]
    (project.home / "uv.lock").rename(project.home / "kept.lock")

    def uv_sync(*options):
        (project.home / "kept.lock").rename(project.home / "uv.lock")
        seconds = project.uv("sync", "--frozen", *same_packages, *options)
        (project.home / "uv.lock").rename(project.home / "kept.lock")
        return seconds

    def after_forgetting(sync, caches):
        return lambda _: (project.forget_packages(caches=caches), sync())[1]

    syncs = {
        "uv sync": uv_sync,
        "uv sync --compile-bytecode": lambda: uv_sync("--compile-bytecode"),
        "sifman sync": lambda: project.sifman("sync", "--locked"),
    }
    for title, caches in {"empty cache": True, "warm cache": False}.items():
        medians = medians_in_turns({label: after_forgetting(sync, caches) for label, sync in syncs.items()}, ROUNDS)
        for label, seconds in medians.items():
            print(f"sync, {title}, {label}: {seconds:.2f} s; sifman takes {medians['sifman sync'] / seconds:.1f} times")


def time_adds(project, index, tool):
    """Each round adds another package, or it would find the layer of the round before."""
    seconds, growth = [], []
    for turn in range(ROUNDS):
        index.add(name := f"small_{tool}_{turn}", "1", files={f"{name}.py": "VALUE = 1\n" * 1000})
        before = size_of_files(project.store_files())
        seconds.append(project.sifman("add", name))
        growth.append(size_of_files(project.store_files()) - before)
        project.sifman("remove", name)
    size = max((layer / "image.sif").stat().st_size for layer in project.layers())
    print(
        f"add, with {tool}: {statistics.median(seconds):.2f} s; the store grows by {max(growth) / 1e6:.1f} MB,", end=" "
    )
    print(f"and the environment has {size / 1e6:.1f} MB", flush=True)


def compare_starts(project, base):
    def start(image):
        return lambda turn: project.sifman("run", image, "true", f"--seed={turn}")

    medians = medians_in_turns({"run BASE": start(base), "run .": start(".")}, STARTS)
    for label, seconds in medians.items():
        print(f"a repeated {label}: {seconds * 1000:.0f} ms, {seconds / medians['run BASE']:.2f} times", flush=True)


def count_files(sifman, base, index):
    """In a new store, after a start, so that the base and all records and markers count too."""
    index.add("many", "1", files={f"many/p{number // 100}/m{number}.py": "" for number in range(MANY_MODULES)})
    with empty_home() as home:
        project = Project(sifman, home, index)
        project.sifman("init", "--from", base)
        project.sifman("add", "many")
        project.sifman("run", ".", "python", "-c", "import many.p0.m0")
        print(f"an environment of {2 * MANY_MODULES} files: the whole store has {len(project.store_files())} files")
        forget_starts(sifman, home)


def main():
    step(WHEELS, WANTED, download_wheels)
    with installed_sifman() as sifman, empty_home() as home, distribution(home) as registry:
        uv = Path(shutil.copy(Path(sysconfig.get_path("scripts"), "uv"), sifman.parent))
        base = reference_image.push(registry, "environments", reference_image.layers())
        with package_index(Path(shutil.copytree(WHEELS, home / "index"))) as index:
            project = Project(sifman, home, index)
            project.sifman("init", "--from", base)
            project.sifman("add", *WANTED)
            print(f"the environment has {len(project.locked()['packages'])} packages", flush=True)
            compare_syncs(project)
            time_adds(project, index, "uv")
            compare_starts(project, base)
            count_files(sifman, base, index)

            uv.unlink()
            install_pip(sifman)
            time_adds(project, index, "pip")
        forget_starts(sifman, home)


def install_pip(sifman):
    """The reference image has no pip, so the one beside sifman serves, as in a user's virtual environment."""
    installation.call(sys.executable, "-m", "pip", "--python", sifman.with_name("python"), "install", "pip")


if __name__ == "__main__":
    main()
