"""What an image asks of a node, read from its configuration and, once it is here, from its files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from sifman.base.contents import ImageContents, PathKind
from sifman.base.oci import Config
from sifman.gpu.tables import Version, dotted, tables, version

COMPAT_FOLDERS = ("/usr/local/cuda/compat/lib.real", "/usr/local/cuda/compat")
_COMPAT_SIGNS = ("_CUDA_COMPAT_PATH", "CUDA_DRIVER_VERSION", "NV_CUDA_COMPAT_PACKAGE")
_STALE = (9, 0)
"""What NGC's label and NVIDIA_REQUIRE_CUDA say, whatever the image holds."""


@dataclass(frozen=True)
class Kernels:
    """The GPUs that the framework was compiled for."""

    targets: tuple[str, ...]
    """Such as 8.0, 9.0a or 12.0+PTX."""
    certain: bool


@dataclass(frozen=True)
class Requirements:
    architecture: str | None = None
    cuda: Version = ()
    hint: str | None = None
    """Where `cuda` comes from, if that is weaker than the image's own word."""
    own_driver: str | None = None
    """The driver that the image was released with."""
    has_compat: bool | None = None
    kernels: Kernels | None = None
    # From the catalogue:
    cpu_only: bool = False
    min_capability: Version = ()
    tested_capability: Version = ()
    cpu_vendors: tuple[str, ...] = ()
    cpu_flags: tuple[str, ...] = ()


def read_requirements(
    config: Config, architecture: str | None, tag: str = "", contents: ImageContents[Any] | None = None
) -> Requirements:
    env = config.env
    cuda, hint = (version(config.cuda), None) if config.cuda else _hinted(config, tag, contents)
    has_compat: bool | None = None
    if contents and cuda:
        has_compat = compat_folder(contents) is not None
    elif any(map(env.get, _COMPAT_SIGNS)) or "driver>=" in env.get("NVIDIA_REQUIRE_CUDA", ""):
        has_compat = True
    # Outside NGC's PyTorch it is a mere build setting, and often stale.
    listed = env.get("TORCH_CUDA_ARCH_LIST")
    targets = re.findall(r"(?<![\w.])[0-9]{1,2}\.[0-9][af]?(?:\+PTX)?", listed) if listed else []
    kernels = Kernels(tuple(targets), "NVIDIA_PYTORCH_VERSION" in env) if targets else None
    own_driver = env.get("CUDA_DRIVER_VERSION", "").strip()
    usable = own_driver and re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){1,2}", own_driver)
    return Requirements(architecture, cuda, hint, own_driver if usable else None, has_compat, kernels)


def requirement_variables(config: Config | None) -> list[str]:
    """Those that a verdict rests on. The others may hold anything."""
    telling = re.compile(
        rf"CUDA_VERSION|TORCH_CUDA_ARCH_LIST|NVIDIA_(REQUIRE_CUDA|\w+_VERSION)|{'|'.join(_COMPAT_SIGNS)}"
    )
    return [f"{name}={value}" for name, value in (config.env if config else {}).items() if telling.fullmatch(name)]


def compat_folder(contents: ImageContents[Any]) -> str | None:
    return next((folder for folder in COMPAT_FOLDERS if contents.find(f"{folder}/libcuda.so.1") is PathKind.FILE), None)


def ngc_release(config: Config) -> tuple[str, str] | None:
    """The repository and the release of NGC that an image is, or was built from."""
    for name, value in config.env.items():
        if (found := re.fullmatch(r"NVIDIA_([A-Z_]+)_VERSION", name)) and re.match(r"[0-9]{2}\.[0-9]{2}\b", value):
            return f"nvcr.io/nvidia/{found[1].lower().replace('_', '')}", value
    return None


def _hinted(config: Config, tag: str, contents: ImageContents[Any] | None) -> tuple[Version, str | None]:
    required = re.search(r"(?i)\bcuda>=([0-9.]+)", config.env.get("NVIDIA_REQUIRE_CUDA", ""))
    if required and (cuda := (*version(required[1]), 0)[:2]) != _STALE and len(cuda) == 2:
        return cuda, "its NVIDIA_REQUIRE_CUDA"
    if found := re.search(r"(?i)(?:^|[-_.])cuda-?([0-9]{1,2}\.[0-9]{1,2})", tag):
        return version(found[1]), "its tag"
    if contents and contents.find("/usr/local/cuda") is PathKind.FOLDER:
        for cuda in reversed(list(tables().drivers)):
            if contents.find(folder := f"/usr/local/cuda-{dotted(cuda)}") is PathKind.FOLDER:
                return cuda, f"its folder {folder}"
    return (), None
