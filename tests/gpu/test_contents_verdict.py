"""Images by the frameworks and the GPU code in them, against real nodes."""

from dataclasses import replace

import pytest

from sifman.base.reference import parse_reference
from sifman.container.compatibility import requirements_of
from sifman.gpu.node_info import NodeInfo, parse_gpu
from sifman.gpu.nvidia.check import capability_range
from sifman.gpu.verdict import check_compatibility
from sifman.images.contents import ImageFile
from sifman.images.facts import ImageFacts
from sifman.images.inspect import inspect_image
from sifman.sif.reader import open_image
from tests.lab.driver import ngc_pytorch
from tests.lab.gpu_code import (
    DEFAULT_TORCH,
    bundle,
    cuda_library,
    dist_info,
    hip_library,
    installed,
    rocm_torch,
    torch,
)
from tests.lab.images import Image, file, layer
from tests.lab.sessions import default_settings
from tests.lab.trees import make_sif

TORCH_FOR_12_6 = torch("2.14.1+cu126", "12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
BUILD_INFO = "tensorflow/python/platform/build_info.py"
LISTING_TENSORFLOW = {
    BUILD_INFO: "build_info = collections.OrderedDict([('cuda_compute_capabilities', ['sm_60', 'sm_70', 'compute_80']),"
    " ('cuda_version', '12.3'), ('is_cuda_build', True), ('is_rocm_build', False)])",
    **dist_info("tensorflow", "2.16.1"),
}
SILENT_TENSORFLOW = {
    BUILD_INFO: "build_info = collections.OrderedDict([('is_cuda_build', True), ('is_rocm_build', False)])",
    "tensorflow/include/third_party/gpus/cuda/cuda_config.h": '#define TF_CUDA_VERSION "12.5.1"',
    "tensorflow/libtensorflow_framework.so.2": cuda_library("sm_60 sm_70 sm_80 sm_89 sm_90 compute_90/8.3"),
    **dist_info("tensorflow", "2.22.1"),
}
RUNTIME = dist_info("nvidia-cuda-runtime-cu12", "12.9.79")
JAX = {
    "jax_cuda12_plugin/_prng.so": cuda_library("sm_50 sm_60 sm_70 sm_80 sm_90 sm_100 sm_120 compute_120/8.8"),
    **dist_info("jax", "0.10.2"),
    **dist_info("jax-cuda12-plugin", "0.10.2", 'nvidia-cuda-runtime-cu12>=12.1; extra == "with-cuda"'),
}
CUPY = {"cupy/random/_generator_api.abi3.so": cuda_library("sm_80 sm_90"), **dist_info("cupy-cuda12x", "14.3.0")}


def compat(driver):
    return [file(f"usr/local/cuda/compat/libcuda.so.{version}") for version in ("1", driver)]


def with_code(*parts, cuda="13.0"):
    return installed(torch(cuda=cuda, code=cuda_library(*parts))), []


# The files and the variables of each.
IMAGES = {
    "pip": (installed(torch()), []),
    "stale": (installed(torch()) + compat("460.106.00"), ["CUDA_VERSION=11.2.2"]),
    "compat": (installed(torch()) + compat("580.65.06"), ["CUDA_VERSION=13.0.0"]),
    "older": (installed(TORCH_FOR_12_6), ngc_pytorch("25.09", "13.0.1", "580.82.07")["Env"]),
    "two": (installed(torch()) + installed(TORCH_FOR_12_6, "opt/conda/envs/a/lib/python3.12/site-packages"), []),
    "cached": ([file("opt/conda/conda-meta/history"), *installed(torch(), "opt/conda/pkgs/a/site-packages")], []),
    "cpu": (installed(torch("2.14.1+cpu", None)), []),
    "unreadable": (installed(torch(code=b"not a library")), []),
    "no-deps": (installed(torch() | dist_info("torch", "2.14.1", "cuda-toolkit[cudart]==13.0.3")), []),
    "90a": with_code("sm_90a"),
    "100f": with_code("sm_100f"),
    "80": with_code("sm_80"),
    "ptx": with_code("compute_80/9.0"),
    "ptx-90a": with_code("compute_90a/9.0"),
    "new-ptx": with_code("sm_75 compute_80/8.7", cuda="12.9"),
    "new-ptx-compat": (with_code("compute_80/8.7", cuda="12.8")[0] + compat("570.124.06"), ["CUDA_VERSION=12.8.1"]),
    "few-special": with_code(*[DEFAULT_TORCH] * 19, "sm_90a"),
    "half": with_code(DEFAULT_TORCH, "sm_90"),
    "tf-listed": (installed(LISTING_TENSORFLOW), []),
    "tf": (installed(SILENT_TENSORFLOW | RUNTIME), []),
    "tf-bare": (installed(SILENT_TENSORFLOW), []),
    "tf-cpu": (installed({BUILD_INFO: "build_info = {'is_cuda_build': False, 'is_rocm_build': False}"}), []),
    "jax": (installed(JAX | RUNTIME), []),
    "jax-bare": (installed(JAX), []),
    "jax-cpu": (installed(dist_info("jax", "0.10.2") | dist_info("jaxlib", "0.10.2")), []),
    "cupy": (installed(CUPY), []),
    "toolkit": ([file("usr/local/cuda-13.0/lib64/libcudart.so.13.0.96")], ["CUDA_VERSION=11.2.2"]),
    "nothing": ([file("x")], []),
    "rocm": (installed(rocm_torch()), []),
    "xnack": (installed(rocm_torch("gfx90a:xnack+")), []),
    "generic": (installed(rocm_torch("gfx90a gfx11-generic")), []),
    "kpack": (installed(torch(code=hip_library(), hip="7.14.0")), []),
    "cupy-rocm": (
        installed({"cupy/random/_generator_api.so": hip_library(bundle("gfx908"))} | dist_info("cupy-rocm-5-0", "13")),
        [],
    ),
    "conda": (
        [
            *installed({"torch/version.py": torch()["torch/version.py"]}, "env/lib/python3.12/site-packages"),
            file("env/lib/libtorch_cuda.so", cuda_library("sm_90")),
        ],
        [],
    ),
    "rocblas": ([file("opt/rocm-6.2.0/lib/rocblas/library/TensileLibrary_lazy_gfx90a.dat")], []),
    "jax-rocm": (
        installed(
            {"jax_rocm60_plugin/_prng.so": hip_library(bundle("gfx942")), **dist_info("jax-rocm60-plugin", "0.5")}
        ),
        [],
    ),
}


@pytest.fixture(scope="module")
def requirements(tmp_path_factory):
    known = {}

    def of(name):
        if name not in known:
            members, variables = IMAGES[name]
            sif = make_sif(Image([layer(*members)], {"Env": variables}), tmp_path_factory.mktemp("image") / "x.sif")
            facts = ImageFacts.of_file(open_image(sif), name, ImageFile(sif))
            facts = replace(facts, reference=parse_reference("x.io/a"), software=inspect_image(sif).software)
            known[name] = replace(requirements_of(facts, default_settings()), architecture=None)
        return known[name]

    return of


def verdict(requirements, driver, gpu):
    return check_compatibility(requirements, NodeInfo("amd64", driver, (parse_gpu(gpu),)))


@pytest.mark.parametrize(
    ("image", "driver", "gpu", "level", "code", "fact"),
    [
        ("pip", "580.178.04", "H100", "ok", "code-ok", "PyTorch 2.14.1"),
        ("pip", "580.178.04", "L40S", "ok", "code-ok", "8.9"),
        ("pip", "580.178.04", "11.0", "fail", "code-missing", "9.0, 10.0, 12.0"),
        ("pip", "570.86.10", "H100", "fail", "forward-compat-missing", "CUDA 13.0 of PyTorch"),
        ("pip", "", "H100", "warn", "no-gpu", "PyTorch 2.14.1"),
        ("stale", "580.178.04", "H100", "ok", "driver-ok", "CUDA 13.0"),
        ("stale", "535.104.05", "A100", "fail", "forward-compat-missing", "580"),
        ("compat", "535.104.05", "A100", "warn", "forward-compat", "535.104.05"),
        ("older", "560.35.03", "V100", "warn", "gpu-untested", "7.5"),
        ("older", "560.35.03", "A100", "ok", "driver-ok", "CUDA 12.6"),
        ("two", "580.95.05", "V100", "warn", "code-missing", "7.5 to 12.0"),
        ("two", "580.95.05", "K80", "fail", "code-missing", "5.0 to 9.0"),
        ("conda", "580.95.05", "H100", "ok", "code-ok", "PyTorch 2.14.1"),
        ("cached", "580.95.05", "V100", "unknown", "cuda-unknown", "no framework"),
        ("cpu", "470.57.02", "K80", "ok", "cpu-only", "2.14.1+cpu"),
        ("unreadable", "580.95.05", "H100", "unknown", "gpu-code-unknown", "PyTorch"),
        ("unreadable", "580.95.05", "V100", "fail", "gpu-too-old-for-cuda", "12.9"),
        ("no-deps", "580.95.05", "H100", "warn", "toolkit-missing", "CUDA 13.0"),
        ("90a", "580.95.05", "H100", "ok", "code-ok", "H100"),
        ("90a", "580.95.05", "9.1", "fail", "code-missing", "9.0a"),
        ("100f", "580.95.05", "B300", "ok", "code-ok", "10.3"),
        ("100f", "580.95.05", "12.0", "fail", "code-missing", "10.0f"),
        ("80", "580.95.05", "A40", "ok", "code-ok", "8.6"),
        ("80", "580.95.05", "Orin", "fail", "code-missing", "8.7"),
        ("80", "580.95.05", "H100", "fail", "code-missing", "an H100 is 9.0"),
        ("ptx", "580.95.05", "H100", "warn", "ptx-only", "slow"),
        ("ptx", "580.95.05", "T4", "fail", "code-missing", "only PTX, for capability 8.0"),
        ("ptx-90a", "580.95.05", "B200", "fail", "code-missing", "9.0a"),
        ("new-ptx", "570.86.10", "A100", "warn", "ptx-only", "A100"),
        ("new-ptx", "535.104.05", "A100", "fail", "forward-compat-missing", "CUDA 12.8"),
        ("new-ptx", "535.104.05", "T4", "warn", "minor-version-compat", "535.104.05"),
        ("new-ptx-compat", "535.104.05", "A100", "warn", "forward-compat", "only PTX"),
        ("few-special", "580.95.05", "A100", "ok", "code-ok", "A100"),
        ("half", "580.95.05", "A100", "warn", "code-partly-missing", "1 of the 2"),
        ("tf-listed", "550.54.14", "A100", "ok", "code-ok", "TensorFlow 2.16.1"),
        ("tf-listed", "550.54.14", "H100", "warn", "ptx-only", "H100"),
        ("tf-listed", "550.54.14", "M60", "fail", "code-missing", "PTX for 8.0"),
        ("tf", "580.95.05", "T4", "ok", "driver-ok", "CUDA 12.5"),
        ("tf", "580.95.05", "B200", "warn", "gpu-newer-than-cuda", "TensorFlow 2.22.1"),
        ("tf-bare", "580.95.05", "T4", "warn", "toolkit-missing", "CUDA 12.5"),
        ("tf-cpu", "580.95.05", "T4", "ok", "cpu-only", "TensorFlow"),
        ("jax", "580.95.05", "V100", "ok", "driver-ok", "CUDA 12.9 of JAX 0.10.2"),
        ("jax-bare", "580.95.05", "V100", "warn", "toolkit-missing", "CUDA 12"),
        ("jax-cpu", "580.95.05", "V100", "ok", "cpu-only", "JAX"),
        ("cupy", "535.104.05", "A100", "ok", "code-ok", "CuPy 14.3.0"),
        ("cupy", "535.104.05", "V100", "warn", "code-missing", "at run time"),
        ("cupy", "535.104.05", "K80", "fail", "gpu-too-old-for-cuda", "11.8"),
        ("toolkit", "580.95.05", "V100", "fail", "gpu-too-old-for-cuda", "CUDA 13.0"),
        ("nothing", "580.95.05", "V100", "unknown", "cuda-unknown", "no framework"),
        ("pip", None, "MI250X", "fail", "wrong-vendor", "needs an NVIDIA GPU"),
        ("rocm", "580.95.05", "A100", "fail", "wrong-vendor", "ROCm 6.4, which needs an AMD GPU"),
        ("rocm", None, "MI250X", "ok", "code-ok", "gfx90a"),
        ("rocm", None, "AMD Instinct MI300A", "ok", "code-ok", "gfx942"),
        ("rocm", None, "gfx90a:sramecc+:xnack-", "ok", "code-ok", "gfx90a"),
        ("rocm", None, "MI100", "fail", "code-missing", "gfx90a, gfx942; an MI100 is gfx908"),
        ("rocm", None, "MI999", "unknown", "gpu-not-in-tables", "MI999"),
        ("rocm", "6.1", "MI250X", "ok", "driver-ok", "ROCm 6.4"),
        ("rocm", "5.7", "MI250X", "warn", "rocm-untested", "5.5 to 6.1"),
        ("xnack", None, "gfx90a", "warn", "code-xnack", "HSA_XNACK=1"),
        ("xnack", None, "gfx90a:xnack-", "fail", "code-missing", "xnack+"),
        ("generic", None, "gfx1100", "unknown", "gpu-code-unknown", "gfx11-generic"),
        ("kpack", None, "gfx942", "unknown", "gpu-code-unknown", "PyTorch"),
        ("cupy-rocm", None, "MI250X", "warn", "code-missing", "at run time"),
        ("rocblas", None, "MI300X", "fail", "code-missing", "rocBLAS"),
        ("jax-rocm", None, "MI300X", "ok", "code-ok", "JAX 0.5"),
    ],
)
def test_an_image_on_a_node(requirements, image, driver, gpu, level, code, fact):
    result = verdict(requirements(image), driver, gpu)
    assert (result.level, result.basis) == (level, "contents"), result.reasons
    assert any(reason.code == code and fact in reason.text for reason in result.reasons), result.reasons


def test_the_reason_names_the_evidence(requirements):
    expected = "PyTorch 2.14.1 in this image has code for capability 7.5 to 12.0 and no PTX; a V100 is 7.0"
    first = verdict(requirements("pip"), "580.95.05", "V100").reasons[0]
    assert (first.level, first.text, first.doubt) == ("fail", expected, "too new")


@pytest.mark.parametrize(
    ("image", "oldest", "too_new", "cuda"),
    [
        ("stale", (7, 5), (), (13, 0)),
        ("tf", (6, 0), (10, 0), (12, 5)),
        ("90a", (9, 0), (10, 0), (13, 0)),
        ("rocm", (), (), ()),
    ],
)
def test_the_limits_for_a_scheduler_follow_the_code(requirements, image, oldest, too_new, cuda):
    assert (*capability_range(requirements(image)), requirements(image).certain_cuda) == (oldest, too_new, cuda)
