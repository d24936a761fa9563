"""What an image requires of a node, read from its configuration and, once it is stored, from its files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.oci import ImageConfig
from sifman.base.reference import Reference
from sifman.gpu.reasons import Basis
from sifman.gpu.software import AMD, NVIDIA, Component, GpuSoftware, LockedFramework
from sifman.gpu.tables import Version, format_version, major_and_minor, parse_version, tables, toolkit_release

COMPAT_FOLDERS = ("/usr/local/cuda/compat/lib.real", "/usr/local/cuda/compat")
"""Where images keep NVIDIA's forward-compatibility libraries, which let a new CUDA run on an older driver."""
_COMPAT_VARIABLES = ("_CUDA_COMPAT_PATH", "CUDA_DRIVER_VERSION", "NV_CUDA_COMPAT_PACKAGE")
_ROCM_VARIABLES = ("ROCM_VERSION", "ROCM_PATH", "ROCM_HOME", "PYTORCH_ROCM_ARCH")
_NGC_PYTORCH = "nvcr.io/nvidia/pytorch"
_HUB_PYTORCH = "docker.io/pytorch/pytorch"
_PLACEHOLDER_CUDA = (9, 0)
"""What NGC's label and NVIDIA_REQUIRE_CUDA say, whatever the image holds."""


@dataclass(frozen=True)
class TorchTargets:
    """The GPUs that an image's PyTorch was compiled for, according to TORCH_CUDA_ARCH_LIST."""

    names: tuple[str, ...]
    """Each is a compute capability, perhaps with a suffix: 8.0, 9.0a or 12.0+PTX."""
    certain: bool
    """Whether the list can be trusted. Only NGC's own PyTorch images use it for PyTorch itself."""


@dataclass(frozen=True)
class Requirements:
    """What a node must have to run an image. A version is empty where none is known."""

    architecture: str | None = None
    cuda: Version = ()
    """The major and the minor version of the image's CUDA."""
    cuda_inferred_from: str | None = None
    """What `cuda` was inferred from, such as "its tag". It is None if the image states its version."""
    cuda_owner: str = ""
    """The framework that `cuda` belongs to, if these are the requirements of one framework."""
    release_driver: str | None = None
    """The driver that the image was released with."""
    has_compat: bool | None = None
    """Whether the image has forward-compatibility libraries that may be used, or None if that is not known."""
    compat_cuda: Version = ()
    """The CUDA version that those libraries support."""
    compat_branches: tuple[int, ...] = ()
    """The driver branches on which the image says that they work."""
    torch_targets: TorchTargets | None = None
    rocm: str | None = None
    """The version of the image's ROCm. It is None if there is no sign of any, and empty if there is only a sign."""
    rocm_inferred_from: str | None = None
    software: GpuSoftware | None = None
    """What the image's files hold, if they have been read. Its frameworks outrank all the fields above."""
    basis: Basis = "description"

    # The rest comes from the catalogue.
    cpu_only: bool = False
    min_capability: Version = ()
    """The oldest GPU on which the image runs."""
    tested_capability: Version = ()
    """The oldest GPU that the image's publisher supports."""
    cpu_vendors: tuple[str, ...] = ()
    cpu_flags: tuple[str, ...] = ()

    @property
    def vendors(self) -> list[str]:
        """The vendors whose GPUs the image is built for: those of its frameworks, or else those of its toolkits."""
        frameworks = self.software.frameworks if self.software else ()
        of_frameworks = [framework.vendor for framework in frameworks if framework.vendor]
        of_toolkits = [NVIDIA] if self.cuda else []
        if self.rocm is not None:
            of_toolkits.append(AMD)
        return list(dict.fromkeys(of_frameworks or of_toolkits))

    @property
    def certain_cuda(self) -> Version:
        """The newest CUDA version that the image is certain to use."""
        if NVIDIA not in self.vendors:
            return ()
        if frameworks := self.built_for(NVIDIA):
            return max(major_and_minor(framework.toolkit) for framework in frameworks)
        return () if self.cuda_inferred_from else self.cuda

    @property
    def cuda_name(self) -> str:
        """What a reason calls the CUDA version, such as "CUDA 12.4" or "the CUDA 13.0 of PyTorch 2.14.1"."""
        name = f"CUDA {format_version(self.cuda)}"
        return f"the {name} of {self.cuda_owner}" if self.cuda_owner else name

    def built_for(self, vendor: str) -> list[Component]:
        """Return the frameworks and libraries that are built for one vendor's GPUs, or with "" for the CPU."""
        return self.software.built_for(vendor) if self.software else []

    def describe_build(self, vendor: str) -> str:
        """Return the evidence that the image is built for one vendor's GPUs, as a sentence."""
        if components := self.built_for(vendor):
            return f"{components[0]} is built for {components[0].built_for}"
        return f"it is built for {self.cuda_name if vendor == NVIDIA else f'ROCm {self.rocm}'}".strip()

    def for_framework(self, framework: Component) -> Requirements:
        """Return the requirements with the CUDA of one framework, which may be newer than that of the image's base."""
        cuda = parse_version(framework.toolkit)[:2]
        is_compat_too_old = bool(self.compat_cuda) and self.compat_cuda[:1] < cuda[:1]
        return replace(
            self,
            cuda=cuda,
            cuda_inferred_from=None,
            cuda_owner=framework.title,
            release_driver=self.release_driver if cuda <= self.compat_cuda else None,
            has_compat=False if is_compat_too_old else self.has_compat,
        )

    def lacks_toolkit_for(self, framework: Component) -> bool:
        """Return whether a framework needs CUDA libraries that the image does not have."""
        runtimes = self.software.cuda_runtimes if self.software else ()
        majors = {parse_version(version)[:1] for version in runtimes}
        needed = parse_version(framework.toolkit)[:1]
        return framework.needs_toolkit and not (needed in majors if needed else majors)

    def without_gpus(self) -> Requirements:
        """Return what is left of the requirements for a container that uses no GPU."""
        return replace(self, cuda=(), rocm=None, software=None, min_capability=())


