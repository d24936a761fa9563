"""A real micromamba, to compare with, and small channels on disk."""

import json
import subprocess

from tests.lab.packages import add_package
from tests.lab.tools import MICROMAMBA, missing


def new_channel(folder, *packages):
    """Make a channel of packages, each given by its name, its version and what it needs, and return its address."""
    (folder / "noarch").mkdir(parents=True)
    (folder / "noarch/repodata.json").write_text("{}")
    for name, version, *depends in packages:
        add_package(folder, name, version, {f"bin/{name}": f"#!/bin/sh\necho {name} {version}"}, depends)
    return folder.as_uri()


def create(file, prefix, *options):
    """Have micromamba install a file's packages."""
    program = MICROMAMBA / "bin/micromamba"
    if not program.exists():
        missing("micromamba is not installed: run make test")
    command = [program, "create", "--no-rc", "-y", "-r", f"{prefix}-root", "-p", prefix, "-f", file, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return installed_in(prefix)


def installed_in(prefix):
    """The address of each package in an environment."""
    return sorted(json.loads(record.read_text())["url"] for record in prefix.glob("conda-meta/*.json"))
