"""Finding PyTorch, TensorFlow, JAX and CuPy in a folder of Python packages, and reading how each was built.

Their Python files are searched for text, and never run.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sifman.base.contents import ImageContents
from sifman.gpu.binaries import read_code
from sifman.gpu.software import AMD, NVIDIA, CodeGroup, Component
from sifman.gpu.tables import toolkit_release

_RECORD = re.compile(r"(?P<name>[\w.]+)-(?P<version>[^-]+)(?:-py[0-9.]+)?\.(?:dist|egg)-info")
_REQUIRES_TOOLKIT = re.compile(r"(?mi)^Requires-Dist: *(?:nvidia[-_]cuda[-_]runtime|cuda[-_]toolkit)")
_TORCH_LIBRARIES = {
    NVIDIA: ("libtorch_cuda.so", "libtorch_cuda_cu.so", "libtorch_cuda_cpp.so", "libcaffe2_gpu.so", "libtorch.so"),
    AMD: ("libtorch_hip.so",),
}
"""Where PyTorch's kernels are. Releases before 2.0 had them in several libraries, or in another."""
_TENSORFLOW_LIBRARIES = (
    "libtensorflow_framework.so.2",
    "libtensorflow_cc.so.2",
    "python/_pywrap_tensorflow_internal.so",
)
"""All are compiled for the same GPUs, so the first that has any code is enough. It is also the quickest to read."""
_JAX_LIBRARIES = ("_prng.so", "_linalg.so")


@dataclass(frozen=True)
class SiteFolder:
    """A folder of Python packages in an image, such as a site-packages."""

    contents: ImageContents[Any]
    path: str

    @cached_property
    def names(self) -> list[str]:
        """The names of all that the folder holds."""
        return sorted(self.contents.names_in(self.path))

    def record(self, name_pattern: str) -> re.Match[str] | None:
        """Return the .dist-info of a package, with its `name` and `version`. The pattern has _ in place of -."""
        records = filter(None, map(_RECORD.fullmatch, self.names))
        return next((record for record in records if re.fullmatch(name_pattern, record["name"].lower())), None)

    def text(self, file: str) -> str:
        """Return the start of a file in the folder, or "" if there is no such file."""
        return self.contents.read_text(f"{self.path}/{file}")

    def code(self, libraries: Sequence[str], vendor: str) -> tuple[CodeGroup, ...]:
        """Return the GPU code of some libraries in the folder."""
        return read_code(self.contents, (f"{self.path}/{library}" for library in libraries), vendor)

    def requires_toolkit(self, record: re.Match[str] | None) -> bool:
        """Return whether a package's metadata names CUDA's runtime, be it only for an extra."""
        return bool(record and _REQUIRES_TOOLKIT.search(self.text(f"{record[0]}/METADATA")))


def find_frameworks(site: SiteFolder) -> Iterator[Component]:
    """Yield the frameworks in a folder of Python packages."""
    readers: Sequence[Callable[[SiteFolder], Component | None]] = (_pytorch, _tensorflow, _jax, _cupy)
    return filter(None, (read(site) for read in readers))


def _pytorch(site: SiteFolder) -> Component | None:
    facts = dict(re.findall(r"""(?m)^(\w+)(?: *:[^=\n]*)? *= *["']?([^"'\s]*)""", site.text("torch/version.py")))
    if "__version__" not in facts:
        return None
    record = site.record("torch")
    build = Component("PyTorch", record["version"] if record else facts["__version__"], site.path)
    if cuda := toolkit_release(facts.get("cuda", "")):
        build = replace(build, vendor=NVIDIA, toolkit=cuda, needs_toolkit=site.requires_toolkit(record))
    elif rocm := toolkit_release(facts.get("rocm", "")) or toolkit_release(facts.get("hip", "")):
        build = replace(build, vendor=AMD, toolkit=rocm)
    else:
        return build
    for folder in ("torch/lib", "../.."):  # conda-forge keeps the libraries in the environment's own lib
        if code := site.code([f"{folder}/{name}" for name in _TORCH_LIBRARIES[build.vendor]], build.vendor):
            return replace(build, code=code)
    return build


