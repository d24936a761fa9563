"""Which nodes an image is checked against: this one, one that the user describes, or those of a survey."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.log import logger
from sifman.base.platform import parse_platform
from sifman.base.text import excerpt, format_age, format_list
from sifman.container.partitions import labelled, surveyed
from sifman.gpu.local import this_node
from sifman.gpu.node_info import CPU_VENDORS, NodeInfo, parse_driver, parse_gpu
from sifman.gpu.software import AMD, NVIDIA
from sifman.gpu.tables import format_version, parse_version, tables
from sifman.images.session import Session

THIS_NODE = "this node"
DESCRIBED_NODE = "that node"
_STALE_SURVEY_SECONDS = 90 * 24 * 3600
_MOST_PARTITIONS_NAMED = 20


@dataclass(frozen=True)
class NodeSelector:
    """The flags that say which node to check against, as the user has typed them.

    With none of them set, it stands for this node, or for the surveyed ones if this node has no GPU.
    """

    driver: str | None = None
    gpu: str | None = None
    cpu: str | None = None
    partition: str | None = None
    platform: str | None = None

    @property
    def describes_node(self) -> bool:
        """Whether the user has said anything about the node. The platform does not count: it also picks the image."""
        return any(value is not None for value in (self.driver, self.gpu, self.cpu, self.partition))


def selected_nodes(selector: NodeSelector, session: Session) -> Mapping[str, NodeInfo]:
    """Return the nodes that the selector stands for, keyed by THIS_NODE, DESCRIBED_NODE or a partition's label."""
    if selector.partition is not None:
        if selector.driver or selector.gpu or selector.cpu:
            raise SifmanError(
                "--for-partition says what the node has, so --driver, --gpu and --cpu cannot",
                code="conflicting-options",
            )
        return _surveyed_nodes(selector.partition, session)

    described = _described_node(selector)
    if described.cards and (described.driver or described.vendor == AMD):  # AMD's driver seldom matters
        return {DESCRIBED_NODE: described}
    local = this_node(session.environ, quick=False)
    if not local.has_gpu_driver and selector == NodeSelector():
        partitions = _surveyed_nodes(None, session)
        if partitions:
            logger.debug("this node has no driver, so the surveyed partitions stand in for it")
            return partitions
    return {THIS_NODE: _complete_description(described, local)}


def gpu_nodes(selector: NodeSelector, session: Session) -> list[NodeInfo]:
    """Return the kinds of GPU node on all of which an image must run. They have one architecture."""
    nodes = {label: node for label, node in selected_nodes(selector, session).items() if node.has_gpu_driver}
    if not nodes:
        place = f"the partition {selector.partition}" if selector.partition else THIS_NODE
        raise SifmanError(
            f"this needs to know the GPU and its driver, and {place} has none",
            "--driver 535.104.05 --gpu A100; or sifman survey, and --for-partition",
            code="driver-unknown",
        )
    if not selector.partition and len({(node.driver, node.cards) for node in nodes.values()}) > 1:
        raise SifmanError(
            f"the partitions differ: {format_list(list(nodes), _MOST_PARTITIONS_NAMED)}",
            "--for-partition NAME",
            code="partitions-differ",
        )
    architecture = next(iter(nodes.values())).architecture
    return [node for node in nodes.values() if node.architecture == architecture]


def newest_common_cuda(nodes: Iterable[NodeInfo]) -> str:
    """Return the newest CUDA version that all the NVIDIA drivers of these nodes can run, or "" if that is not known."""
    with_cuda = (node for node in nodes if node.driver and node.vendor == NVIDIA)
    versions = (parse_version(node.cuda or "") or tables().cuda_of(node.driver or "") for node in with_cuda)
    return format_version(min(versions, default=()))


def _described_node(selector: NodeSelector) -> NodeInfo:
    """Return a node of which only the flags are known."""
    if selector.cpu and selector.cpu.lower() not in CPU_VENDORS:
        raise SifmanError(f"the CPU '{excerpt(selector.cpu)}' is neither intel nor amd", code="invalid-argument")
    gpu = None if selector.gpu is None else parse_gpu(selector.gpu)
    return NodeInfo(
        architecture=parse_platform(selector.platform).architecture,
        driver=None if selector.driver is None else parse_driver(selector.driver, gpu.vendor if gpu else NVIDIA),
        cards=(gpu,) if gpu else (),
        cpu_vendor=CPU_VENDORS[selector.cpu.lower()] if selector.cpu else None,
    )


def _complete_description(described: NodeInfo, local: NodeInfo) -> NodeInfo:
    """Return the described node, with what the flags leave open taken from this node if that can be the one meant."""
    means_other_gpus = described.vendor is not None and not (local.has_gpu_driver and described.vendor == local.vendor)
    if described.architecture != local.architecture or means_other_gpus:
        return described

    # A login node without GPUs says nothing about those of the other nodes, so "no driver" becomes "not known".
    node = replace(local, driver=local.driver or None, cards=described.cards or local.cards)
    if described.driver:
        node = replace(node, driver=described.driver, cuda=None)
    if described.cpu_vendor:
        node = replace(node, cpu_vendor=described.cpu_vendor, cpu_flags=None)
    return node


def _surveyed_nodes(name: str | None, session: Session) -> dict[str, NodeInfo]:
    """Return, by label, the kinds of node in the partition of this name or label. None stands for every partition."""
    partitions = labelled(surveyed(session))
    chosen = {label: partition for label, partition in partitions.items() if name in (None, partition.name, label)}
    if chosen:
        age = time.time() - min(partition.time for partition in chosen.values())
        if age > _STALE_SURVEY_SECONDS:
            logger.warning("the survey is from %s, and drivers change; sifman survey renews it", format_age(age))
    elif name is not None:
        message = f"the partition {excerpt(name)} has not been surveyed"
        if partitions:
            message += f"; surveyed are {format_list(list(partitions), _MOST_PARTITIONS_NAMED)}"
        raise NotFoundError(message, f"sifman survey -p {name}", code="not-surveyed")
    return {label: partition.machine for label, partition in chosen.items()}
