"""sifman as users get it: built from a copy of the checkout, and installed outside it, offline."""

import os
import shutil
import subprocess
import sys

from tests.lab.tools import CHECKOUT, SYSTEM_PYTHON, WHEELS, missing

_OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_CONFIG_FILE": os.devnull}


def call(*command, **options):
    done = subprocess.run(
        command, env={**os.environ, **_OFFLINE}, capture_output=True, text=True, umask=0o022, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def copy_checkout(target):
    shutil.copytree(CHECKOUT, target, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    shutil.rmtree(target / "build", ignore_errors=True)
    return target


def build(folder):
    """The sdist, and the wheel made from it."""
    if not WHEELS.exists():
        missing(f"no wheels for {SYSTEM_PYTHON}: run make test")
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", copy_checkout(folder / "source"))
    return next(folder.glob("dist/*.tar.gz")), next(folder.glob("dist/*.whl"))


def install(what, venv):
    call(SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv)
    call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", what)
    return venv / "bin/sifman"
