"""All that sifman needs of a maker of GPUs. A new one needs a package, and an entry in `vendors`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from sifman.base.gpu_setup import GpuSetup
from sifman.gpu.grant import GpuShortfallError
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.reasons import Reason
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import GpuSoftware


class Vendor(Protocol):
    """A maker of GPUs, with its driver and its toolkit. `environ` is always the environment of the job or the shell."""

    name: str
    presence: str
    """What a node with these GPUs has, in words that follow "this node has"."""

    def has_kernel_driver(self) -> bool:
        """Return whether the kernel of this node shows the vendor's GPUs. No program is started."""

    def describe(self, node: NodeInfo, environ: Mapping[str, str], *, quick: bool) -> NodeInfo:
        """Return this node with its driver, and with the GPUs that this process may get.

        If `quick`, the answer may be an earlier one.
        """

    def leaves_any_gpu(self, environ: Mapping[str, str]) -> bool:
        """Return False if the variables hide all GPUs, as they do when a job is meant to use the CPU."""

    def require_within_grant(self, requested: Mapping[str, str], environ: Mapping[str, str]) -> None:
        """Raise an error if the variables that the user sets for a container would give it another job's GPU."""

    def find_shortfall(self, environ: Mapping[str, str]) -> GpuShortfallError | None:
        """Return why a container would get fewer GPUs than the job was granted, although the node has a driver."""

    def setup(self, software: GpuSoftware | None, environ: Mapping[str, str], *, wanted: bool) -> GpuSetup:
        """Return how to start an image with the GPUs, or without. `software` is None if it has not been read."""

    def check(self, requirements: Requirements, node: NodeInfo) -> list[Reason]:
        """Return the reasons for the verdict on an image that is built for this vendor's GPUs."""