def _tensorflow(site: SiteFolder) -> Component | None:
    package = "tensorflow_core" if "tensorflow_core" in site.names else "tensorflow"  # from 1.15 to 2.1
    build_info = site.text(f"{package}/python/platform/build_info.py")
    if not build_info:
        return None
    record = site.record("tensorflow(_gpu|_cpu|_rocm|_aarch64)?|intel_tensorflow|tf_nightly.*|nvidia_tensorflow")
    build = Component("TensorFlow", record["version"] if record else "", site.path)
    if _setting(build_info, "is_cuda_build") == "True":
        # Newer releases state the version only in a header.
        header = site.text(f"{package}/include/third_party/gpus/cuda/cuda_config.h")
        cuda = _setting(build_info, "cuda_version(?:_number)?") or _setting(header, "TF_CUDA_VERSION")
        build = replace(build, vendor=NVIDIA, toolkit=toolkit_release(cuda))
    elif _setting(build_info, "is_rocm_build") == "True":
        build = replace(build, vendor=AMD, toolkit=toolkit_release(_setting(build_info, "rocm_version(?:_number)?")))
    else:
        return build

    for library in _TENSORFLOW_LIBRARIES:
        if code := site.code([f"{package}/{library}"], build.vendor):
            return replace(build, code=code, needs_toolkit=build.vendor == NVIDIA)
    return replace(build, code=_listed_tensorflow_code(build_info), needs_toolkit=site.requires_toolkit(record))


def _listed_tensorflow_code(build_info: str) -> tuple[CodeGroup, ...]:
    """Return the code that TensorFlow says it has. In its list, compute_90 stands for a cubin and for PTX."""
    listed = re.search(r"cuda_compute_capabilities\W+\[([^]]*)]", build_info)
    entries = re.findall(r"\b(sm|compute)_([0-9]{2,3}[af]?)\b", listed[1]) if listed else []
    targets = [f"sm_{number}" for _, number in entries]
    targets += [f"compute_{number}" for kind, number in entries if kind == "compute"]
    return (CodeGroup(tuple(targets)),) if targets else ()


def _jax(site: SiteFolder) -> Component | None:
    plugin, jaxlib = site.record(r"jax_(cuda|rocm)[0-9]+_plugin"), site.record("jaxlib")
    record = site.record("jax") or jaxlib or plugin
    if not record:
        return None
    # Before there were plugins, jaxlib had versions such as 0.4.20+cuda12.cudnn89.
    flavour = re.search(r"(cuda|rocm)([0-9]+)", plugin["name"] if plugin else jaxlib["version"] if jaxlib else "")
    own_folder = "cuda" if "cuda" in site.contents.names_in(f"{site.path}/jaxlib") else None
    toolkit, number = flavour.groups() if flavour else (own_folder, "")
    folder = plugin["name"] if plugin else f"jaxlib/{toolkit}"
    vendor = AMD if toolkit == "rocm" else NVIDIA
    code = site.code([f"{folder}/{name}" for name in _JAX_LIBRARIES], vendor) if toolkit else ()
    if not flavour and not code:
        return Component("JAX", record["version"], site.path)
    return Component(
        name="JAX",
        version=record["version"],
        location=site.path,
        vendor=vendor,
        toolkit=toolkit_in_name(number),
        code=code,
        needs_toolkit=site.requires_toolkit(plugin),
    )


def _cupy(site: SiteFolder) -> Component | None:
    record = site.record(r"(amd_)?cupy(_cuda[0-9]+x?|_rocm_[0-9_]+)?")
    if not record:
        return None
    # Most of its kernels are compiled at run time. These are among the few that are not.
    names = site.contents.names_in(f"{site.path}/cupy/random")
    libraries = [f"cupy/random/{name}" for name in names if re.fullmatch(r"_generator_api.*\.so", name)]
    is_for_amd = bool(re.search("amd|rocm", record["name"]) or site.code(libraries, AMD))
    vendor = AMD if is_for_amd else NVIDIA
    return Component(
        name="CuPy",
        version=record["version"],
        location=site.path,
        vendor=vendor,
        toolkit=toolkit_in_name(re.sub(r"^\D*", "", record["name"])),
        code=site.code(libraries, vendor),
        needs_toolkit=site.requires_toolkit(record),
    )


def toolkit_in_name(number: str) -> str:
    """Return the version that a package's name spells without a dot: 12 and 12x are 12, 118 is 11.8, 60 is 6.0."""
    match = re.match(r"(1[0-9]|[3-9])[._]?([0-9])?", number)
    return ".".join(filter(None, match.groups())) if match else ""


def _setting(text: str, name_pattern: str) -> str:
    """Return the word after a name in an assignment, a dictionary, a pair or a #define, or "" if there is none."""
    match = re.search(rf"""\b{name_pattern}["']?[ =:,]+["']?([\w.]+)""", text)
    return match[1] if match else ""
