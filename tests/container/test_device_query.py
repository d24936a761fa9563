"""`sifman gpus`, through a real `--nv` and a stand-in driver."""

import json

import pytest

from sifman.container import device_query
from tests.lab import software
from tests.lab.driver import GEFORCE, libcuda, ngc_pytorch, stand_in_driver, uuid
from tests.lab.gpu_code import installed, torch
from tests.lab.images import Image, file, layer
from tests.lab.sessions import new_session

# As much of each framework as the query uses. SEES sets how many GPUs it finds.
FRAMEWORKS = {
    "torch": """
class cuda:
    is_available = staticmethod(lambda: SEES > 0)
    device_count = staticmethod(lambda: SEES)
class Tensor(int):
    __add__ = lambda self, other: Tensor(int(self) + other)
    item = int.__int__
def ones(size, device):
    if "BROKEN" in os.environ:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\\nMore advice")
    return Tensor(1)
""",
    "tensorflow": """
class config:
    list_physical_devices = staticmethod(lambda kind: [kind] * SEES)
""",
    "jax": """
class Device:
    platform = "gpu"
devices = lambda: [Device()] * SEES
def device_put(value, device):
    if "COMPLAINT" in os.environ:
        raise RuntimeError(os.environ["COMPLAINT"])
    return value
""",
}


@pytest.fixture
def with_python(registry):
    def push(*members, python=software.python, Env=()):
        image = Image([software.busybox(), python(), layer(*members)], {"Env": [*software.PYTHON_ENV, *Env]})
        return registry.push(f"test/python:{image.digest[-12:]}", image)

    return push


def framework(name):
    start = 'import os\nprint("a banner")\n__version__ = "1.2"\nSEES = int(os.environ.get("SEES", 2))\n'
    return file(f"opt/packages/{name}/__init__.py", start + FRAMEWORKS[name])


def query(sifman, *arguments, **options):
    return json.loads(sifman("gpus", "--json", *arguments, **options).stdout)


def test_the_host_is_queried_through_the_driver(sifman, node):
    libraries = node("535.104.05").parent / "lib"
    report = query(sifman, env={"LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": "GPU-a1a1"})
    assert (report["ok"], report["driver"], report["cuda"]) == (True, "535.104.05", "12.2")
    assert report["library"] == str(libraries / "libcuda.so.1")
    facts = ("NVIDIA A100-SXM4-40GB", uuid(1), 40960 << 20, "0000:08:00.0", "8.0", 108, True)
    assert [tuple(gpu.values()) for gpu in report["gpus"]] == [facts]


