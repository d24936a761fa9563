"""A real solve and install, from a channel on loopback: conda-forge's Python, and two packages made here."""

import bz2
import functools
import hashlib
import json
import shutil
from http.server import SimpleHTTPRequestHandler

import pytest

from sifman import SifmanError
from sifman.build.conda import read_environment
from sifman.build.recipes import find_recipe
from tests.lab import software
from tests.lab.images import Image, file, tar
from tests.lab.servers import serving
from tests.lab.tools import PYTHON_CHANNEL, missing

ENVIRONMENT = """\
name: tf_gpu
channels: [conda-forge, defaults]
dependencies:
  - cudatoolkit
  - python=3.11
  - pip:
      - ./wheels/extra-1-py3-none-any.whl
variables:
  LEVEL: 1.10
"""
PLACEHOLDER = "/placeholder" * 10


def add_toolkit(channel, version):
    index = {"name": "cudatoolkit", "version": version, "build": "0", "build_number": 0, "subdir": "noarch"}
    index |= {"noarch": "generic", "depends": [f"__cuda >={version}"]}
    files = {
        "bin/toolkit": f"#!/bin/sh\necho {version} {PLACEHOLDER}",
        "bin/.cudatoolkit-post-link.sh": 'echo linked > "$PREFIX/linked"',
        "etc/conda/activate.d/toolkit.sh": 'export TOOLKIT_HOME="$CONDA_PREFIX/toolkit"',
    }
    paths = [{"_path": path, "path_type": "hardlink"} for path in files]
    paths[0] |= {"prefix_placeholder": PLACEHOLDER, "file_mode": "text"}
    files |= {"info/index.json": json.dumps(index), "info/paths.json": json.dumps({"paths": paths, "paths_version": 1})}
    data = bz2.compress(tar(*(file(path, text, 0o755) for path, text in files.items())))
    (channel / "noarch" / (name := f"cudatoolkit-{version}-0.tar.bz2")).write_bytes(data)
    listing = json.loads((channel / "noarch/repodata.json").read_text())
    listing.setdefault("packages", {})[name] = {**index, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (channel / "noarch/repodata.json").write_text(json.dumps(listing))


@pytest.fixture
def channel(tmp_path):
    if not PYTHON_CHANNEL.exists():
        missing("there is no conda channel: run make test")
    folder = shutil.copytree(PYTHON_CHANNEL, tmp_path / "channel")
    for version in ("11.2", "11.8", "12.4"):
        add_toolkit(folder, version)
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.mark.slow
def test_an_environment_is_solved_for_the_driver_and_activated(sifman, front, channel, wheel, home, apptainer):
    libraries = software.libraries(
        [f"lib{name}" for name in ["m.so.6", "dl.so.2", "rt.so.1", "pthread.so.0", "util.so.1"]]
    )
    image = Image([software.busybox(), libraries], {"Env": ["LD_LIBRARY_PATH=/lib"]})
    front.push("docker.io/library/debian:12-slim", image)
    wheel("extra", "1", {"extra.py": "WORD = 'pip'"})
    sifman.write(wheel.folder.parent / "environment.yml", ENVIRONMENT)
    build = ("build", wheel.folder.parent / "environment.yml", "--channel", channel)
    path = sifman(*build, "--driver", "535.104.05").stdout.strip()
    show = "toolkit; echo $TOOLKIT_HOME $LEVEL $CUDA_VERSION; cat $CONDA_PREFIX/linked; "
    show += "python -c 'import extra; print(extra.WORD)'"
    expected = "11.8 /opt/environment\n/opt/environment/toolkit 1.10 11.8\nlinked\npip\n"
    assert sifman("run", "tf_gpu", "sh", "-c", show).stdout == expected == apptainer("exec", path, "sh", "-c", show)
    record = sifman("run", "tf_gpu", "cat", "/opt/environment/packages.txt").stdout
    assert "cudatoolkit-11.8-0.tar.bz2" in record
    assert "# pip: extra==1" in record

    sifman.write(wheel.folder.parent / "environment.yml", "\ufeff# mine\r\n" + ENVIRONMENT.replace("\n", "\r\n"))
    assert sifman(*build, "--driver", "535.54.03").stdout.strip() == path
    assert "__cuda" in sifman(*build, "--driver", "418.39", status=1).stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dependencies:\n\t- python", "line 2: this is not YAML"),
        ("dependancies: [python]", "the nearest is 'dependencies'"),
        ("dependencies: python", "should be a list"),
        ("dependencies: [python, {npm: [x]}]", "'npm:' is not a package"),
        ("name: empty", "lists no dependencies"),
        ("- python", "not a conda environment"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, words):
    (tmp_path / "environment.yml").write_text(text)
    with pytest.raises(SifmanError, match=words):
        read_environment(find_recipe("environment.yml"))
