"""Versions, and the tables about drivers, toolkits and GPUs. The figures and their sources are in tables.json."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, ...]
"""The numbers of a driver, a CUDA version or a compute capability. An empty one is unknown, and sorts first."""


def parse_version(text: str) -> Version:
    """Return the dotted number that the text starts with, or an empty version.

    Leading zeros are lost, so a driver such as 535.54.03 is kept as text for showing.
    """
    match = re.match(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})*)", text)
    return tuple(map(int, match[1].split("."))) if match else ()


def major_and_minor(text: str) -> Version:
    """Return exactly two numbers, such as (12, 0) for "12" and for "12.0.1", or an empty version."""
    numbers = parse_version(text)
    return (*numbers, 0)[:2] if numbers else ()


def format_version(numbers: Version) -> str:
    """Return a version as text, such as "12.4"."""
    return ".".join(map(str, numbers))


def toolkit_release(text: str) -> str:
    """Return at most the first two numbers of a version, such as "6.1" for "6.1.2-119", or "" if it has none."""
    return format_version(parse_version(text)[:2])


def is_at_least(driver: str, minimum: str) -> bool:
    """Return whether a driver is `minimum` or newer. A bare branch, such as 535, stands for any of its releases."""
    numbers = parse_version(driver)
    return numbers >= parse_version(minimum)[: len(numbers)]


@dataclass(frozen=True)
class CudaRange:
    """The CUDA versions that can compile for one compute capability."""

    first: Version
    last: Version | None
    """None if the newest CUDA still can."""


@dataclass(frozen=True)
class GpuModel:
    """What a GPU's name tells about it. What the name leaves open is None."""

    capability: str | None = None
    supports_forward_compatibility: bool | None = None


@dataclass(frozen=True)
class Tables:
    """The contents of tables.json. The tables that are keyed by a version list the oldest first."""

    drivers: Mapping[Version, str]
    """The driver that each CUDA version was released with."""
    minor: Mapping[int, str]
    """The oldest driver that runs all of a major CUDA version, through minor-version compatibility."""
    forward: Mapping[Version, Sequence[int]]
    """The driver branches that each CUDA version's forward-compatibility libraries accept."""
    capabilities: Mapping[Version, CudaRange]
    models: Mapping[str, GpuModel]
    """The models, keyed by a pattern for the words of their names. The first that matches counts."""
    data_centre_capabilities: Sequence[str]
    """The compute capabilities that only data-centre GPUs have."""
    own_cubins_only: Mapping[Version, Version]
    """The GPUs that run no cubins of a lower minor version, each with the CUDA version, if any, that lifts this."""
    ptx: Mapping[Version, Version]
    """The first CUDA version that knows a version of PTX. The versions between the rows go in step."""
    torch_builds: Sequence[tuple[Version, ...]]
    """Each row has a release of PyTorch, a CUDA version, and the oldest capability of the builds from those on."""
    amd_models: Mapping[str, str]
    """The gfx targets, keyed as `models` is."""
    rocm_windows: Mapping[str, tuple[Version, ...]]
    """The first and the last ROCm that each release of AMD's driver supports."""

    def model(self, name: str) -> GpuModel:
        """Return what is known of the NVIDIA GPU that has this name, which may be nothing."""
        return next((model for pattern, model in self.models.items() if _has_words(name, pattern)), GpuModel())

    def gfx_target(self, name: str) -> str | None:
        """Return the target of the AMD GPU that has this name, if it is known."""
        return next((target for pattern, target in self.amd_models.items() if _has_words(name, pattern)), None)

    def runs_older_cubins(self, capability: Version, cuda: Version) -> bool:
        """Return whether a GPU runs what this CUDA version has compiled for a lower minor version of its family."""
        lifted_by = self.own_cubins_only.get(capability)
        return lifted_by is None or (bool(lifted_by) and cuda >= lifted_by)

    def cuda_of_ptx(self, ptx: Version) -> Version:
        """Return the CUDA version that a driver must support to compile this version of PTX, or an empty one."""
        row = max((row for row in self.ptx if row <= ptx and row[0] == ptx[0]), default=None)
        if not row or len(ptx) < 2:
            return ()
        major, minor = self.ptx[row]
        return major, minor + ptx[1] - row[1]

    def oldest_gpu_of_torch(self, release: Version, cuda: Version) -> Version:
        """Return the oldest capability in PyTorch's own build for a CUDA version, or an empty one if it has all."""
        return next(
            (oldest for since, toolkit, oldest in self.torch_builds if release >= since and cuda >= toolkit), ()
        )

    def cuda_of(self, driver: str) -> Version:
        """Return the newest known CUDA version that this driver runs without limits."""
        return max((cuda for cuda, minimum in self.drivers.items() if is_at_least(driver, minimum)), default=())


@functools.cache
def tables() -> Tables:
    """Return the tables, which are read when they are first needed."""
    data = Path(__file__).with_name("tables.json").read_bytes()
    rows = {name: table["rows"] for name, table in json.loads(data).items()}
    return Tables(
        drivers={parse_version(cuda): driver for cuda, driver in rows["drivers"].items()},
        minor={int(major): driver for major, driver in rows["minor"].items()},
        forward={parse_version(cuda): branches for cuda, branches in rows["forward"].items()},
        capabilities={
            parse_version(capability): CudaRange(first=parse_version(first), last=parse_version(last) if last else None)
            for capability, (first, last) in rows["capabilities"].items()
        },
        models={
            pattern: GpuModel(capability=capability, supports_forward_compatibility=forward)
            for capability, forward, pattern in rows["models"]
        },
        data_centre_capabilities=rows["data_centre_capabilities"],
        own_cubins_only={
            parse_version(gpu): parse_version(cuda or "") for gpu, cuda in rows["own_cubins_only"].items()
        },
        ptx={parse_version(ptx): parse_version(cuda) for ptx, cuda in rows["ptx"].items()},
        torch_builds=[tuple(map(parse_version, row)) for row in rows["torch_builds"]],
        amd_models={pattern: target for target, pattern in rows["amd_models"]},
        rocm_windows={driver: tuple(map(parse_version, window)) for driver, window in rows["rocm_windows"].items()},
    )


def _has_words(name: str, pattern: str) -> bool:
    words = " ".join(re.findall(r"[A-Z0-9]+", name.upper()))
    return bool(re.search(rf"\b(?:{pattern})\b", words))
