"""Whether a node's driver runs a CUDA version: in full, or through one of NVIDIA's two compatibility modes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from sifman.gpu.node_info import GpuDevice, NodeInfo
from sifman.gpu.reasons import Reason
from sifman.gpu.requirements import Requirements
from sifman.gpu.tables import Version, is_at_least, parse_version, tables


def check_driver(requirements: Requirements, node: NodeInfo) -> Reason:
    """Return the reason about the node's driver."""
    cuda, cuda_name, driver = requirements.cuda, requirements.cuda_name, node.driver
    minimum = _minimum_driver(cuda)
    if not driver:
        demand = f"{cuda_name} needs driver {minimum} or newer" if minimum else f"it holds {cuda_name}"
        return Reason("unknown", f"{demand}, and the driver is not known", doubt="other", code="driver-unknown")

    full_drivers = filter(None, (_toolkit_driver(cuda), requirements.release_driver))
    if any(is_at_least(driver, full_driver) for full_driver in full_drivers) or parse_version(node.cuda or "") >= cuda:
        return Reason("ok", f"driver {driver} runs {cuda_name}", code="driver-ok")
    if not minimum or cuda < min(tables().drivers):
        text = f"{cuda_name} is not in sifman's tables, so driver {driver} may be too old"
        return Reason("unknown", text, doubt="too new", code="cuda-not-in-tables")
    if is_at_least(driver, minimum):
        text = (
            f"driver {driver} runs {cuda_name} through minor-version compatibility: "
            "without PTX compilation or the features of newer drivers"
        )
        return Reason("warn", text, code="minor-version-compat")
    gap = f"{cuda_name} needs driver {minimum} or newer, and the node has {driver}"
    return check_forward_compatibility(requirements, driver, node.cards, gap)


def _toolkit_driver(cuda: Version) -> str | None:
    """Return the driver that came with this CUDA version, or with the next one that the tables have."""
    return next((driver for toolkit, driver in tables().drivers.items() if toolkit >= cuda), None)


def _minimum_driver(cuda: Version) -> str | None:
    """Return the oldest driver that runs this CUDA version without forward-compatibility libraries."""
    toolkit_driver = _toolkit_driver(cuda)
    minor_driver = tables().minor.get(cuda[0])
    if toolkit_driver and (not minor_driver or is_at_least(minor_driver, toolkit_driver)):
        return toolkit_driver
    return minor_driver


def check_forward_compatibility(
    requirements: Requirements,
    driver: str,
    gpus: Sequence[GpuDevice],
    gap: str,
) -> Reason:
    """Check whether the image's libraries can make up for a driver that is too old, which `gap` puts in words."""
    cuda, branch = requirements.cuda, parse_version(driver)[0]
    packages = {toolkit: branches for toolkit, branches in tables().forward.items() if toolkit[0] == cuda[0]}
    oldest_branch = min(chain(requirements.compat_branches, *packages.values()), default=None)
    gpu_support = {gpu.supports_forward_compatibility for gpu in gpus}
    if oldest_branch is None or branch < oldest_branch:
        return Reason("fail", gap, doubt="too new", code="driver-too-old")
    if gpu_support == {False}:
        text = f"{gap}; forward compatibility does not work on {gpus[0].name}"
        return Reason("fail", text, doubt="too new", code="forward-compat-wrong-gpu")
    if requirements.has_compat is False:
        text = f"{gap}; its forward-compatibility libraries are missing or switched off"
        return Reason("fail", text, doubt="too new", code="forward-compat-missing")

    caveats = []
    if not requirements.has_compat:
        caveats.append("the image may lack them")
    if gpu_support != {True}:
        caveats.append("they work only on data-centre GPUs and a few others")
    # A newer package drops old branches, and never adds one that is older than this package.
    newer_packages = (branches for toolkit, branches in packages.items() if toolkit >= cuda)
    if branch not in chain(requirements.compat_branches, *newer_packages):
        caveats.append(f"NVIDIA does not support them on branch {branch}")
    if caveats:
        text = f"{gap}; forward-compatibility libraries may bridge that, but {', and '.join(caveats)}"
        compat = bool(requirements.has_compat)
        return Reason("warn", text, doubt="too new", compat=compat, code="forward-compat-doubtful")
    text = f"{gap}; it runs with its forward-compatibility libraries"
    return Reason("warn", text, compat=True, code="forward-compat")
