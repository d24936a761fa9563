"""Finding out what this node has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from sifman.base.log import ignoring, logger
from sifman.base.platform import host_platform
from sifman.base.programs import find_program
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.software import NVIDIA
from sifman.gpu.vendor import Vendor
from sifman.gpu.vendors import VENDORS

_CPUINFO_CHARACTERS = 1 << 14
"""Enough for the first processor. The file repeats itself for each of the others."""


def local_vendor(environ: Mapping[str, str]) -> Vendor | None:
    """Return the vendor of this node's GPUs, or None if it has none. No program is started."""
    for vendor in VENDORS.values():
        if vendor.has_kernel_driver():
            return vendor
    return VENDORS[NVIDIA] if find_program("nvidia-smi", environ) else None  # a container may hide the kernel's files


def this_node(environ: Mapping[str, str], *, quick: bool) -> NodeInfo:
    """Return what this node has, with only the GPUs that this process may get. A `quick` answer may be cached."""
    vendor = local_vendor(environ)
    node = vendor.describe(this_cpu(), environ, quick=quick) if vendor else replace(this_cpu(), driver="")
    logger.debug("this node is %s", node.summary)
    return node


def this_cpu() -> NodeInfo:
    """Return this node's architecture and CPU, and leave its driver and GPUs unknown."""
    architecture = host_platform().architecture
    with ignoring(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        return parse_cpuinfo(architecture, file.read(_CPUINFO_CHARACTERS))
    return NodeInfo(architecture)


def parse_cpuinfo(architecture: str, text: str) -> NodeInfo:
    """Return a node with the CPU that the text of /proc/cpuinfo describes."""
    vendor = re.search(r"(?m)^vendor_id\s*: *(.*)$", text)
    flags = re.search(r"(?m)^(?:flags|Features)\s*: *(.*)$", text)
    return NodeInfo(
        architecture,
        cpu_vendor=vendor[1] if vendor else None,
        cpu_flags=tuple(flags[1].split()) if flags else None,
    )
