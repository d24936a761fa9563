"""`check .` judges the PyTorch of a project: by the lock file until it is installed, and then by its code."""

import json

import pytest

from sifman.base.rattler import PinnedPackage
from sifman.environments.check import locked_torch
from sifman.environments.lock import LockedPackage, PlatformLock
from tests.lab.gpu_code import torch


@pytest.mark.parametrize(
    ("versions", "built_for", "oldest"),
    [
        ({"torch": "2.14.1", "nvidia-cuda-runtime": "13.0.96"}, "CUDA 13.0", (7, 5)),
        ({"torch": "2.8.0", "nvidia-cuda-runtime-cu12": "12.8.90"}, "CUDA 12.8", (7, 0)),
        ({"torch": "2.11.0+cu128"}, "CUDA 12.8", (7, 5)),
        ({"torch": "2.11.0+cu126"}, "CUDA 12.6", ()),
        ({"torch": "2.11.0+cpu"}, "the CPU", ()),
        ({"torch": "2.8.0+rocm6.4"}, "ROCm 6.4", ()),
        ({"torch": "1.12.0"}, "CUDA", ()),
    ],
)
def test_a_lock_tells_what_its_torch_is_built_for(versions, built_for, oldest):
    locked = locked_torch(PlatformLock("", packages=[LockedPackage(*item) for item in versions.items()]))
    assert (locked.built_for, locked.min_capability) == (built_for, oldest)


@pytest.mark.parametrize(
    ("build", "built_for"),
    [("cuda126_mkl_py312_h1_300", "CUDA 12.6"), ("py3.11_cuda11.8_cudnn8.7.0_0", "CUDA 11.8"), ("cpu_mkl", "the CPU")],
)
def test_so_does_the_build_of_a_conda_package(build, built_for):
    assert (
        locked_torch(PlatformLock("", conda=[PinnedPackage("pytorch", "2.6", build, 0, "", "", 0)])).built_for
        == built_for
    )


@pytest.mark.huge
def test_a_locked_torch_that_will_not_run_is_named_before_and_after_the_sync(project, index):
    def checked(gpu, status=0):
        report = json.loads(project("check", "--json", "--driver=580", f"--gpu={gpu}", ".", status=status).stdout)
        return report["verdict"], report["basis"], report["reasons"][0]

    files = {path: data for path, data in torch().items() if path.startswith("torch/")}
    index.add("torch", "2.14.1", ["nvidia-cuda-runtime"], files=files)
    index.add("nvidia_cuda_runtime", "13.0.96")
    project.declare('replace = ["torch"]')
    project.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["torch>=2.14"]\n')
    project("lock")
    reason = "PyTorch 2.14.1 in the lock file is built for CUDA 13.0 and capability 7.5 or newer; a V100 is 7.0"
    assert checked("V100", status=1) == ("fail", "lock", reason)
    project("sync")
    reason = "PyTorch 2.14.1 in this image has code for capability 7.5 to 12.0 and no PTX; a V100 is 7.0"
    assert checked("V100", status=1) == ("fail", "contents", reason)
    assert checked("H100")[:2] == ("ok", "contents")
    packages = json.loads(project("info", "--packages", "--json", ".").stdout)["packages"]
    assert {"torch 2.14.1", "pandas 2"} <= {f"{package['name']} {package['version']}" for package in packages}
