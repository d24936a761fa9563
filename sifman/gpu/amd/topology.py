"""The AMD GPUs of this node, from the kernel's topology, and which of them the job's variables leave."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.log import ignoring
from sifman.gpu.grant import VISIBLE_DEVICES
from sifman.gpu.node_info import GpuDevice

NODES = Path("/sys/class/kfd/kfd/topology/nodes")
DRIVER_VERSION = Path("/sys/module/amdgpu/version")
KFD_DEVICE = "/dev/kfd"
RENDER_DEVICES = "/dev/dri"
CLOSED_DEVICE_REMEDY = "ask your administrator to add you to the group of that device, which is often render or video"

FIRST_FILTER = "ROCR_VISIBLE_DEVICES"
"""The variable that picks among the node's GPUs."""
SECOND_FILTERS = ("HIP_VISIBLE_DEVICES", VISIBLE_DEVICES, "GPU_DEVICE_ORDINAL")
"""The variables that pick among what the first has left. Only the first of them that is set counts."""
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


@dataclass(frozen=True)
class AmdGpu:
    """A GPU in the topology. An MI250X appears as two."""

    device: GpuDevice
    render_device: str | None
    """The file in /dev/dri that a program must be able to open, beside /dev/kfd."""
    compute_units: int | None


@dataclass(frozen=True)
class Topology:
    """The GPUs that this process can see, in the order in which ROCm counts them."""

    gpus: Sequence[AmdGpu] = ()
    has_denied_gpus: bool = False
    """Whether there are more, from which the job's control group keeps it."""


def read_topology() -> Topology:
    """Return this node's topology. It is empty on a node without AMD's driver."""
    gpus, has_denied_gpus = [], False
    with suppress(OSError):  # most nodes have no such folder
        for number in sorted(filter(str.isdecimal, os.listdir(NODES)), key=int):
            try:
                gpu = parse_properties(_read(NODES / number / "properties"))
            except PermissionError:
                has_denied_gpus = True
                continue
            if gpu:
                gpus.append(replace(gpu, device=replace(gpu.device, memory=_memory_of(NODES / number))))
    return Topology(gpus=gpus, has_denied_gpus=has_denied_gpus)


def parse_properties(text: str) -> AmdGpu | None:
    """Return the GPU that the file `properties` of a topology's node describes, or None if that node is a CPU."""
    fields = _numbers_in(text)
    version = fields.get("gfx_target_version", 0)
    if not version and not fields.get("simd_count"):  # kernels from before 2022 state no version
        return None
    target = _target(version // 10000, version // 100 % 100, version % 100) if version else None
    location, unique_id = fields.get("location_id"), fields.get("unique_id")
    pci_bus_id = None
    if location:
        pci_bus_id = f"{fields.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"
    simds_per_unit = fields.get("simd_per_cu")
    return AmdGpu(
        device=GpuDevice(
            name=f"AMD {target or 'GPU'}",
            capability=target,
            uuid=f"GPU-{unique_id:016x}" if unique_id else None,
            pci_bus_id=pci_bus_id,
        ),
        render_device=f"{RENDER_DEVICES}/renderD{minor}" if (minor := fields.get("drm_render_minor")) else None,
        compute_units=fields.get("simd_count", 0) // simds_per_unit if simds_per_unit else None,
    )


def driver_version() -> str | None:
    """Return the version of the kernel module. It is not ROCm's, and the module that comes with Linux has none."""
    with suppress(OSError):
        return _read(DRIVER_VERSION).strip() or None
    return None


def job_gpus(environ: Mapping[str, str]) -> list[AmdGpu]:
    """Return the GPUs that a container gets, in the order in which its programs count them."""
    return visible_gpus(read_topology().gpus, without_double_filter(environ))


def devices_of(gpus: Sequence[AmdGpu]) -> list[str]:
    """Return the files in /dev that a program must be able to open, in order to use these GPUs."""
    return [KFD_DEVICE, *(gpu.render_device for gpu in gpus if gpu.render_device)]


def without_double_filter(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that list the job's GPUs, such that they leave all that the job was granted.

    Unless a site tells it the vendor, Slurm sets them all alike. But the others count within what the first has left,
    so that a grant of 2,3 would leave nothing.
    """
    variables = {name: environ[name] for name in (FIRST_FILTER, *SECOND_FILTERS) if name in environ}
    granted = variables.get(FIRST_FILTER, "")
    if count := len(parse_list(granted)):
        repeated = [name for name in SECOND_FILTERS if variables.get(name) == granted]
        variables |= dict.fromkeys(repeated, ",".join(map(str, range(count))))
    return variables


def visible_gpus(gpus: Sequence[AmdGpu], variables: Mapping[str, str]) -> list[AmdGpu]:
    """Return the GPUs that ROCm shows a program which has these variables."""
    visible = list(gpus)
    for listed in filters_in(variables):
        chosen: list[AmdGpu] = []
        for name in parse_list(listed):
            gpu = _gpu_named(name, visible)
            if not gpu or any(gpu is earlier for earlier in chosen):
                break
            chosen.append(gpu)
        visible = chosen
    return visible


def filters_in(variables: Mapping[str, str]) -> list[str]:
    """Return the lists of GPUs that ROCm applies, one after the other."""
    second = [variables[name] for name in SECOND_FILTERS if name in variables][:1]
    return [variables[FIRST_FILTER], *second] if FIRST_FILTER in variables else second


def count_named(variables: Mapping[str, str]) -> int:
    """Return how many GPUs the variables promise a program, or 0 if they list none."""
    return min((len(parse_list(listed)) for listed in filters_in(variables)), default=0)


def parse_list(listed: str) -> list[str]:
    """Return the numbers and UUIDs in a list of GPUs, up to the first word that is neither."""
    match = re.match(r"(?:\s*(?:[0-9]{1,3}|GPU-[0-9a-fA-F]+)\s*(?:,|$))*", listed)
    return re.findall(r"[^\s,]+", match[0]) if match else []


def with_overridden_target(device: GpuDevice, environ: Mapping[str, str]) -> GpuDevice:
    """Return the GPU with the target that HSA_OVERRIDE_GFX_VERSION makes it pose as, if that is set."""
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,3})", environ.get(_OVERRIDE, "").strip())
    return replace(device, capability=_target(*map(int, match.groups()))) if match else device


def _target(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def _gpu_named(name: str, gpus: Sequence[AmdGpu]) -> AmdGpu | None:
    if name.isdigit():
        return gpus[int(name)] if int(name) < len(gpus) else None
    matches = [gpu for gpu in gpus if (gpu.device.uuid or "").lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _memory_of(node: Path) -> int | None:
    with ignoring(OSError):
        return _numbers_in(_read(node / "mem_banks/0/properties")).get("size_in_bytes")
    return None


def _numbers_in(text: str) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(?m)^(\w+) ([0-9]{1,20})$", text)}


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")
