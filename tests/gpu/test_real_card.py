"""On a real card. None of these needs a network, and only the last needs a container runtime."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from sifman.base.programs import run_command
from sifman.gpu import local, probe
from sifman.gpu.report import FRAMEWORKS, DeviceReport, QueriedGpu, add_framework
from sifman.gpu.tables import format_version, parse_version, tables
from tests.lab import software
from tests.lab.images import Image, file, layer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.path.exists("/proc/driver/nvidia/version"), reason="this node has no NVIDIA driver"),
]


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
    from_kernel, from_smi = local.kernel_inventory(), local.smi_inventory(shutil.which("nvidia-smi"), os.environ)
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


def test_the_kernel_runs_in_a_container(sifman, card, tmp_path):
    if not any(shutil.which(name, path=sifman.env["PATH"]) for name in ("apptainer", "singularity")):
        pytest.skip("this node has no container runtime")
    image = Image([software.shell(), software.python(), software.libc()], {"Env": software.PYTHON_ENV})
    report = json.loads(sifman("gpus", "--json", archive(tmp_path, image)).stdout)
    assert (card["uuid"], True) in [(gpu["uuid"], gpu["kernel"]) for gpu in report["gpus"]]
    assert report["library"].startswith("/.singularity.d/libs/")
