"""From the files that a walk through an image has found, to its GPU software."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sifman.base.contents import ImageContents
from sifman.gpu.binaries import read_code
from sifman.gpu.frameworks import SiteFolder, find_frameworks
from sifman.gpu.software import AMD, NVIDIA, CodeGroup, Component, GpuSoftware, sorted_targets
from sifman.gpu.tables import parse_version, toolkit_release

LANDMARKS = re.compile(
    r"(site|dist)-packages$|libcudart[.-]|libamdhip64|libhsa-runtime64|librocrand\.so|TensileLibrary_(lazy_)?gfx"
)
"""Matches the start of the names that `read_gpu_software` needs, beside the records of packages."""

_NUMBER = "[0-9]{1,4}"
_CUDA_RUNTIME = re.compile(
    rf"libcudart\.so\.({_NUMBER}\.{_NUMBER})\.[0-9]+"
    rf"|libcudart(?:-\w+)?\.so\.({_NUMBER})[0-9.]*"  # every CUDA 11 has the name libcudart.so.11.0
    rf"|nvidia_cuda_runtime(?:_cu[0-9]+)?-({_NUMBER}\.{_NUMBER}).*\.dist-info"
    rf"|(?:cuda-version|cuda-cudart|cudatoolkit)-({_NUMBER}\.{_NUMBER}).*\.json"
)
_TENSILE_FILE = re.compile(r"(.*)/rocblas/library/TensileLibrary_(?:lazy_)?(gfx[0-9-]+generic|gfx[0-9a-f]+)\b[^/]*")


def read_gpu_software(contents: ImageContents[Any], landmarks: Sequence[str]) -> GpuSoftware:
    """Return the GPU software of an image. `landmarks` has the paths of its packages' records and of LANDMARKS."""
    runtimes = dict(_cuda_runtimes(landmarks))
    sites = [path for path in landmarks if path.endswith("-packages")]
    sites += [posixpath.dirname(path) for path in landmarks if path.endswith(".dist-info")]  # as from pip --target
    # A source tree counts only if it has been built in place, as for an editable installation.
    source_trees = [posixpath.dirname(path) for path in landmarks if path.endswith(".egg-info")]
    frameworks = [
        _with_minor_version(framework, runtimes)
        for folder in dict.fromkeys([*sites, *source_trees])
        for framework in find_frameworks(SiteFolder(contents, folder))
        if framework.code or folder in sites
    ]
    return GpuSoftware(
        frameworks=tuple(frameworks),
        libraries=(*_rocblas(landmarks), *_rocrand(contents, landmarks)),
        cuda_runtimes=tuple(sorted(set(runtimes.values()), key=parse_version, reverse=True)),
        rocm=toolkit_release(contents.read_text("/opt/rocm/.info/version")),
        has_rocm_runtime=any(posixpath.basename(path).startswith(("libamdhip64", "libhsa-")) for path in landmarks),
    )


def _cuda_runtimes(landmarks: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the path of each library or record that shows a CUDA runtime, with that runtime's version."""
    for path in landmarks:
        if match := _CUDA_RUNTIME.fullmatch(posixpath.basename(path)):
            yield path, next(filter(None, match.groups()))


def _with_minor_version(framework: Component, runtimes: dict[str, str]) -> Component:
    """Complete the CUDA version of a framework that names only its major, from the runtime that lies nearest to it."""
    if framework.vendor != NVIDIA or "." in framework.toolkit:
        return framework
    prefix = f"{framework.toolkit}." if framework.toolkit else ""
    paths = [path for path, version in runtimes.items() if "." in version and version.startswith(prefix)]
    if not paths:
        return framework
    nearest = max(paths, key=lambda path: len(posixpath.commonpath([path, framework.location])))
    return replace(framework, toolkit=runtimes[nearest])


def _rocblas(landmarks: Sequence[str]) -> Iterator[Component]:
    """Yield each rocBLAS. It has a file of kernels for each GPU, and aborts on a GPU whose file is missing."""
    targets_by_folder: dict[str, set[str]] = {}
    for match in filter(None, map(_TENSILE_FILE.fullmatch, landmarks)):
        targets_by_folder.setdefault(match[1], set()).add(match[2])
    for folder, targets in targets_by_folder.items():
        code = (CodeGroup(sorted_targets(targets)),)
        yield Component("rocBLAS", version="", location=folder, vendor=AMD, code=code)


def _rocrand(contents: ImageContents[Any], landmarks: Sequence[str]) -> Iterator[Component]:
    """Yield each rocRAND whose code can be read. Newer releases keep that outside the library."""
    one_name_by_folder = {posixpath.dirname(path): path for path in landmarks if "/librocrand.so" in path}
    for folder, path in one_name_by_folder.items():
        if code := read_code(contents, [path], AMD):
            yield Component("rocRAND", version="", location=folder, vendor=AMD, code=code)
