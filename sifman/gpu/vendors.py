"""The table of GPU vendors."""

from __future__ import annotations

from collections.abc import Mapping

from sifman.gpu.amd.vendor import Amd
from sifman.gpu.nvidia.vendor import Nvidia
from sifman.gpu.vendor import Vendor

VENDORS: Mapping[str, Vendor] = {vendor.name: vendor for vendor in (Nvidia(), Amd())}
"""Where a node has the GPUs of several, the first counts: a node with NVIDIA's may have AMD graphics in its CPU."""