def test_every_runtime_brings_the_granted_gpus_into_the_image(anyone, python_image, outside):
    anyone.env["PATH"] = f"{stand_in_driver(outside / 'driver', cards=4)}:{anyone.env['PATH']}"
    anyone.write(anyone.home / "json.py", "raise SystemExit('the user has a file of this name')")
    report = query(anyone, python_image, env={"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "2,3"})
    assert [(gpu["uuid"], gpu["kernel"]) for gpu in report["gpus"]] == [(uuid(2), True), (uuid(3), True)]
    assert report["library"] == "/.singularity.d/libs/libcuda.so.1"


def test_python_2_7_serves(sifman, node, with_python):
    node()
    image = with_python(framework("tensorflow"), python=software.python_2, Env=["PYTHONPATH=/opt/packages"])
    assert "Python 2.7" in sifman("run", image, "python", "-V").stderr
    shown = sifman("gpus", image).stdout
    assert shown.count("gave the right result") == 2
    assert "TensorFlow  1.2 sees 2 GPUs" in shown


def test_without_python_nvidia_smi_answers_and_the_gap_is_named(sifman, node, image):
    node("470.57.02")
    report = query(sifman, image, env={"CUDA_VISIBLE_DEVICES": "GPU-a1a1a1a1"})
    assert [(gpu["uuid"], gpu["kernel"]) for gpu in report["gpus"]] == [(uuid(1), None)]
    assert "no Python" in report["unchecked"][0]


@pytest.mark.huge
def test_each_framework_must_see_every_gpu(sifman, node, with_python):
    node()
    image = with_python(*map(framework, FRAMEWORKS), Env=["PYTHONPATH=/opt/packages"])
    report = query(sifman, image)
    gpus_seen = {entry["name"]: entry["gpus"] for entry in report["frameworks"]}
    assert gpus_seen == {"TensorFlow": 2, "PyTorch": 2, "JAX": 2}
    assert sifman("gpus", "--env", "SEES=1", image, status=1).stderr.count("sees 1 of the 2 GPUs") == 3
    assert "no kernel image for this GPU" in sifman("gpus", "--env", "BROKEN=1", image, status=1).stderr


@pytest.mark.parametrize(
    ("complaint", "cause", "remedy"),
    [
        ("something new", "something new", "import jax"),
        ("libcudnn.so.9: cannot open shared object file", "library that it needs", "jax[cuda12]"),
        ("INTERNAL: CustomCall failed:\nCouldn't find a suitable version of ptxas.", "ptxas", "nvidia-cuda-nvcc"),
        ("UNAVAILABLE: No PTX compilation provider is available.", "ptxas", "nvidia-cuda-nvcc"),
    ],
)
def test_a_framework_that_fails_is_told_the_cause(sifman, node, with_python, complaint, cause, remedy):
    node()
    image = with_python(framework("jax"), Env=["PYTHONPATH=/opt/packages"])
    (problem,) = query(sifman, "--env", f"COMPLAINT={complaint}", image, status=1)["problems"]
    assert (cause in problem["cause"], remedy in problem["remedy"]) == (True, True), problem


@pytest.mark.huge
def test_a_build_for_the_cpu_is_named_as_the_cause(sifman, node, with_python):
    node()
    contents = installed(torch("2.14.1+cpu", None), "opt/packages")
    image = with_python(framework("torch"), *contents, Env=["PYTHONPATH=/opt/packages"])
    assert "0 of the 2 GPUs: it is built for the CPU" in sifman("gpus", "--env", "SEES=0", image, status=1).stderr


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cuInit 34", "stub"),
        ("cuInit 803", "does not match the kernel's driver"),
        ("cuInit 804", "forward compatibility does not work"),
        ("cuInit 999", "nvidia-uvm"),
        ("cuInit 4711", "error 4711"),
        ("cuInit crash", "ended early"),
        ("cuCtxCreate_v2 46", "busy"),
        ("cuModuleLoadData 209", "no kernel image"),
        ("cuLaunchKernel wrong", "GPU 1 gave a wrong result"),
    ],
)
def test_a_fault_gets_a_cause_and_a_remedy(sifman, node, fault, words):
    env = {"LD_LIBRARY_PATH": node().parent / "lib", "STAND_IN_FAULT": fault}
    stderr = sifman("gpus", env=env, status=1).stderr
    assert words in stderr
    assert "\ntry: " in stderr


def test_a_driver_that_hangs_is_given_up(sifman, node, monkeypatch):
    env = {**sifman.env, "LD_LIBRARY_PATH": node().parent / "lib", "STAND_IN_FAULT": "cuInit hang"}
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(device_query, "QUERY_SECONDS", 0.5)
    (problem,) = device_query.query_host(new_session()).problems
    assert "query hangs" in problem.cause


def test_fewer_gpus_than_granted_fail_unless_they_are_mig_devices(sifman, node):
    env = {"LD_LIBRARY_PATH": node().parent / "lib", "CUDA_VISIBLE_DEVICES": "0,5"}
    assert "found 1 GPU" in sifman("gpus", env=env, status=1).stderr
    report = query(sifman, env={**env, "STAND_IN_MIG": "1"})
    assert report["gpus"][0]["uuid"].startswith("MIG-b0b0")
    assert "MIG" in report["unchecked"][0]


@pytest.mark.huge
def test_the_report_names_the_forward_library_and_fails_where_that_cannot_serve(sifman, node, with_python):
    path = "/usr/local/cuda/compat/libcuda.so.1"
    image = with_python(file(path, libcuda(cuda=(13, 0))), Env=ngc_pytorch("25.09", "13.0.1", "580.82.07")["Env"])
    node("535.104.05")
    report = query(sifman, image)
    assert (report["library"], report["driver"], report["cuda"]) == (path, "535.104.05", "13.0")
    node("535.104.05", GEFORCE)
    assert "driver 580" in sifman("gpus", image, status=1).stderr


def test_a_login_node_and_a_job_without_a_grant_say_how_to_get_a_gpu(sifman, node, store):
    for arguments in ([], ["nvcr.io/nvidia/pytorch:24.10-py3"]):
        stderr = sifman("gpus", *arguments, status=1, code="no-gpu").stderr
        assert "no driver" in stderr
        assert "srun --gres=gpu:1" in stderr
    node()
    assert "Slurm" in sifman("gpus", env={"SLURM_JOB_ID": "7"}, status=1, code="gpu-not-granted").stderr
