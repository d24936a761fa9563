"""Fixtures for a project with an environment: an ordinary account, a vendor's base, an index, and real pip and uv."""

import json
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.lab import software
from tests.lab.images import Image, file, layer
from tests.lab.indexes import package_index, wheel_files
from tests.lab.people import Person
from tests.lab.tools import missing

VENDORS_TORCH = "2.5.0a0+nv24.10"
PACKAGE = """\
[project]
name = "demo"
version = "1"
dependencies = []

[project.scripts]
demo = "demo:main"

[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
"""


def installed(name, version, requires=(), *, into=software.SITE_PACKAGES, **options):
    """The files of a package in an image."""
    return [file(f"{into}/{path}", text) for path, text in wheel_files(name, version, requires, **options).items()]


def vendor_layers(*members):
    """Like NGC's: a torch that no index has, which asks for a library that is not there, and an ordinary numpy."""
    torchrun = "#!/usr/local/bin/python3\nimport runpy, sys\nrunpy.run_path(sys.argv[1])\n"
    own = layer(
        *installed("torch", VENDORS_TORCH, ["numpy", "nvidia-cudnn==9"]),
        *installed("numpy", "1.26"),
        *installed("pandas", "2", ["numpy<2"]),
        file("usr/local/bin/torchrun", torchrun, 0o755),
        *members,
    )
    return [software.busybox(), software.python(), software.libc(), software.compiled_pip(), own]


@dataclass
class Checkout:
    """A person at work in a project's folder."""

    person: Person
    folder: Path

    def __call__(self, *arguments, **options):
        return self.person(*arguments, **{"cwd": self.folder, **options})

    def write(self, name, text):
        return self.person.write(self.folder / name, text)

    def read(self, name):
        return (self.folder / name).read_text()

    def declare(self, *lines):
        """Add lines to the environment's table."""
        self.write("sifman.toml", self.read("sifman.toml") + "".join(f"{line}\n" for line in lines))

    def make_package(self, greeting):
        self.write("pyproject.toml", PACKAGE)
        self.write("demo/__init__.py", f"def main(): print({greeting!r})\n")

    def versions(self, *modules, image="."):
        """Import modules in the environment, and return their versions."""
        code = f"print(*(__import__(name).VERSION for name in {modules}))"
        return self("run", image, "python", "-c", code).stdout.split()

    def locked(self, platform=None):
        platforms = json.loads(self.read("sifman.lock"))["environments"]["default"]["platforms"]
        return platforms[platform] if platform else next(iter(platforms.values()))

    def files(self):
        """The content of each file that sifman may change."""
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    def clone(self, person, name="clone"):
        """What somebody gets from git."""
        clone = Checkout(person, person.home / name)
        for path in self.folder.rglob("*"):
            if path.is_file() and not {".sifman", "__pycache__"} & set(path.parts) and "egg-info" not in str(path):
                clone.write(path.relative_to(self.folder), path.read_bytes())
        return clone


@pytest.fixture(scope="session")
def uv_folder(open_folder):
    program = Path(sysconfig.get_path("scripts"), "uv")
    if not program.exists():
        missing("uv is not installed: run make test")
    (open_folder / "uv").mkdir()
    return Path(shutil.copy(program, open_folder / "uv")).parent


@pytest.fixture
def index(tmp_path):
    with package_index(tmp_path / "index") as started:
        started.add("torch", "2.6", ["numpy"])
        started.add("numpy", "1.26")
        started.add("numpy", "2.1")
        started.add("metrics", "1", ["numpy>=1.20"])
        started.add("lightning", "1", ["torch>=2.1", "metrics"], script="fabric = lightning:main")
        started.add("tiny", "1")
        started.add_setuptools()
        yield started


@pytest.fixture
def tool():
    """The installer. A test that is about both overrides this with a parameter."""
    return "uv"


both_tools = pytest.mark.parametrize("tool", ["pip", "uv"])


@pytest.fixture
def equip(index, tool, uv_folder):
    """Gives a person the index in pip's settings, and uv if that is the tool."""

    def equipped(person):
        person.write(person.home / ".config/pip/pip.conf", f"[global]\nindex-url = {index.url}\n")
        person.env["PIP_CONFIG_FILE"] = person.home / ".config/pip/pip.conf"
        if tool == "uv":
            person.env["PATH"] += f":{uv_folder}"
        return person

    return equipped


@pytest.fixture
def base(registry):
    image = Image(vendor_layers(), {"Env": [*software.PYTHON_ENV, "CUDA_VERSION=12.2.0"]})
    return registry.push("test/vendor:24.10", image)


@pytest.fixture
def project(user, equip, base):
    """A project after `sifman init`, with an empty list of dependencies."""
    checkout = Checkout(equip(user), user.folder(user.home / "my project"))
    checkout("init", "--from", base)
    return checkout
