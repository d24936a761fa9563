"""Checking a job's image against the surveyed nodes that the job may get."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import IncompatibleError, SifmanError
from sifman.base.log import logger
from sifman.base.platform import Platform
from sifman.base.text import excerpt
from sifman.cluster.payloads import JobLaunch
from sifman.container.compatibility import requirements_of
from sifman.container.partitions import Partition, surveyed
from sifman.gpu.node_info import NodeInfo, parse_capability
from sifman.gpu.requirements import Requirements
from sifman.gpu.tables import Version, parse_version
from sifman.gpu.verdict import check_compatibility, find_refusal
from sifman.images.facts import ImageFacts
from sifman.images.session import Session
from sifman.scheduler.job import Job
from sifman.scheduler.protocol import Placement, Scheduler


@dataclass(frozen=True)
class JobCheck:
    """The check of an image against the nodes that a job may get."""

    nodes: Mapping[str, Sequence[NodeInfo]]
    """The surveyed kinds of node, keyed by what a message calls their place, such as "the partition gpu"."""
    wants_gpus: bool
    has_whole_nodes: bool
    """Whether the scheduler has no GPU resource, so that the job gets its nodes' GPUs without asking."""
    min_capability: Version
    allows_compat: bool
    """Whether the image's forward-compatibility libraries can be switched on."""
    is_enabled: bool

    def requirements(self, facts: ImageFacts, session: Session) -> Requirements:
        """Return what the image and the job's options together ask of a node."""
        requirements = requirements_of(facts, session.settings)
        requirements = replace(requirements, min_capability=max(requirements.min_capability, self.min_capability))
        return requirements if self.allows_compat else replace(requirements, has_compat=False)

    def require_compatible(self, facts: ImageFacts, session: Session) -> list[str]:
        """Refuse the image if the job may go to a place where it fails on every kind of node.

        Return a warning for each place where it fails in a way that is no ground for a refusal.
        """
        if not self.is_enabled:
            return []
        requirements = self.requirements(facts, session)
        described = self.requirements(replace(facts, software=None), session)
        if not self.wants_gpus:
            requirements, described = requirements.without_gpus(), described.without_gpus()
        warnings = []
        for place, nodes in self.nodes.items():
            results = [check_compatibility(requirements, node) for node in nodes]
            logger.debug("the verdicts on %s in %s: %s", facts.name, place, [result.level for result in results])
            if not all(result.level == "fail" for result in results):
                continue
            refusals = [
                find_refusal(result, check_compatibility(described, node)) for result, node in zip(results, nodes)
            ]
            if refusals[0] and all(refusals):
                raise IncompatibleError(
                    f"{facts.name} cannot run in {place}: {refusals[0].text}",
                    f"sifman check {facts.name}, for all partitions; --no-check submits it all the same",
                )
            warnings.append(f"{facts.name} may not run in {place}: {results[0].reasons[0].text}")
        return warnings


def check_for(job: Job, launch: JobLaunch, scheduler: Scheduler, session: Session) -> JobCheck:
    """Return the check for the nodes to which the scheduler may send the job."""
    min_capability = _min_capability(job)
    placement = scheduler.placement(job)
    places = [
        (place, partition)
        for partition in surveyed(session)
        if partition.scheduler == scheduler.name and (place := _place_of(partition, placement))
    ]
    has_untyped_gpus = any(partition.machine.has_gpu_driver and not partition.gpu_type for _, partition in places)
    has_whole_nodes = has_untyped_gpus and bool(scheduler.lacks_gpu_resource())
    wants_gpus = has_whole_nodes or scheduler.wants_gpus(job)
    nodes: dict[str, list[NodeInfo]] = {}
    for place, partition in places:
        if partition.machine.has_gpu_driver or not wants_gpus:
            nodes.setdefault(place, []).append(partition.machine)
    return JobCheck(
        nodes=nodes,
        wants_gpus=wants_gpus,
        has_whole_nodes=has_whole_nodes,
        min_capability=min_capability,
        # Only `sifman run` switches forward compatibility on.
        allows_compat=not scheduler.starts_container and launch.options.compat is not False,
        is_enabled=session.settings.with_flags(check=launch.options.check).check,
    )


def _min_capability(job: Job) -> Version:
    if not job.min_capability:
        return ()
    capability = parse_capability(job.min_capability)
    if not capability:
        raise SifmanError(
            f"--min-capability: '{excerpt(job.min_capability)}' is not a capability such as 8.0",
            code="invalid-argument",
        )
    return parse_version(capability)


def _place_of(partition: Partition, placement: Placement) -> str | None:
    """Return what a message calls the place of these nodes, or None if the job cannot go to them."""
    if placement.is_other_cluster:
        return None
    if placement.is_whole_pool:
        return "this pool"
    is_chosen = partition.name in placement.partitions if placement.partitions else partition.is_default
    if is_chosen and placement.gpu_type in ("", partition.gpu_type):
        return f"the partition {partition.name}"
    return None


def for_platform_of(nodes: Mapping[str, Sequence[NodeInfo]], session: Session) -> Session:
    """Return the session for the nodes' platform if they all have the same one, which need not be this machine's."""
    architectures = {node.architecture for nodes_of_place in nodes.values() for node in nodes_of_place}
    if len(architectures) != 1:
        return session
    return session.for_platform(Platform(architectures.pop()))
