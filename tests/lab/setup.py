"""Fetch what the tests need, without root. Only this step uses the network; a second run does nothing."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import rattler
import requests

from sifman.base import rattler as conda
from sifman.container.install_runtime import CONSTRAINTS
from tests.lab.tools import (
    APPTAINER,
    BUILDAH,
    CHANNEL,
    CHECKOUT,
    CONDOR,
    COSIGN,
    CUDA_TOOLS,
    CUDA_WHEEL,
    DEBIAN,
    ENGINES,
    HANGING_HELPER,
    MICROMAMBA,
    MPI,
    OPEN_MPI,
    OTHER_MPICH,
    PYTHON_2,
    PYTHON_CHANNEL,
    PYTORCH,
    ROCM,
    RUNTIMES,
    SYFT,
    SYSTEM_PYTHON,
    TOOLS,
    WHEELS,
)

DEBIAN_PACKAGES = ["busybox-static", "docker-registry", "environment-modules", "umoci"]
CONDOR_PACKAGES = ["condor", "bash", "dash", "coreutils", "grep", "sed", "util-linux", "fuse3"]
ROCM_PACKAGES = ["librocrand1", "libhsa-runtime64-1", "rocminfo"]
ROCM_PACKAGES += ["clang-tools-19", "libclang-cpp19", "libllvm19", "libz3-4", "libedit2"]  # for the bundler
ENGINE_PACKAGES = ["snakemake==9.27.2", "cwltool==3.3.*", "miniwdl==1.16.*"]
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def main():
    os.umask(0o022)
    if sys.argv[1:2] == ["--python"]:  # VERSION FOLDER, for a machine that lacks it
        conda.install(
            [f"python={sys.argv[2]}"], Path(sys.argv[3]), channels=["conda-forge"], cache=TOOLS / "conda-cache"
        )
        return
    TOOLS.mkdir(parents=True, exist_ok=True)
    if TOOLS.lstat().st_uid != os.getuid():
        sys.exit(f"{TOOLS} belongs to somebody else: set LAB_TOOLS to another folder")
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(fetch_from_debian_and_pypi), pool.submit(fetch_engines)]
        fetch_from_conda()
        if "--sample" not in sys.argv:
            fetch_for_huge_tests()
        for other in others:
            other.result()


def fetch_from_conda():
    for name, spec in RUNTIMES.items():
        step(TOOLS / name, [spec, *CONSTRAINTS], install_runtime)
    step(PYTHON_2, ["python=2.7"], install_packages)
    step(BUILDAH, ["buildah=1.43", "netavark"], install_packages)
    step(MPI, ["mpich=4.2"], install_packages)
    step(OTHER_MPICH, ["mpich=3.4"], install_packages)
    step(COSIGN, ["cosign=3.0"], install_packages)
    step(CUDA_TOOLS, ["cuda-nvcc-impl=13.2", "cuda-cuobjdump"], install_packages)
    step(SYFT, ["syft=1.44"], install_packages)
    step(MICROMAMBA, ["micromamba=2"], install_packages)
    step(HANGING_HELPER, ["squashfuse=0.6.1", "libfuse3=3.18.2"], install_packages)
    step(CHANNEL, [RUNTIMES[APPTAINER], *CONSTRAINTS], mirror_runtime)
    step(PYTHON_CHANNEL, ["python=3.11", "pip"], mirror_channel)


def fetch_for_huge_tests():
    step(OPEN_MPI, ["openmpi=5.0"], install_packages)
    step(PYTORCH, ["python=3.11", "pytorch=2.*=cpu_generic*"], install_packages)


def fetch_from_debian_and_pypi():
    if shutil.which("apt-get"):
        step(DEBIAN, DEBIAN_PACKAGES, unpack_debian)
        step(CONDOR, CONDOR_PACKAGES, unpack_debian_13)
        try:
            step(ROCM, ROCM_PACKAGES, unpack_debian)
        except subprocess.CalledProcessError:
            print("This system has no ROCm packages, so the tests with them skip")
    else:
        print(f"No apt-get here, so tests take these from PATH or skip: {' '.join(DEBIAN_PACKAGES)}")
    if os.path.exists(SYSTEM_PYTHON):
        step(WHEELS, requirements(), download_wheels)
        step(CUDA_WHEEL, ["nvidia-cuda-runtime-cu12==12.4.127"], download_wheels)


def fetch_engines():
    try:
        step(ENGINES, ENGINE_PACKAGES, install_for_every_account)
    except (subprocess.CalledProcessError, FileNotFoundError):
        print(f"The workflow engines need Python 3.11 as {SYSTEM_PYTHON}, so the tests with them skip")


def step(folder, wanted, make):
    stamp = folder / ".complete"
    if stamp.exists() and json.loads(stamp.read_text()) == wanted:
        return
    print(f"Setting up {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    make(folder, wanted)
    stamp.write_text(json.dumps(wanted))


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        yield Path(folder)


def install_packages(folder, specs, constraints=()):
    conda.install(specs, folder, channels=["conda-forge"], cache=TOOLS / "conda-cache", constraints=constraints)


def install_runtime(folder, wanted):
    install_packages(folder, wanted[:1], constraints=wanted[1:])
    # SingularityCE's settings name /usr/sbin/ldconfig, but the stand-in driver brings its own on PATH.
    for settings in folder.glob("etc/singularity/singularity.conf"):
        relay = folder / "libexec/ldconfig"
        relay.write_text('#!/bin/sh\nPATH="$PATH:/sbin" exec ldconfig "$@"\n')
        relay.chmod(0o755)
        text = re.sub(r"(?m)^ldconfig path = .*$", f"ldconfig path = {relay}", settings.read_text())
        settings.unlink()  # it is a hard link into the package cache
        settings.write_text(text)


def mirror_runtime(folder, wanted):
    """With the FUSE helper that hangs as well as the sound one, so that the installer has to choose."""
    mirror_channel(folder, wanted[:1], constraints=wanted[1:])


def mirror_channel(folder, specs, constraints=()):
    """A conda channel with these packages alone, solved with and without the constraints, for tests on loopback."""
    gateway = rattler.Gateway(cache_dir=TOOLS / "conda-cache/index")
    machine = rattler.VirtualPackage.detect()
    indexes = {"noarch": {}}
    solve = partial(rattler.solve, ["conda-forge"], specs, gateway=gateway, virtual_packages=machine)
    records = asyncio.run(solve())
    if constraints:
        records += asyncio.run(solve(constraints=constraints))
    for record in {record.url: record for record in records}.values():
        response = requests.get(record.url, timeout=120)
        response.raise_for_status()
        (folder / record.subdir).mkdir(exist_ok=True)
        (folder / record.subdir / record.file_name).write_bytes(response.content)
        fields = {key: value for key, value in json.loads(record.to_json()).items() if key not in ("url", "channel")}
        section = "packages.conda" if record.file_name.endswith(".conda") else "packages"
        indexes.setdefault(record.subdir, {}).setdefault(section, {})[record.file_name] = fields
    for subdir, index in indexes.items():
        (folder / subdir).mkdir(exist_ok=True)
        (folder / subdir / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, **index}))


@contextmanager
def own_apt(folder, *options):
    """An apt-get that changes nothing on this machine. What it downloads is unpacked into `folder`."""
    with scratch() as work:
        for name in ("lists", "archives"):
            (work / name / "partial").mkdir(parents=True)
        options = (f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "APT::Sandbox::User=root", *options)
        apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
        subprocess.run([*apt, "update"], check=False)  # one dead source need not stop the download
        yield lambda *words: subprocess.check_output([*apt, *words], cwd=work, text=True)
        for package in work.rglob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, folder], check=True)


def unpack_debian(folder, packages):
    with own_apt(folder) as apt:
        apt("download", *packages)


def unpack_debian_13(folder, packages):
    """With all that they need. Debian 12 has no HTCondor, and conda-forge's has no daemons."""
    with own_apt(folder) as apt:
        mirrors = apt("indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        print("This is not Debian, so the HTCondor tests skip")
        return
    (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirrors[0]} trixie main\n")
    (folder / "status").touch()
    own = (
        f"Dir::Etc::SourceList={folder}/sources.list",
        "Dir::Etc::SourceParts=-",
        f"Dir::State::status={folder}/status",
    )
    with own_apt(folder, *own, "Debug::NoLocking=1") as apt:
        apt("install", "--download-only", "--no-install-recommends", "-y", *packages)


def requirements():
    metadata = ConfigParser()
    metadata.read(CHECKOUT / "setup.cfg")
    return ["pip<26", "setuptools>=64", *metadata["options"]["install_requires"].strip().splitlines()]


def download_wheels(folder, wanted):
    """For installing sifman offline, with the one Python that every account can run."""
    command = [sys.executable, "-m", "pip", "--python", SYSTEM_PYTHON, "download", "-qq", "-d", folder]
    subprocess.run([*command, *wanted], check=True)


def install_for_every_account(folder, wanted):
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-qq", "--no-compile", *wanted], check=True)


if __name__ == "__main__":
    main()
