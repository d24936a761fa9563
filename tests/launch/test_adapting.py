"""The user's caches, locale and search paths, held against what the image has."""

import random
import subprocess

import pytest

from sifman.base.contents import START_BYTES
from sifman.sif.reader import open_image
from tests.lab import software
from tests.lab.images import Image, file, folder, layer
from tests.lab.tools import need
from tests.lab.trees import make_sif, unsquash

CACHES = ["HF_HOME=/opt/hf", "XDG_CACHE_HOME=/missing", "TORCH_HOME=/opt/torch"]
WRITE = "touch $HF_HOME/new $XDG_CACHE_HOME/new && ls $TORCH_HOME/hub"


def test_the_users_cache_replaces_an_empty_one_but_not_one_with_weights(anyone, publish, outside):
    image = publish(folder("opt/hf/hub"), file("opt/torch/hub/weights"), Env=CACHES)
    env = {name: anyone.folder(outside / name) for name in ("HF_HOME", "XDG_CACHE_HOME", "TORCH_HOME")}
    assert anyone("run", image, "sh", "-c", WRITE, env=env).stdout == "weights\n"
    assert len(list(outside.glob("*/new"))) == 2


def test_a_cache_that_the_user_has_mounted_into_the_images_place_stays(user, publish, outside):
    command = ("run", "--bind", f"{outside}:/opt/hf", publish(Env=CACHES), "sh", "-c", "echo $HF_HOME")
    assert user(*command, env={"HF_HOME": "/tmp"}).stdout == "/opt/hf\n"


@pytest.mark.parametrize(
    ("names", "archived", "expected"),
    [
        (["C.UTF-8"], False, "C.UTF-8"),
        (["C.UTF-8", "en_GB.UTF-8"], True, "en_GB.UTF-8"),
        ([], False, "C"),
        (["en_GB.UTF-8"], False, "en_GB.UTF-8"),
        (["en_US.UTF-8"], True, "en_US.UTF-8"),
    ],
)
@pytest.mark.huge
def test_perl_finds_its_locale(user, registry, names, archived, expected):
    layers = [software.busybox(), software.perl(), layer(folder("usr/lib/locale"))]
    layers.append(software.locales(*names, archived=archived))
    image = registry.push("test/locales:1", Image(layers, {"Env": ["LD_LIBRARY_PATH=/lib"]}))
    user("pull", image)
    env = {"LANG": "en_GB.UTF-8", "LC_TIME": "en_GB.utf8"}
    done = user("run", image, "perl", "-e", "print $ENV{LANG}", env=env)
    assert (done.stdout, done.stderr) == (expected, "")


@pytest.mark.parametrize("packer", ["sifman", "gzip", "zstd", "folder"])
def test_the_start_of_a_file_of_any_size_is_read(tmp_path, packer):
    files = {str(size): random.Random(size).randbytes(size) for size in (0, 1, 5000, 70_000, START_BYTES, 300_000)}
    files |= {"text": b"ab" * 200_000, "hole": bytes(300_000)}
    image = make_sif(Image([layer(*(file(name, data) for name, data in files.items()))]), tmp_path / "x.sif")
    if packer != "sifman":
        image = unsquash(image)
    if packer in ("gzip", "zstd"):
        subprocess.run([need("mksquashfs"), image, "packed", "-comp", packer, "-quiet", "-no-progress"], check=True)
        image = tmp_path / "packed"
    contents = open_image(image).contents
    assert [name for name, data in files.items() if contents.start_of(f"/{name}") != data[:START_BYTES]] == []
    assert contents.start_of("/etc") == contents.start_of("/nothing") == b""


@pytest.mark.parametrize("is_file", [False, True], ids=["stored", "file"])
def test_relative_entries_of_pythonpath_come_before_the_images_own(user, publish, outside, is_file):
    image = publish(Env=["PYTHONPATH=/image"])
    user.write(outside / "lib/in", "1")
    if is_file:
        user("pull", "-o", outside / "x.sif", image)
        image = outside / "x.sif"
    options = {"env": {"PYTHONPATH": "src::/host/site:../lib"}, "cwd": user.folder(outside / "project")}
    shown = user("run", image, "sh", "-c", "echo $PYTHONPATH; cd ..; cat lib/in", **options).stdout
    assert shown == "src:../lib:/image\n1"
    rows = [line.split()[:4] for line in user("run", "--dry-run", image, "true", **options).stderr.splitlines()]
    assert ["drop", "/host/site", "in", "PYTHONPATH,"] in rows
    assert user("run", "--clean-env", image, "sh", "-c", "echo $PYTHONPATH", **options).stdout == "/image\n"


def test_python_imports_from_a_relative_pythonpath(user, python_image):
    user.write(user.home / "src/mine.py", "print('imported')")
    assert user("run", python_image, "python", "-c", "import mine", env={"PYTHONPATH": "src"}).stdout == "imported\n"