def read_requirements(
    config: ImageConfig,
    architecture: str | None,
    reference: Reference | None = None,
    contents: ImageContents[Any] | None = None,
) -> Requirements:
    """Return the requirements that the image's description shows. `contents` is None before the download."""
    repository, tag = (reference.repository, reference.tag or "") if reference else ("", "")
    if config.cuda:
        cuda, inferred_from = parse_version(config.cuda), None
    else:
        cuda, inferred_from = _infer_cuda(config, tag, contents)
    rocm, rocm_inferred_from = _infer_rocm(config.env, repository, tag)
    folder = compat_folder(contents) if contents and cuda else None
    branches = re.findall(r"\bdriver>=([0-9]{3,4})\b", config.env.get("NVIDIA_REQUIRE_CUDA", ""))
    return Requirements(
        architecture=architecture,
        cuda=cuda,
        cuda_inferred_from=inferred_from,
        release_driver=_release_driver(config.env),
        has_compat=folder is not None if contents else _may_have_compat(config.env),
        compat_cuda=(contents and folder and _cuda_of_compat(contents.names_in(folder))) or cuda,
        compat_branches=tuple(sorted(set(map(int, branches)))),
        torch_targets=_torch_targets(config.env, certain=repository == _NGC_PYTORCH),
        rocm=rocm,
        rocm_inferred_from=rocm_inferred_from,
        min_capability=_oldest_gpu_by_tag(tag) if repository == _HUB_PYTORCH else (),
    )


def with_software(described: Requirements, software: GpuSoftware) -> Requirements:
    """Return the requirements by what the image's files hold. Where those are silent, its description still counts."""
    is_described = bool(described.vendors) or described.cpu_only
    requirements = replace(described, software=software, basis="description" if is_described else "contents")
    if software.rocm or software.libraries:
        requirements = replace(requirements, rocm=software.rocm, rocm_inferred_from=None, basis="contents")
    if runtimes := sorted(parse_version(version) for version in software.cuda_runtimes if "." in version):
        if described.cuda not in runtimes or described.cuda_inferred_from:
            inferred_from = "the newest of its several runtimes" if len(runtimes) > 1 else None
            requirements = replace(requirements, cuda=runtimes[-1], cuda_inferred_from=inferred_from)
        if requirements.cuda > described.compat_cuda:
            requirements = replace(requirements, release_driver=None)
        if requirements.cuda[:1] > described.compat_cuda[:1]:
            requirements = replace(requirements, has_compat=False)
        requirements = replace(requirements, basis="contents")
    if software.frameworks:
        is_locked = any(isinstance(framework, LockedFramework) for framework in software.frameworks)
        requirements = replace(requirements, cpu_only=False, basis="lock" if is_locked else "contents")
    if any(framework.code or isinstance(framework, LockedFramework) for framework in software.built_for(NVIDIA)):
        # The publisher's limit is about the framework that the image came with, and this may be another.
        tested = max(requirements.tested_capability, requirements.min_capability)
        requirements = replace(requirements, min_capability=(), tested_capability=tested)
    return requirements


