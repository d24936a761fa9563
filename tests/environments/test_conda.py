"""An environment.yml as a locked, thin environment, with real conda packages."""

import json
import shutil
from pathlib import Path

import pytest
import rattler

from tests.lab import software
from tests.lab.images import Image
from tests.lab.packages import add_package
from tests.lab.projects import Checkout, both_tools

FILE = """\
channels:
  - conda-forge
dependencies:
  - cudatoolkit  # for the GPUs
variables:
  SEED: "7"
"""


@pytest.fixture
def project(user, equip, registry, conda_channel, outside):
    user.env["PYTHONPATH"] = shutil.copytree(Path(rattler.__file__).parent, outside / "rattler").parent  # the extra
    user.env["SIFMAN_CONDA_CHANNEL"] = conda_channel.replace("//", "//me:secret@")
    base = Image([software.busybox(), software.libc()], {"Env": ["LD_LIBRARY_PATH=/lib"]})
    checkout = Checkout(equip(user), user.home / "project")
    checkout.write("environment.yml", FILE)
    checkout("init", "--from", registry.push("test/small:1", base))
    return checkout


def test_conda_packages_are_locked_activated_and_thin(project, conda_channel, tmp_path):
    project("sync", env={"CONDA_OVERRIDE_CUDA": "11.8"})
    script = [
        "sh",
        "-c",
        "toolkit; echo $TOOLKIT_HOME $SEED; cat $CONDA_PREFIX/linked; grep -r secret $CONDA_PREFIX; true",
    ]
    shown = "11.8 /sifman/environment\n/sifman/environment/toolkit 7\nlinked\n"
    assert project("run", ".", *script).stdout == shown
    assert json.loads(project("info", ".", "--json").stdout)["cuda"] == "11.8"
    lock = project.read("sifman.lock")
    assert [word for word in ("secret", conda_channel.rpartition("/")[2]) if word in lock] == []

    add_package(tmp_path / "channel", "extra", "1", {"bin/extra": "#!/bin/sh\necho extra"}, [])
    project("add", "extra")  # on a node that has no GPU
    assert project.person.call(project.folder / ".sifman/default/bin/extra").stdout == "extra\n"
    project("remove", "extra")
    assert (project.read("environment.yml"), project.read("sifman.lock")) == (FILE, lock)

    (tmp_path / "channel/noarch/repodata.json").unlink()
    clone = project.clone(project.person)
    elsewhere = {"XDG_DATA_HOME": clone.folder / "data", "RATTLER_CACHE_DIR": clone.folder / "cache"}
    assert clone("run", "--locked", ".", *script, env=elsewhere).stdout == shown
    assert "nothing" in project("add", "nothing", status=1, code="conda-failed").stderr


@both_tools
@pytest.mark.huge
def test_the_pip_section_is_locked_too_and_leaves_condas_packages(project, index):
    project.make_package("hello")
    project.write("environment.yml", "dependencies:\n  - python=3.11\n  - pip:\n    - -e .\n")
    index.add("tool", "1", ["setuptools"], script="tool = tool:main")
    project("add", "--pip", "tool")
    assert [package["name"] for package in project.locked()["packages"]] == ["tool"]
    assert project("run", ".", "sh", "-c", "tool; demo").stdout == "tool 1\nhello\n"
    assert "sifman add" in project("run", ".", "pip", "install", "tiny", status=1).stderr
    project("pull", "-o", "whole.sif", ".")
    assert project("run", "whole.sif", "sh", "-c", "tool; demo").stdout == "tool 1\nhello\n"
