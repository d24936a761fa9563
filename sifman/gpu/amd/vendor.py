"""AMD as a `Vendor`. All of ROCm but its kernel module is in the image, so a container needs only the devices."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from sifman.base.gpu_setup import GpuSetup
from sifman.base.text import format_count
from sifman.gpu.amd import check, topology
from sifman.gpu.amd.topology import (
    CLOSED_DEVICE_REMEDY,
    FIRST_FILTER,
    KFD_DEVICE,
    RENDER_DEVICES,
    SECOND_FILTERS,
)
from sifman.gpu.grant import ANOTHER_NODE, GpuShortfallError, not_granted
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.reasons import Reason
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import AMD, GpuSoftware
from sifman.gpu.vendor import Vendor


class Amd(Vendor):
    """AMD's GPUs, with ROCm."""

    name = AMD
    presence = "AMD GPUs"

    def has_kernel_driver(self) -> bool:
        """Return whether the kernel's topology has a GPU, be it one that this job may not use."""
        found = topology.read_topology()
        return bool(found.gpus) or found.has_denied_gpus

    def describe(self, node: NodeInfo, environ: Mapping[str, str], *, quick: bool) -> NodeInfo:
        """Return the node with the GPUs of the kernel's topology, which is always quick to read."""
        gpus = topology.job_gpus(environ) or topology.read_topology().gpus
        cards = tuple(topology.with_overridden_target(gpu.device, environ) for gpu in gpus)
        return replace(node, driver=topology.driver_version() if cards else None, cards=cards)

    def leaves_any_gpu(self, environ: Mapping[str, str]) -> bool:
        """Return whether each list of GPUs that is set names any."""
        return all(map(topology.parse_list, topology.filters_in(environ)))

    def require_within_grant(self, requested: Mapping[str, str], environ: Mapping[str, str]) -> None:
        """Raise an error if the container's lists of GPUs leave one that the job's do not."""
        changed = [f"{name}={requested[name]}" for name in (FIRST_FILTER, *SECOND_FILTERS) if name in requested]
        if not changed:
            return
        gpus = topology.read_topology().gpus
        variables = topology.without_double_filter(environ)
        granted = set(map(id, topology.visible_gpus(gpus, variables)))  # two GPUs may look alike
        if not granted.issuperset(map(id, topology.visible_gpus(gpus, {**variables, **requested}))):
            raise not_granted(" ".join(changed), f"'{topology.filters_in(environ)[0]}'")

    def find_shortfall(self, environ: Mapping[str, str]) -> GpuShortfallError | None:
        """Return the device that this user cannot open, or how many of the job's GPUs are missing, if any are."""
        gpus = topology.job_gpus(environ)
        for device in topology.devices_of(gpus):
            if not os.path.exists(device):
                return GpuShortfallError.total(f"{device} is missing", ANOTHER_NODE)
            if not os.access(device, os.R_OK | os.W_OK):
                return GpuShortfallError.total(f"{device} is closed to you", CLOSED_DEVICE_REMEDY)
        variables = topology.without_double_filter(environ)
        if len(gpus) < topology.count_named(variables):
            granted = topology.filters_in(variables)[0]
            message = f"this job was granted the GPUs {granted}, but that leaves {format_count(len(gpus), 'GPU')}"
            return GpuShortfallError(message, ANOTHER_NODE)
        return None

    def setup(self, software: GpuSoftware | None, environ: Mapping[str, str], *, wanted: bool) -> GpuSetup:
        """Return the devices and the grant, with `--rocm` only for an image that is known to have no ROCm.

        That flag puts the host's libraries before the image's, and then those of one release meet another's files.
        """
        if not wanted:  # a container has the node's /dev anyway, so only the variables can keep it from the GPUs
            return GpuSetup(
                switched_off=["nv", "rocm"], variables=dict.fromkeys((FIRST_FILTER, SECOND_FILTERS[0]), "-1")
            )
        variables = topology.without_double_filter(environ)
        if software and not software.has_own_rocm:
            return GpuSetup(switched_on=["rocm"], switched_off=["nv"], variables=variables)
        devices = list(filter(os.path.exists, (KFD_DEVICE, RENDER_DEVICES)))
        return GpuSetup(switched_off=["nv", "rocm"], devices=devices, variables=variables)

    def check(self, requirements: Requirements, node: NodeInfo) -> list[Reason]:
        """Return the reasons about each GPU, and about the driver if its release is known."""
        return check.check(requirements, node)
