"""Libraries with GPU code, and frameworks around them: compiled by a real nvcc, or written byte by byte for speed."""

import re
import struct
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import zstandard

from tests.lab.images import file
from tests.lab.tools import ROCM, missing

SITE = "usr/lib/python3/site-packages"
DEFAULT_TORCH = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"

BUILDS = [
    *("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"),
    *("sm_90a", "sm_100a", "sm_100f", "sm_120f"),
    *("compute_75", "compute_90", "compute_90a", "compute_100f", "compute_120"),
    *("sm_75 sm_80 sm_90 sm_100", "sm_75 compute_75", "sm_80 sm_100 compute_100", "sm_90a compute_120"),
]
"""The targets of some libraries: older and newer cubins, `a` and `f` targets, PTX only, and mixed."""
_KERNEL = """
__global__ void add_one(int *number) { *number += 1; }

// Returns 0 if the kernel has run, and otherwise CUDA's error.
extern "C" int launch(void) {
    int number = 41, *on_gpu;
    if (cudaError_t error = cudaMalloc(&on_gpu, sizeof number)) return error;
    cudaMemcpy(on_gpu, &number, sizeof number, cudaMemcpyHostToDevice);
    add_one<<<1, 1>>>(on_gpu);
    if (cudaError_t error = cudaGetLastError()) return error;
    if (cudaError_t error = cudaMemcpy(&number, on_gpu, sizeof number, cudaMemcpyDeviceToHost)) return error;
    return number == 42 ? 0 : -1;
}
"""


def compiled(nvcc, targets, *flags):
    """A library that needs only libc and the driver."""
    codes = [f"-gencode=arch=compute_{target.partition('_')[2]},code={target}" for target in targets.split()]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(_KERNEL)
        host = "-Xcompiler=-fPIC,-static-libstdc++,-static-libgcc"
        subprocess.run([nvcc, "-shared", host, *codes, *flags, "kernel.cu", "-o", "it.so"], cwd=folder, check=True)
        return Path(folder, "it.so").read_bytes()


def cuda_of(nvcc):
    return re.search(r"release ([0-9.]+),", subprocess.check_output([nvcc, "--version"], text=True))[1]


def targets_by_cuobjdump(cuobjdump, library):
    """How often each target occurs. `--list-elf` would drop the suffix f."""
    listing = subprocess.check_output([cuobjdump, library], text=True)
    entries = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)\ncode version = \[(\d+),(\d+)]", listing)
    return Counter(
        f"sm_{sm}" if kind == "elf" else f"compute_{sm}/{major}.{minor}" for kind, sm, major, minor in entries
    )


def elf(section, data):
    """An ELF file with nothing but one section."""
    names = b"\0.shstrtab\0" + section.encode() + b"\0"
    table = 64 + len(data) + len(names)
    header = struct.pack("<4s3B9xHHIQQQI6H", b"\x7fELF", 2, 1, 1, 3, 62, 1, 0, 0, table, 0, 64, 0, 0, 64, 3, 1)
    sections = [(0, 0, 0, 0), (1, 3, 64 + len(data), len(names)), (11, 1, 64, len(data))]
    return header + data + names + b"".join(struct.pack("<II16xQQ24x", *fields) for fields in sections)


def container(targets, payload=b"\1" * 8):
    """One source file's part of .nv_fatbin. PTX is spelt as compute_90/8.3."""
    entries = b""
    for target in targets.split():
        kind, number, suffix, major, minor = re.fullmatch(r"(\w+)_(\d+)([af]?)(?:/(\d+)\.(\d+))?", target).groups()
        flags = 0x11 | {"": 0, "a": 0x100000, "f": 0x200000}[suffix]
        fields = (2 if kind == "sm" else 1, 80, len(payload), int(minor or 0), int(major or 0), int(number), flags)
        entries += struct.pack("<H2xIQ8xHHI8xQ32x", *fields) + payload
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def cuda_library(*parts):
    return elf(".nv_fatbin", b"".join(map(container, parts)))


def bundle(targets, *, compressed=0):
    """One source file's part of .hip_fatbin. `compressed` is the version of that format."""
    ids = [b"host-x86_64-unknown-linux", *(f"hipv4-amdgcn-amd-amdhsa--{name}".encode() for name in targets.split())]
    entries = b"".join(struct.pack("<QQQ", 1000, 8, len(name)) + name for name in ids)
    plain = (b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(ids)) + entries).ljust(1000, b"\0") + b"\1" * 8
    if not compressed:
        return plain
    packed, header = zstandard.compress(plain), struct.Struct("<4sHHII8x" if compressed == 2 else "<4sHHQQ8x")
    return header.pack(b"CCOB", compressed, 1, header.size + len(packed), len(plain)) + packed


def hip_library(*bundles):
    return elf(".hip_fatbin", b"".join(data.ljust(4096, b"\0") for data in bundles))


def dist_info(name, version, *requires):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {item}" for item in requires)]
    return {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines) + "\n"}


def torch(version="2.14.1", cuda="13.0", code=DEFAULT_TORCH, *, hip=None):
    """The files by which PyTorch is judged. `code` is a whole library, or the targets of one."""
    facts = f"__version__ = '{version}'\ncuda: Optional[str] = {None if hip else cuda!r}\nhip = {hip!r}\n"
    if isinstance(code, str):
        code = hip_library(bundle(code)) if hip else cuda_library(code)
    name = "hip" if hip else "cuda" if cuda else "cpu"
    return {"torch/version.py": facts, f"torch/lib/libtorch_{name}.so": code, **dist_info("torch", version)}


def rocm_torch(targets="gfx90a gfx942"):
    return torch("2.8.0+rocm6.4", code=targets, hip="6.4.43482-0f2d60242")


def installed(files, site=SITE):
    return [file(f"{site}/{path}", data) for path, data in files.items()]


def debians_rocm():
    """Debian's real rocRAND and HSA runtime."""
    libraries = [path for path in ROCM.glob("usr/lib/*/lib*.so.*.*") if re.match("librocrand|libhsa", path.name)]
    if not libraries:
        missing("Debian's ROCm libraries are not installed: run make test")
    return [file(str(path.relative_to(ROCM)), path.read_bytes()) for path in libraries]
