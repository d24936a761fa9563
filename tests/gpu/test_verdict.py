"""Real images, by their configuration, against real nodes."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sifman.base.json_object import JsonObject
from sifman.base.oci import ImageConfig
from sifman.base.reference import parse_reference
from sifman.container.compatibility import requirements_of
from sifman.gpu.node_info import GpuDevice, NodeInfo, parse_gpu
from sifman.gpu.tables import parse_version, tables
from sifman.gpu.verdict import check_compatibility
from sifman.images.facts import ImageFacts
from tests.lab.driver import ngc_pytorch
from tests.lab.sessions import default_settings

OLD_TARGETS = "5.2 6.0 6.1 7.0 7.5 8.0 8.6+PTX"
REQUIRE = "NVIDIA_REQUIRE_CUDA=cuda>={} brand=tesla,driver>={},driver<{}"
IMAGES = {
    "nvcr.io/nvidia/pytorch:20.06-py3": ngc_pytorch("20.06", "11.0.167", "450.36.06", "5.2 6.0 6.1 7.0 7.5 8.0+PTX"),
    "nvcr.io/nvidia/pytorch:21.12-py3": ngc_pytorch("21.12", "11.5.0.029", "495.29.05", OLD_TARGETS),
    "nvcr.io/nvidia/pytorch:24.10-py3": ngc_pytorch("24.10", "12.6.2.004", "560.35.03", "5.2 6.0 7.0 7.5 8.0 9.0+PTX"),
    "nvcr.io/nvidia/pytorch:25.01-py3": ngc_pytorch("25.01", "12.8.0.038", "570.86.10"),
    "nvcr.io/nvidia/pytorch:25.09-py3": ngc_pytorch("25.09", "13.0.1.012", "580.82.07"),
    "nvcr.io/nvidia/tensorflow:25.02-tf2-py3": {"Env": ["CUDA_VERSION=12.8.0.038", "CUDA_DRIVER_VERSION=570.86.10"]},
    "nvcr.io/nvidia/tensorflow:21.12-tf2-py3": {"Env": ["CUDA_VERSION=11.5.0.029", "CUDA_DRIVER_VERSION=495.29.05"]},
    "nvidia/cuda:10.1-base": {"Env": ["CUDA_VERSION=10.1.243", REQUIRE.format("10.1", 396, 397)]},
    "nvidia/cuda:11.8.0-base": {"Env": ["CUDA_VERSION=11.8.0", REQUIRE.format("11.8", 450, 451)]},
    "tensorflow/tensorflow:1.12.0-gpu": {"Env": ["CUDA_VERSION=9.0.176", "NVIDIA_REQUIRE_CUDA=cuda>=9.0"]},
    "tensorflow/tensorflow:latest": {},
    "pytorch/pytorch:2.1.0-cuda12.1-cudnn8-runtime": {},
    "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-devel": {"Env": ["CUDA_VERSION=12.8.1"]},
    "pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime": {},
    "pytorch/pytorch:2.11.0-cuda12.6-cudnn9-devel": {"Env": ["CUDA_VERSION=12.6.3"]},
    "nvcr.io/nvidia/tensorrt:25.01-py3": {"Env": ["CUDA_VERSION=12.8.0.038", "NVIDIA_TENSORRT_VERSION=25.01"]},
    "nvcr.io/nvidia/tensorrt:24.09-py3": {"Env": ["CUDA_VERSION=12.6.1.006", "NVIDIA_TENSORRT_VERSION=24.09"]},
    "nvidia/cuda:12.8.1-base": {"Env": ["CUDA_VERSION=12.8.1", REQUIRE.format("12.8", 470, 471)]},
    "rocm/pytorch:rocm6.4_ubuntu24.04": {},
    "ubuntu:24.04": {},
    # Made up:
    "x.io/stale:label": {"Env": ["NVIDIA_REQUIRE_CUDA=cuda>=9.0"], "Labels": {"com.nvidia.cuda.version": "9.0"}},
    "x.io/stale:list": {"Env": ["CUDA_VERSION=12.2.0", "TORCH_CUDA_ARCH_LIST=8.0;8.6"]},
    "x.io/own:extensions": ngc_pytorch("25.01", "12.8.0.038", "570.86.10", "9.0 10.0"),
    "x.io/bare:12.2": {"Env": ["CUDA_VERSION=12.2.0"]},
    "x.io/future:13.9": {"Env": ["CUDA_VERSION=13.9.0"]},
    "x.io/future:14.0": {"Env": ["CUDA_VERSION=14.0.0"]},
    "x.io/future:27.10": ngc_pytorch("27.10", "14.0.0", "650.10"),
}


def facts_of(ending):
    (name,) = [name for name in IMAGES if name.endswith(ending)]
    config = ImageConfig.read(JsonObject(IMAGES[name], name))
    return ImageFacts(name, reference=parse_reference(name), config=config, architecture="amd64")


def verdict(facts, driver, gpu, **node_fields):
    cards = tuple(map(parse_gpu, gpu.split("+"))) if gpu else ()
    node = NodeInfo("amd64", driver=driver, cards=cards, **node_fields)
    return check_compatibility(requirements_of(facts, default_settings()), node)


@pytest.mark.parametrize(
    ("image", "driver", "gpu", "level", "runs", "code", "fact"),
    [
        ("21.12-tf2-py3", "535.104.05", "A100", "ok", True, "driver-ok", "CUDA 11.5"),
        ("21.12-tf2-py3", "610.43.02", "V100", "ok", True, "driver-ok", "CUDA 11.5"),
        ("21.12-tf2-py3", "495.29.05", "8.9", "ok", True, "gpu-ok", "8.9"),
        ("21.12-tf2-py3", "470.57.02", "GeForce RTX 3090", "warn", True, "minor-version-compat", "470.57.02"),
        ("21.12-tf2-py3", "450.80.02", "A100", "warn", True, "minor-version-compat", "450.80.02"),
        ("21.12-tf2-py3", "450.51.06", "A100", "warn", True, "forward-compat", "450.51.06"),
        ("21.12-tf2-py3", "418.87.01", "Tesla V100-PCIE-32GB", "warn", True, "forward-compat", "418.87.01"),
        ("21.12-tf2-py3", "440.33.01", "RTX 2080 Ti", "fail", False, "forward-compat-wrong-gpu", "RTX 2080 Ti"),
        ("21.12-tf2-py3", "410.48", "V100", "fail", False, "driver-too-old", "450.80.02"),
        ("21.12-tf2-py3", "535.104.05", "H100", "warn", False, "gpu-newer-than-cuda", "H100"),
        ("21.12-tf2-py3", "470.57.02", "K80", "warn", True, "gpu-untested", "capability 6.0"),
        ("20.06-py3", "450.36.06", "T4", "ok", True, "driver-ok", "CUDA 11.0"),
        ("21.12-py3", "535.104.05", "L40S", "ok", True, "gpu-ok", "L40S"),
        ("24.10-py3", "560.35.03", "V100", "ok", True, "gpu-ok", "V100"),
        ("24.10-py3", "535.104.05", "A100", "warn", True, "minor-version-compat", "535.104.05"),
        ("24.10-py3", "470.57.02", "A100", "warn", True, "forward-compat", "470.57.02"),
        ("24.10-py3", "470.57.02", "8.0", "warn", True, "forward-compat", "470.57.02"),
        ("24.10-py3", "470.57.02", "8.6", "warn", False, "forward-compat-doubtful", "data-centre"),
        ("24.10-py3", "470.57.02", "NVIDIA RTX A6000", "warn", False, "forward-compat-doubtful", "data-centre"),
        ("24.10-py3", "510.47.03", "A100", "warn", False, "forward-compat-doubtful", "branch 510"),
        ("24.10-py3", "470.57.02", "K80", "fail", False, "gpu-too-old-for-cuda", "11.8"),
        ("24.10-py3", "570.86.10", "B200", "warn", False, "gpu-newer-than-cuda", "B200"),
        ("pytorch:25.01-py3", "570.86.10", "V100", "fail", False, "torch-lacks-gpu", "7.5"),
        ("pytorch:25.01-py3", "570.86.10", "V100+A100", "warn", False, "torch-lacks-gpu", "V100"),
        ("25.02-tf2-py3", "570.86.10", "P100", "fail", False, "gpu-too-old-for-image", "capability 7.5"),
        ("25.09-py3", "470.57.02", "A100", "fail", False, "driver-too-old", "580"),
        ("25.09-py3", "535.104.05", "H100", "warn", True, "forward-compat", "535.104.05"),
        ("25.09-py3", "570.133.07", "NVIDIA GeForce RTX 4090", "fail", False, "forward-compat-wrong-gpu", "RTX 4090"),
        ("25.09-py3", "580", "NVIDIA RTX PRO 6000 Blackwell", "ok", True, "driver-ok", "CUDA 13.0"),
        ("25.09-py3", "580.95.05", "NVIDIA TITAN V", "fail", False, "gpu-too-old-for-cuda", "12.9"),
        ("25.09-py3", "580.95.05", "15.0", "warn", False, "gpu-newer-than-cuda", "15.0"),
        ("25.09-py3", "580.95.05", "NVIDIA Z9000", "unknown", True, "gpu-not-in-tables", "Z9000"),
        ("25.09-py3", "580.95.05", "", "unknown", True, "gpu-unknown", ""),
        ("25.09-py3", None, "", "unknown", False, "driver-unknown", "580"),
        ("25.09-py3", "", "", "warn", True, "no-gpu", "CUDA 13.0"),
        ("10.1-base", "410.48", "GTX 1080 Ti", "fail", False, "forward-compat-wrong-gpu", "418.39"),
        ("10.1-base", "410.48", "P100", "warn", True, "forward-compat", "410.48"),
        ("11.8.0-base", "470.57.02", "K80", "warn", True, "minor-version-compat", "470.57.02"),
        ("11.8.0-base", "520.61.05", "3.0", "fail", False, "gpu-too-old-for-cuda", "10.2"),
        ("1.12.0-gpu", "384.81", "K80", "ok", True, "driver-ok", "CUDA 9.0"),
        ("1.12.0-gpu", "375.26", "K80", "fail", False, "driver-too-old", "384.81"),
        ("1.12.0-gpu", "535.104.05", "T4", "ok", True, "gpu-ok", "T4"),
        ("1.12.0-gpu", "535.104.05", "A100", "warn", False, "gpu-newer-than-cuda", "A100"),
        ("tensorflow:latest", None, "", "ok", True, "cpu-only", ""),
        ("cudnn8-runtime", "535.104.05", "A100", "unknown", True, "cuda-inferred", "its tag suggests 12.1"),
        ("cudnn8-runtime", "418.39", "V100", "warn", False, "driver-too-old", "525"),
        ("own:extensions", "570.86.10", "A100", "warn", True, "torch-may-lack-gpu", "9.0 10.0"),
        ("2.8.0-cuda12.8-cudnn9-devel", "570.86.10", "P100", "fail", False, "gpu-too-old-for-image", "7.0"),
        ("2.8.0-cuda12.8-cudnn9-devel", "570.86.10", "V100", "ok", True, "gpu-ok", "V100"),
        ("2.11.0-cuda12.8-cudnn9-runtime", "570.86.10", "V100", "fail", False, "gpu-too-old-for-image", "7.5"),
        ("2.11.0-cuda12.6-cudnn9-devel", "570.86.10", "P100", "ok", True, "gpu-ok", "P100"),
        ("tensorrt:25.01-py3", "570.86.10", "V100", "fail", False, "gpu-too-old-for-image", "7.5"),
        ("tensorrt:24.09-py3", "570.86.10", "V100", "ok", True, "gpu-ok", "V100"),
        ("tensorrt:24.09-py3", "570.86.10", "P100", "fail", False, "gpu-too-old-for-image", "7.0"),
        ("12.8.1-base", "470.57.02", "A100", "warn", True, "forward-compat", "470.57.02"),
        ("12.8.1-base", "510.47.03", "A100", "warn", False, "forward-compat-doubtful", "branch 510"),
        ("12.8.1-base", None, "MI250X", "fail", False, "wrong-vendor", "AMD"),
        ("rocm6.4_ubuntu24.04", None, "MI250X", "unknown", True, "gpu-code-unknown", "ROCm"),
        ("rocm6.4_ubuntu24.04", "570.86.10", "A100", "warn", False, "wrong-vendor", "ROCm 6.4"),
        ("ubuntu:24.04", "535.104.05", "A100", "unknown", False, "cuda-unknown", ""),
        ("stale:label", "390.46", "K80", "unknown", False, "cuda-unknown", ""),
        ("stale:list", "535.104.05", "T4", "warn", True, "torch-may-lack-gpu", "TORCH_CUDA_ARCH_LIST"),
        ("bare:12.2", "470.57.02", "A100", "warn", False, "forward-compat-doubtful", "may lack"),
        ("future:13.9", "580.95.05", "H100", "warn", True, "minor-version-compat", "580.95.05"),
        ("future:14.0", "615.71.09", "H100", "unknown", False, "cuda-not-in-tables", "CUDA 14.0"),
        ("future:14.0", "700.10", "15.0", "unknown", False, "cuda-not-in-tables", "CUDA 14.0"),
        ("future:27.10", "650.10", "H100", "unknown", True, "driver-ok", "CUDA 14.0"),
    ],
)
def test_an_image_on_a_node(image, driver, gpu, level, runs, code, fact):
    result = verdict(facts_of(image), driver, gpu)
    assert (result.level, result.runs) == (level, runs)
    assert any(reason.code == code and fact in reason.text for reason in result.reasons), result.reasons


@pytest.mark.parametrize(
    ("vendor", "level", "code"),
    [
        ("GenuineIntel", "ok", "cpu-vendor-ok"),
        ("AuthenticAMD", "fail", "wrong-cpu-vendor"),
        (None, "unknown", "cpu-vendor-unknown"),
    ],
)
def test_intels_build_needs_an_intel_cpu(vendor, level, code):
    image = ImageFacts("intel", parse_reference("intelaipg/intel-optimized-tensorflow:latest-py3"), ImageConfig())
    result = verdict(image, "", "", cpu_vendor=vendor)
    assert (result.level, result.has_reason(code)) == (level, True)


def test_an_ngc_image_keeps_its_limits_under_another_name():
    config = ImageConfig(env={"CUDA_VERSION": "12.8.0", "NVIDIA_TENSORFLOW_VERSION": "25.02-tf2"})
    assert verdict(ImageFacts("./mine.sif", config=config), "570.86.10", "V100").level == "fail"


def test_a_driver_newer_than_the_tables_is_taken_at_its_word():
    assert verdict(facts_of("future:13.9"), "640.10", "H100", cuda="13.9").level == "ok"


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("a100-sxm4-80gb", "8.0"),
        ("NVIDIA A10", "8.6"),
        ("NVIDIA H100 80GB HBM3", "9.0"),
        ("NVIDIA GH200 480GB", "9.0"),
        ("NVIDIA RTX 5880 Ada Generation", "8.9"),
        ("Quadro RTX 6000", "7.5"),
        ("NVIDIA RTX 6000 Ada Generation", "8.9"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "8.9"),
        ("NVIDIA RTX 2000E Ada Generation", "8.9"),
        *((name, "7.5") for name in ("NVIDIA T400 4GB", "NVIDIA T600", "NVIDIA T1000 8GB", "Quadro T2000")),
        *((name, "8.0") for name in ("NVIDIA PG506-232", "NVIDIA PG509-210", "NVIDIA AX800")),
        ("rtx3090", "8.6"),
        ("Quadro P4000", "6.1"),
        ("sm_86", "8.6"),
        ("120", "12.0"),
        (" 9 ", "9.0"),
    ],
)
def test_a_gpu_as_people_name_it(name, capability):
    assert parse_gpu(name).compute_capability == parse_version(capability)


numbers = st.lists(st.integers(0, 700), min_size=1, max_size=3).map(lambda parts: ".".join(map(str, parts)))
toolkits = st.tuples(st.integers(0, 16), st.integers(0, 11))


SOUND = ((12, 2), "535.104.05", (8, 0), "")


@given(toolkits, numbers, toolkits, st.text(max_size=20))
@example(*SOUND)
def test_any_versions_get_a_verdict(cuda, driver, capability, targets):
    env = {"CUDA_VERSION": "{}.{}".format(*cuda), "TORCH_CUDA_ARCH_LIST": targets, "CUDA_DRIVER_VERSION": targets}
    node = NodeInfo("amd64", driver, (GpuDevice("", "{}.{}".format(*capability)),))
    result = check_compatibility(
        requirements_of(ImageFacts("x", config=ImageConfig(env=env)), default_settings()), node
    )
    assert result.reasons
    assert all(
        reason.text and reason.code and reason.level in ("ok", "warn", "fail", "unknown") for reason in result.reasons
    )
    assert result.level == "ok" or (cuda, driver, capability, targets) != SOUND
    assert result.level != "ok" or (cuda[0] <= 13 and capability in tables().capabilities)
