"""NVIDIA as a `Vendor`. The runtime's `--nv` mounts the node's driver, and CUDA_VISIBLE_DEVICES holds the grant."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from sifman.base.gpu_setup import GpuSetup
from sifman.gpu.grant import NO_DEVICES, VISIBLE_DEVICES, GpuShortfallError, not_granted
from sifman.gpu.node_info import NodeInfo, parse_visible_devices
from sifman.gpu.nvidia import check, driver
from sifman.gpu.reasons import Reason
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import NVIDIA, GpuSoftware
from sifman.gpu.vendor import Vendor


class Nvidia(Vendor):
    """NVIDIA's GPUs, with CUDA."""

    name = NVIDIA
    presence = "an NVIDIA driver"

    def has_kernel_driver(self) -> bool:
        """Return whether the kernel has NVIDIA's driver loaded."""
        return os.path.exists(driver.KERNEL_DRIVER / "version")

    def describe(self, node: NodeInfo, environ: Mapping[str, str], *, quick: bool) -> NodeInfo:
        """Return the node with what the kernel's files say, or nvidia-smi."""
        return driver.describe(node, environ, quick=quick)

    def leaves_any_gpu(self, environ: Mapping[str, str]) -> bool:
        """Return whether CUDA_VISIBLE_DEVICES names a GPU, or is not set."""
        return bool(parse_visible_devices(environ.get(VISIBLE_DEVICES, "0")))

    def require_within_grant(self, requested: Mapping[str, str], environ: Mapping[str, str]) -> None:
        """Raise an error if the container's CUDA_VISIBLE_DEVICES names a GPU that the job's does not."""
        devices, granted = requested.get(VISIBLE_DEVICES, ""), environ.get(VISIBLE_DEVICES)
        if granted is not None and devices not in NO_DEVICES and not _names_in(devices) <= _names_in(granted):
            raise not_granted(f"{VISIBLE_DEVICES}={devices}", f"'{granted}'")

    def find_shortfall(self, environ: Mapping[str, str]) -> GpuShortfallError | None:
        """Return what is wrong with the driver's library, its kernel module or its list of GPUs, if anything is."""
        return driver.find_shortfall(environ)

    def setup(self, software: GpuSoftware | None, environ: Mapping[str, str], *, wanted: bool) -> GpuSetup:
        """Return `--nv`, or `--no-nv`. No image can use the GPUs without the node's own libcuda."""
        return GpuSetup(switched_on=["nv"]) if wanted else GpuSetup(switched_off=["nv"])

    def check(self, requirements: Requirements, node: NodeInfo) -> list[Reason]:
        """Return the reasons about the driver and about each GPU."""
        return check.check(requirements, node)


def _names_in(devices: str) -> set[str]:
    return set(re.findall(r"[^\s,]+", devices))
