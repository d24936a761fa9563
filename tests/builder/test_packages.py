"""`build --from`, with the image's real pip."""

import json
import random
import shutil

import pytest

from sifman.sif.assembly import read_parts
from tests.lab import software
from tests.lab.images import Image, file, layer
from tests.lab.software import SITE_PACKAGES

pytestmark = pytest.mark.slow

SHOW = "import importlib.metadata as m, importlib.util as u, base, tool; "
SHOW += "print(base.WHO, m.version('tool'), tool.V, u.find_spec('tool.gone'), u.find_spec('tool.plugins'))"


@pytest.fixture
def base(with_pip, wheel, sifman):
    own = wheel("base", "1", {"base.py": "WHO = 'vendor'"})
    old = wheel("tool", "1", {"tool/__init__.py": "V = 1", "tool/gone.py": "", "tool/plugins/a.py": ""})
    wheel("base", "2", {"base.py": "WHO = 'index'"})
    wheel("tool", "2", {"tool/__init__.py": "V = 2\ndef main(): print('ran')"}, ["base"], "tool = tool:main")
    sifman.env |= {"PIP_NO_INDEX": "1"}
    shutil.copytree(wheel.folder, sifman.home / "wheels")
    sifman.env["PIP_FIND_LINKS"] = sifman.home / "wheels"
    files = (file(f"{SITE_PACKAGES}/{path}", text) for path, text in {**own, **old}.items())
    return with_pip(*files, Env=["CUDA_VERSION=12.2.0"])


def test_packages_go_into_one_new_layer_and_replace_only_what_they_must(sifman, base, home):
    sifman.write(home / "requirements.txt", "tool>=2\n")
    path = sifman("build", "--from", base, "requirements.txt", "--name", "mine").stdout.strip()
    assert sifman("run", "mine", "python", "-c", SHOW).stdout == "vendor 2 2 None None\n"
    assert sifman("run", "mine", "tool").stdout == "ran\n"
    old, new = (read_parts(home / name).segments for name in (sifman("path", base).stdout.strip(), path))
    assert [segment.sums for segment in old[:-1]] == [segment.sums for segment in new[: len(old) - 1]]
    checked = sifman("check", "mine", "--driver", "535.104.05", "--gpu", "A100", "--json")
    assert json.loads(checked.stdout)["verdict"] == "ok"

    sifman.write(home / "requirements.txt", "\ufeff# mine\r\n\r\ntool>=2   # newer\r\n")
    again = sifman("build", "--from", base, "requirements.txt", "--name", "mine")
    assert (again.stdout.strip(), "unchanged" in again.stderr) == (path, True)

    failed = sifman("build", "--from", base, "--pip", "nothing", "--name", "mine", status=1, code="build-step-failed")
    error = failed.stderr.splitlines()[-1]
    assert all(fact in error for fact in ("pip install", "status 1", "No matching distribution found for nothing"))
    assert sifman("path", "mine").stdout.strip() == path
    assert not list(home.parent.glob("sifman-build-*"))


@pytest.mark.huge
def test_a_file_from_elsewhere_serves_as_a_base_too(sifman, base):
    sifman("pull", "-o", "theirs.sif", base)
    sifman("build", "--from", "theirs.sif", "--pip", "tool==2", "--name", "mine")
    assert sifman("run", "mine", "python", "-c", SHOW).stdout == "vendor 2 2 None None\n"


@pytest.mark.huge
def test_damage_in_the_base_does_not_spread(sifman, with_pip, home):
    base = with_pip(file("noise", random.Random(0).randbytes(500_000)))
    path = home / sifman("pull", base).stdout.strip()
    path.chmod(0o644)
    with open(path, "r+b") as data:
        data.seek(read_parts(path).segments[3].offset + 1000)
        data.write(b"damage")
    failed = sifman("build", "--from", base, "--pip", "pip", "--name", "mine", status=1, code="damaged-image")
    assert str(path) in failed.stderr


def test_an_image_without_pip_is_named(sifman, python_image, image):
    for base, missing in ((python_image, "no pip"), (image, "no Python")):
        failed = sifman("build", "--from", base, "--pip", "x", "--name", "a", status=1, code="missing-in-image")
        assert missing in failed.stderr
        assert base in failed.stderr


@pytest.mark.huge
def test_debian_packages_go_in_alone_or_before_pips(user, registry, apt_repository, wheel):
    wheel("tool", "1", {"tool.py": "def main(): print('from pip')"}, [], "tool = tool:main")
    wheels = [file(f"wheels/{path.name}", path.read_bytes()) for path in wheel.folder.glob("*.whl")]
    layers = [software.apt(), software.busybox(), software.python(), software.packages("pip")]
    layers.append(layer(file("etc/apt/sources.list", apt_repository), *wheels))
    config = {"Env": [*software.PYTHON_ENV, "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"], "OnBuild": ["RUN false"]}
    command = ("build", "--from", registry.push("test/apt-and-pip:1", Image(layers, config)), "--apt", "greet")

    def actions(*options):
        return [row.split()[0] for row in user(*command, *options, "--dry-run").stdout.splitlines()[1:]]

    assert actions("--name", "alone") == ["pull", "run"]
    user(*command, "--name", "alone")
    assert user("run", "alone", "greet").stdout == "from apt\n"
    assert actions("--name", "alone") == ["stored", "cached"]
    assert "apt-get" not in user(*command, "--pip", "tool", "--name", "both").stderr
    assert user("run", "both", "sh", "-c", "greet; tool").stdout == "from apt\nfrom pip\n"
    user(*command, "--apt=--purge", "--name", "wrong", status=1, code="invalid-recipe")
