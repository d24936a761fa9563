"""What an image requires of a node, read from its configuration and, once it is stored, from its files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.oci import ImageConfig
from sifman.gpu.tables import Version, format_version, major_and_minor, parse_version, tables

COMPAT_FOLDERS = ("/usr/local/cuda/compat/lib.real", "/usr/local/cuda/compat")
"""Where images keep NVIDIA's forward-compatibility libraries, which let a new CUDA run on an older driver."""
_COMPAT_VARIABLES = ("_CUDA_COMPAT_PATH", "CUDA_DRIVER_VERSION", "NV_CUDA_COMPAT_PACKAGE")
_PLACEHOLDER_CUDA = (9, 0)
"""What NGC's label and NVIDIA_REQUIRE_CUDA say, whatever the image holds."""


@dataclass(frozen=True)
class TorchTargets:
    """The GPUs that an image's PyTorch was compiled for, according to TORCH_CUDA_ARCH_LIST."""

    names: tuple[str, ...]
    """Each is a compute capability, perhaps with a suffix: 8.0, 9.0a or 12.0+PTX."""
    certain: bool
    """Whether the list can be trusted. Outside NGC's PyTorch images it is a mere build setting, and often stale."""


@dataclass(frozen=True)
class Requirements:
    """What a node must have to run an image. A version is empty where none is known."""

    architecture: str | None = None
    cuda: Version = ()
    """The major and the minor version of the image's CUDA."""
    cuda_inferred_from: str | None = None
    """What `cuda` was inferred from, such as "its tag". It is None if the image states its version."""
    release_driver: str | None = None
    """The driver that the image was released with."""
    has_compat: bool | None = None
    """Whether the image has forward-compatibility libraries that may be used, or None if that is not known."""
    torch_targets: TorchTargets | None = None

    # The rest comes from the catalogue.
    cpu_only: bool = False
    min_capability: Version = ()
    """The oldest GPU on which the image runs."""
    tested_capability: Version = ()
    """The oldest GPU that the image's publisher supports."""
    cpu_vendors: tuple[str, ...] = ()
    cpu_flags: tuple[str, ...] = ()


def read_requirements(
    config: ImageConfig,
    architecture: str | None,
    tag: str = "",
    contents: ImageContents[Any] | None = None,
) -> Requirements:
    """Return the requirements that the image itself shows. `contents` is None before the download."""
    if config.cuda:
        cuda, inferred_from = parse_version(config.cuda), None
    else:
        cuda, inferred_from = _infer_cuda(config, tag, contents)
    return Requirements(
        architecture=architecture,
        cuda=cuda,
        cuda_inferred_from=inferred_from,
        release_driver=_release_driver(config.env),
        has_compat=_has_compat(config.env, contents if cuda else None),
        torch_targets=_torch_targets(config.env),
    )


def requirement_variables(config: ImageConfig | None) -> list[str]:
    """Return, as NAME=VALUE, the image's variables that a verdict rests on. The others may hold secrets."""
    if not config:
        return []
    names = ("CUDA_VERSION", "TORCH_CUDA_ARCH_LIST", "NVIDIA_REQUIRE_CUDA", *_COMPAT_VARIABLES)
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


def _release_driver(env: Mapping[str, str]) -> str | None:
    driver = env.get("CUDA_DRIVER_VERSION", "").strip()
    return driver if re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){1,2}", driver) else None


def _has_compat(env: Mapping[str, str], contents: ImageContents[Any] | None) -> bool | None:
    """Only the image's files can show that the libraries are missing. Its variables can suggest that they are there."""
    if contents:
        return compat_folder(contents) is not None
    if any(map(env.get, _COMPAT_VARIABLES)) or "driver>=" in env.get("NVIDIA_REQUIRE_CUDA", ""):
        return True
    return None


def _torch_targets(env: Mapping[str, str]) -> TorchTargets | None:
    names = re.findall(r"(?<![\w.])[0-9]{1,2}\.[0-9][af]?(?:\+PTX)?", env.get("TORCH_CUDA_ARCH_LIST", ""))
    return TorchTargets(names=tuple(names), certain="NVIDIA_PYTORCH_VERSION" in env) if names else None
