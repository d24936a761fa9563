"""Where the tests' programs are. `python -m tests.lab.setup` puts them there."""

import os
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# Outside the checkout, because the lab's ordinary accounts must reach it and conda prefixes cannot move.
TOOLS = Path(os.environ.get("LAB_TOOLS") or f"/var/tmp/sifman-lab-{os.getuid()}")
CHANNEL = TOOLS / "channel"
WHEELS = TOOLS / "wheels"
DEBIAN = TOOLS / "debian"
PYTHON_CHANNEL = TOOLS / "python-channel"
CUDA_WHEEL = TOOLS / "cuda-wheel"
CONDOR = TOOLS / "htcondor"
HANGING_HELPER = TOOLS / "hanging-squashfuse"
BUILDAH = TOOLS / "buildah"
MPI = TOOLS / "mpich"
OTHER_MPICH = TOOLS / "other-mpich"
OPEN_MPI = TOOLS / "open-mpi"
PYTORCH = TOOLS / "pytorch"
COSIGN = TOOLS / "cosign"
CUDA_TOOLS = TOOLS / "cuda-tools"
SYFT = TOOLS / "syft"
MICROMAMBA = TOOLS / "micromamba"
ENGINES = TOOLS / "engines"
ROCM = TOOLS / "rocm"
PYTHON_2 = TOOLS / "python-2.7"
SYSTEM_PYTHON = "/usr/bin/python3"

RUNTIMES = {
    "apptainer-1.1": "apptainer=1.1",
    "apptainer-1.4": "apptainer=1.4.5",
    "singularityce-3.9": "singularityce=3.9.5",
    "singularity-3.8": "singularity=3.8.6",
}
APPTAINER = "apptainer-1.4"


def find(program):
    folders = [DEBIAN / "usr/bin", DEBIAN / "bin", TOOLS / APPTAINER / "bin", CUDA_TOOLS / "bin", SYFT / "bin"]
    folders.append(COSIGN / "bin")
    return shutil.which(program, path=os.pathsep.join([*map(str, folders), *os.get_exec_path(), "/usr/sbin"]))


def missing(reason):
    """Skip the test; in CI, where every part must be there, fail it."""
    import pytest  # noqa: PLC0415  (make demo runs without it)

    if os.environ.get("CI") == "true":
        pytest.fail(f"missing part: {reason}")
    pytest.skip(reason)


def need(program):
    return find(program) or missing(f"{program} is not installed: run make lab and make test")
