"""Learning what the nodes of each partition or pool have, so that a login node can check images for them."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from dataclasses import replace
from threading import Event

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.platform import Platform
from sifman.base.threads import Pool
from sifman.container.partitions import Partition, record_partition, record_pool
from sifman.gpu.amd import topology
from sifman.gpu.local import parse_cpuinfo
from sifman.gpu.node_info import CPU_VENDORS, GpuDevice, NodeInfo
from sifman.gpu.nvidia import smi
from sifman.gpu.nvidia.driver import parse_kernel_version
from sifman.gpu.software import AMD
from sifman.gpu.tables import parse_version, tables
from sifman.images.session import Session
from sifman.scheduler.protocol import Scheduler
from sifman.scheduler.survey import AdSurvey, AdvertisedNode, JobSurvey, SurveyJob

# It is plain shell, because a partition may have another processor than sifman's Python was built for.
_REPORT_SCRIPT = f"""\
echo @sifman; uname -m
echo @sifman; sed '/^$/q' /proc/cpuinfo
echo @sifman; cat /proc/driver/nvidia/version
echo @sifman; timeout 20 nvidia-smi --query-gpu=compute_cap,{smi.FIELDS} {smi.FORMAT} ||
    timeout 20 nvidia-smi --query-gpu={smi.FIELDS} {smi.FORMAT}
echo @sifman; timeout 10 nvidia-smi
echo @sifman; cat {topology.DRIVER_VERSION}
echo @sifman; for node in {topology.NODES}/*; do cat "$node/properties"; echo; done
echo @sifman
"""
_SEPARATOR = "@sifman\n"
_SECTION_COUNT = 7


def survey_with_jobs(survey: JobSurvey, scheduler: Scheduler, session: Session) -> list[Partition]:
    """Run all the survey's jobs at once, and return the partitions that have answered.

    Each answer is recorded as it comes. A partition that gives none keeps its old record.
    """
    cluster, stop = scheduler.cluster_name() or "", Event()

    def run_job(job: SurveyJob) -> Partition | None:
        answer = survey.run(job, _REPORT_SCRIPT, stop)
        node = _node_from_report(answer.output, job)
        if not node:
            if not stop.is_set():
                logger.warning("%s is not surveyed: %s", job.partition, answer.failure)
            return None
        partition = Partition(
            name=job.partition,
            scheduler=scheduler.name,
            cluster=cluster,
            machine=node,
            time=int(time.time()),
            gpu_type=job.gpu_type or "",
            is_default=job.is_default,
        )
        record_partition(session.stores.writable, partition)
        return partition

    with Pool(max(len(survey.jobs), 1)) as pool:
        try:
            return [partition for partition in pool.map(run_job, survey.jobs) if partition]
        finally:
            stop.set()  # after an error or Ctrl-C, this withdraws the jobs that are left


def survey_from_ads(survey: AdSurvey, scheduler: Scheduler, session: Session) -> list[Partition]:
    """Record and return what the nodes advertise. Each kind of node counts as a partition, named after its GPU."""
    nodes = dict.fromkeys(_node_from_ad(advertised) for advertised in survey.read())
    if not nodes:
        raise SifmanError("the pool shows no machine", code="scheduler-failed")
    cluster, now = scheduler.cluster_name() or "", int(time.time())
    partitions = [
        Partition(name=_name_after_gpu(node), scheduler=scheduler.name, cluster=cluster, machine=node, time=now)
        for node in nodes
    ]
    record_pool(session.stores.writable, partitions)
    return sorted(partitions, key=lambda partition: partition.name)


def _node_from_report(report: str, job: SurveyJob) -> NodeInfo | None:
    """Return the node that the output of `_REPORT_SCRIPT` describes, or None if the script did not reach its end."""
    sections = report.split(_SEPARATOR)[1:-1]
    if len(sections) < _SECTION_COUNT:
        return None
    architecture, cpuinfo, kernel_module, gpu_query, banner, amd_module, amd_nodes = sections[:_SECTION_COUNT]
    node = parse_cpuinfo(Platform.of(architecture.strip()).architecture, cpuinfo)
    inventory = smi.parse(gpu_query, banner=banner)
    driver = inventory.driver or parse_kernel_version(kernel_module) or None
    amd_gpus = list(filter(None, map(topology.parse_properties, amd_nodes.split("\n\n"))))
    if amd_gpus and not driver:
        return replace(node, driver=amd_module.strip() or None, cards=_models(gpu.device for gpu in amd_gpus))
    # A job that got no GPU is shown none, so only the scheduler's word makes this a node without a driver.
    if driver is None and job.gpu_type is None:
        driver = ""
    return replace(node, driver=driver, cards=_models(inventory.cards), cuda=inventory.cuda)


def _models(gpus: Iterable[GpuDevice]) -> tuple[GpuDevice, ...]:
    """Return each kind of GPU once, without what differs from card to card."""
    return tuple(dict.fromkeys(GpuDevice(name=gpu.name, capability=gpu.capability, memory=gpu.memory) for gpu in gpus))


def _node_from_ad(advertised: AdvertisedNode) -> NodeInfo:
    node = NodeInfo(
        architecture=Platform.of(advertised.architecture).architecture,
        driver="",
        cpu_vendor=CPU_VENDORS.get(advertised.cpu_vendor),
    )
    gpu = advertised.gpu
    if not gpu:
        return node
    if GpuDevice(name=gpu.name).vendor == AMD:  # its capability and its versions are HIP's imitation of CUDA's
        return replace(node, driver=None, cards=(GpuDevice(name=gpu.name),))
    return replace(
        node,
        driver=gpu.driver or _driver_branch_for(gpu.cuda),
        cards=(GpuDevice(name=gpu.name, capability=gpu.capability),),
        cuda=gpu.cuda or None,
    )


def _driver_branch_for(cuda: str) -> str | None:
    """Return the oldest branch of the driver that supports a CUDA version, for a node that advertises only that."""
    drivers = [driver for toolkit, driver in tables().drivers.items() if toolkit <= parse_version(cuda)]
    return drivers[-1].partition(".")[0] if drivers else None


def _name_after_gpu(node: NodeInfo) -> str:
    if not node.cards:
        return "cpu"
    model = re.sub(r"(?i)^(nvidia|tesla|amd instinct|amd) ", "", node.cards[0].name or "gpu")
    return re.sub(r"[^a-z0-9.]+", "-", model.lower()).strip("-")