def requirement_variables(config: ImageConfig | None) -> list[str]:
    """Return, as NAME=VALUE, the image's variables that a verdict rests on. The others may hold secrets."""
    if not config:
        return []
    names = ("CUDA_VERSION", "TORCH_CUDA_ARCH_LIST", "NVIDIA_REQUIRE_CUDA", *_COMPAT_VARIABLES, *_ROCM_VARIABLES)
    return [
        f"{name}={value}"
        for name, value in config.env.items()
        if name in names or re.fullmatch(r"NVIDIA_\w+_VERSION", name)
    ]


def compat_folder(contents: ImageContents[Any]) -> str | None:
    """Return the image's folder of forward-compatibility libraries, if it has one."""
    return next((folder for folder in COMPAT_FOLDERS if contents.find(f"{folder}/libcuda.so.1") is PathKind.FILE), None)


def ngc_release(config: ImageConfig) -> tuple[str, str] | None:
    """Return the repository and the release of the NGC image that this image is, or was built from."""
    for name, value in config.env.items():
        product = re.fullmatch(r"NVIDIA_([A-Z_]+)_VERSION", name)
        if product and re.match(r"[0-9]{2}\.[0-9]{2}\b", value):
            return f"nvcr.io/nvidia/{product[1].lower().replace('_', '')}", value
    return None


def _infer_cuda(config: ImageConfig, tag: str, contents: ImageContents[Any] | None) -> tuple[Version, str | None]:
    """Return the probable CUDA version of an image that states none, and the sign that suggests it."""
    if match := re.search(r"(?i)\bcuda>=([0-9.]+)", config.env.get("NVIDIA_REQUIRE_CUDA", "")):
        cuda = major_and_minor(match[1])
        if cuda and cuda != _PLACEHOLDER_CUDA:
            return cuda, "its NVIDIA_REQUIRE_CUDA"
    if match := re.search(r"(?i)(?:^|[-_.])cuda-?([0-9]{1,2}\.[0-9]{1,2})", tag):
        return parse_version(match[1]), "its tag"
    if contents and contents.find("/usr/local/cuda") is PathKind.FOLDER:
        for cuda in reversed(list(tables().drivers)):
            folder = f"/usr/local/cuda-{format_version(cuda)}"
            if contents.find(folder) is PathKind.FOLDER:
                return cuda, f"its folder {folder}"
    return (), None


def _infer_rocm(env: Mapping[str, str], repository: str, tag: str) -> tuple[str | None, str | None]:
    """Return the probable ROCm version of an image, and the sign that suggests it. No variable is a standard there."""
    if match := re.search(r"(?i)(?:^|[-_.])rocm-?([0-9]{1,2}\.[0-9]{1,2})", tag):
        return match[1], "its tag"
    if any(map(env.get, _ROCM_VARIABLES)):
        return toolkit_release(env.get("ROCM_VERSION", "")), "its variables"
    return ("", "its name") if repository.startswith("docker.io/rocm/") else (None, None)


def _oldest_gpu_by_tag(tag: str) -> Version:
    """Return the oldest capability in one of PyTorch's own images, whose tags read 2.8.0-cuda12.8-cudnn9-runtime."""
    release, _, cuda = tag.partition("-cuda")
    return tables().oldest_gpu_of_torch(parse_version(release), parse_version(cuda))


def _cuda_of_compat(names: list[str]) -> Version:
    """Return the CUDA version that a folder of forward-compatibility libraries supports, by their driver's version."""
    drivers = (re.fullmatch(r"libcuda\.so\.([0-9]{3,4}\.[0-9.]+)", name) for name in names)
    return max((tables().cuda_of(driver[1].partition(".")[0]) for driver in drivers if driver), default=())


def _release_driver(env: Mapping[str, str]) -> str | None:
    driver = env.get("CUDA_DRIVER_VERSION", "").strip()
    return driver if re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){1,2}", driver) else None


def _may_have_compat(env: Mapping[str, str]) -> bool | None:
    """Return True if the variables suggest forward-compatibility libraries, and else None.

    Only the image's files can show that they are missing.
    """
    if any(map(env.get, _COMPAT_VARIABLES)) or "driver>=" in env.get("NVIDIA_REQUIRE_CUDA", ""):
        return True
    return None


def _torch_targets(env: Mapping[str, str], *, certain: bool) -> TorchTargets | None:
    names = re.findall(r"(?<![\w.])[0-9]{1,2}\.[0-9][af]?(?:\+PTX)?", env.get("TORCH_CUDA_ARCH_LIST", ""))
    return TorchTargets(names=tuple(names), certain=certain) if names else None
