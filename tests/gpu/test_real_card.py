"""On a real card. None of these needs a network, and only the last two need a container runtime."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from sifman.base.programs import run_command
from sifman.gpu import probe
from sifman.gpu.nvidia import driver
from sifman.gpu.report import FRAMEWORKS, DeviceReport, QueriedGpu, add_framework
from sifman.gpu.tables import format_version, parse_version, tables
from tests.lab import gpu_code, software
from tests.lab.images import Image, file, layer
from tests.lab.tools import find

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.path.exists("/proc/driver/nvidia/version"), reason="this node has no NVIDIA driver"),
]
_NO_USABLE_CODE = (35, 209, 222, 223)
"""CUDA's errors for: a driver that is too old, no kernel image, PTX that is too new, and PTX switched off."""


@pytest.fixture
def sifman(sifman):
    sifman.env["PATH"] += f":{os.environ['PATH']}"
    sifman.env["PYTHONPATH"] = os.pathsep.join(sys.path)
    return sifman


@pytest.fixture
def card():
    fields = ("name", "uuid", "compute_cap", "driver_version", "pci.bus_id", "memory.total")
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return dict(zip(fields, subprocess.check_output(query, text=True).splitlines()[0].split(", ")))


def archive(folder, image):
    with tarfile.open(folder / "image.tar", "w") as packed:
        packed.add(image.write_layout(folder / image.digest[-12:]), ".")
    return f"oci-archive:{folder}/image.tar"


def test_the_kernel_runs_and_the_query_agrees_with_nvidia_smi(sifman, card):
    report = json.loads(sifman("gpus", "--json", env={"CUDA_VISIBLE_DEVICES": card["uuid"][:12]}).stdout)
    (gpu,) = report["gpus"]
    assert (gpu["name"], gpu["uuid"], gpu["capability"]) == (card["name"], card["uuid"], card["compute_cap"])
    assert (gpu["kernel"], report["driver"]) == (True, card["driver_version"])
    assert card["pci.bus_id"].lower().endswith(gpu["pci_bus_id"].lower())
    assert 0.9 < (gpu["memory"] >> 20) / int(card["memory.total"]) <= 1
    assert gpu["multiprocessors"] > 0


def test_no_visible_device_is_put_in_words(sifman):
    assert "error 100: CUDA sees no GPU" in sifman("gpus", env={"CUDA_VISIBLE_DEVICES": ""}, status=1).stderr


def test_the_kernels_files_and_the_tables_agree_with_nvidia_smi(card):
    from_kernel, from_smi = driver.kernel_inventory(), driver.smi_inventory(shutil.which("nvidia-smi"), os.environ)
    assert from_kernel.driver == from_smi.driver == card["driver_version"]
    assert card["name"] in [gpu.name for gpu in from_kernel.cards]
    assert tables().model(card["name"]).capability in (None, card["compute_cap"])
    assert tables().cuda_of(from_smi.driver) <= parse_version(from_smi.cuda)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_real_framework_computes_on_the_card(name):
    if not probe.is_installed(name):
        pytest.skip(f"{name} is not installed")
    report = DeviceReport(gpus=[QueriedGpu()])
    add_framework(
        report,
        name,
        run_command([sys.executable, "-", name], 280, env=os.environ, input=Path(probe.__file__).read_bytes()),
    )
    assert (report.problems, report.unchecked) == ([], [])


def test_check_judges_this_node(sifman, card, tmp_path):
    newest = tables().cuda_of(card["driver_version"])
    for cuda, level in [(newest, "ok"), ((newest[0], 99), "warn")]:
        image = Image([layer(file("x"))], {"Env": [f"CUDA_VERSION={format_version(cuda)}"]})
        assert json.loads(sifman("check", archive(tmp_path, image), "--json").stdout)["verdict"] == level


def test_the_verdict_on_the_installed_pytorch_is_what_happens(sifman):
    if not probe.is_installed("torch"):
        pytest.skip("torch is not installed")
    training = "import torch; net = torch.nn.Linear(8, 1).cuda(); net(torch.ones(4, 8).cuda()).sum().backward()"
    has_trained = subprocess.run([sys.executable, "-c", training], check=False).returncode == 0
    site = importlib.metadata.distribution("torch").locate_file("")
    report = json.loads(sifman("check", "--json", site, status=0 if has_trained else 1).stdout)
    assert (report["basis"], report["verdict"] == "unknown") == ("contents", False)


@pytest.fixture
def _with_runtime(sifman):
    if not any(shutil.which(name, path=sifman.env["PATH"]) for name in ("apptainer", "singularity")):
        pytest.skip("this node has no container runtime")


@pytest.mark.usefixtures("_with_runtime")
@pytest.mark.parametrize("targets", gpu_code.BUILDS)
def test_the_verdict_on_a_library_is_what_happens_when_its_kernel_is_launched(sifman, targets, tmp_path):
    nvcc = find("nvcc")
    if not nvcc or parse_version(cuda := gpu_code.cuda_of(nvcc)) < (12, 9):
        pytest.skip("this node has no nvcc 12.9 or later")
    as_pytorch = gpu_code.installed(gpu_code.torch(cuda=cuda, code=gpu_code.compiled(nvcc, targets)))
    layers = [software.shell(), software.python(), software.libc(), layer(*as_pytorch)]
    image = archive(tmp_path, Image(layers, {"Env": software.PYTHON_ENV}))
    launch = f"import ctypes; print(ctypes.CDLL('/{gpu_code.SITE}/torch/lib/libtorch_cuda.so').launch())"

    def runs(*flags):
        status = int(
            sifman("run", "--no-check", "--env=CUDA_CACHE_DISABLE=1", *flags, image, "python", "-c", launch).stdout
        )
        assert status in (0, *_NO_USABLE_CODE), f"the launch has failed for another reason, with error {status}"
        return status == 0

    has_run, has_run_without_ptx = runs(), runs("--env=CUDA_DISABLE_PTX_JIT=1")
    report = json.loads(sifman("check", "--json", image, status=0 if has_run else 1).stdout)
    has_full_driver = tables().cuda_of(driver.kernel_inventory().driver) >= parse_version(cuda)
    happened = "fail" if not has_run else "ok" if has_run_without_ptx and has_full_driver else "warn"
    assert report["verdict"] == happened, report["reasons"]


@pytest.mark.usefixtures("_with_runtime")
def test_the_kernel_runs_in_a_container(sifman, card, tmp_path):
    image = Image([software.shell(), software.python(), software.libc()], {"Env": software.PYTHON_ENV})
    report = json.loads(sifman("gpus", "--json", archive(tmp_path, image)).stdout)
    assert (card["uuid"], True) in [(gpu["uuid"], gpu["kernel"]) for gpu in report["gpus"]]
    assert report["library"].startswith("/.singularity.d/libs/")
