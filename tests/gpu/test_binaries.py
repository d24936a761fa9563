"""The GPU code in libraries, against NVIDIA's cuobjdump and against Clang's bundler."""

import io
import re
import subprocess
from collections import Counter

import pytest

from sifman.gpu.binaries import count_parts
from sifman.gpu.sections import UnexpectedCodeError
from sifman.gpu.software import AMD, NVIDIA
from tests.lab.gpu_code import BUILDS, bundle, compiled, container, cuda_library, elf, hip_library, targets_by_cuobjdump
from tests.lab.tools import ROCM, missing, need

EVERY_KIND = "sm_75 sm_90a sm_100f compute_80 compute_90a compute_100f"


def parts_of(library, vendor=NVIDIA):
    return dict(count_parts(io.BytesIO(library), vendor))


@pytest.mark.parametrize(
    ("targets", "flags"),
    [
        (EVERY_KIND, []),
        *(pytest.param(targets, [], marks=pytest.mark.huge) for targets in BUILDS),
        *(pytest.param(EVERY_KIND, [flag], marks=pytest.mark.huge) for flag in ("-rdc=true", "--compress-mode=size")),
    ],
)
def test_the_targets_are_those_that_cuobjdump_lists(targets, flags, tmp_path):
    (tmp_path / "it.so").write_bytes(library := compiled(need("nvcc"), targets, *flags))
    found = Counter()
    for part, count in parts_of(library).items():
        found.update(dict.fromkeys(part, count))
    assert found == targets_by_cuobjdump(need("cuobjdump"), tmp_path / "it.so")
    if not flags:
        assert {name.partition("/")[0] for name in found} >= set(targets.split())


def test_each_source_file_counts_by_itself():
    library = elf(".nv_fatbin", container("sm_90 sm_75") + bytes(24) + container("sm_75 sm_90") + container("sm_90a"))
    assert parts_of(library) == {("sm_75", "sm_90"): 2, ("sm_90a",): 1}


def test_a_library_without_gpu_code_has_no_parts():
    assert parts_of(elf(".text", b"x")) == parts_of(cuda_library("sm_90"), AMD) == {}


def changed(data, offset, piece):
    return data[:offset] + piece + data[offset + len(piece) :]


@pytest.mark.parametrize(
    ("library", "vendor"),
    [
        (b"#!/bin/sh", NVIDIA),
        (cuda_library("sm_90")[:-100], NVIDIA),
        (elf(".nv_fatbin", container("sm_90") + b"more"), NVIDIA),
        (elf(".nv_fatbin", changed(container("sm_90"), 4, b"\2")), NVIDIA),  # a newer version
        (elf(".nv_fatbin", changed(container("sm_90"), 16, b"\4")), NVIDIA),  # another kind of entry
        (elf(".nv_fatbin", changed(container("sm_90"), 20, b"\0")), NVIDIA),  # a header of no size
        (elf(".nv_fatbin", changed(container("sm_90"), 58, b"\x30")), NVIDIA),  # both suffixes
        (hip_library(b"HIPK" * 10), AMD),
        (hip_library(bundle("gfx90a").replace(b"hipv4", b"hipv9")), AMD),
        (hip_library(changed(bundle("gfx90a", compressed=2), 4, b"\x09")), AMD),
        (hip_library(changed(bundle("gfx90a", compressed=2), 24, b"none")), AMD),
    ],
    ids=lambda value: "",
)
def test_anything_unexpected_is_not_guessed_at(library, vendor):
    with pytest.raises(UnexpectedCodeError):
        parts_of(library, vendor)


def test_debians_rocrand_has_the_targets_that_its_text_names():
    library = next(ROCM.glob("usr/lib/*/librocrand.so.*.*"), None) or missing("ROCm is not installed: run make test")
    data = library.read_bytes()
    named = {name.decode() for name in re.findall(rb"amdgcn-amd-amdhsa--(gfx\w+(?::xnack[+-])?)", data)}
    assert {target for part in parts_of(data, AMD) for target in part} == named > {"gfx90a:xnack-"}


def test_clangs_own_bundles_plain_and_compressed(tmp_path):
    bundler = next(ROCM.glob("usr/lib/llvm-*/bin/clang-offload-bundler"), None) or missing("no Clang: run make test")
    libraries = ":".join(map(str, [*ROCM.glob("usr/lib/*-gnu"), *ROCM.glob("usr/lib/llvm-*/lib")]))
    (tmp_path / "code").write_bytes(b"".join(b"%d," % number for number in range(100_000)))
    ids = "host-x86_64-unknown-linux-gnu,hipv4-amdgcn-amd-amdhsa--gfx90a:xnack+,hipv4-amdgcn-amd-amdhsa--gfx1100"
    (tmp_path / "llvm-objcopy").symlink_to("/bin/false")  # it looks for that, but needs it only for object files
    section, env = b"", {"LD_LIBRARY_PATH": libraries, "PATH": tmp_path}
    for flags in ([], ["-compress"], []):
        command = [bundler, "-type=bc", f"-targets={ids}", "-input=/dev/null", *["-input=code"] * 2, "-output=out"]
        subprocess.run([*command, "-bundle-align=4096", *flags], env=env, check=True)
        section += (tmp_path / "out").read_bytes()
        section += bytes(-len(section) % 4096)
    assert b"CCOB" in section
    assert parts_of(elf(".hip_fatbin", section), AMD) == {("gfx90a:xnack+", "gfx1100"): 3}


def test_the_newer_compressed_header_is_stepped_over_by_its_size():
    library = elf(".hip_fatbin", bundle("gfx942", compressed=3) + bundle("gfx950", compressed=3))
    assert parts_of(library, AMD) == {("gfx942",): 1, ("gfx950",): 1}
