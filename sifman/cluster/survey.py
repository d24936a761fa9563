"""Learning what each partition or pool has, so that a login node can judge for it."""

from __future__ import annotations

import json
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.platform import Platform
from sifman.base.programs import find_program, run_command
from sifman.base.text import excerpt, format_duration, format_list
from sifman.base.threads import Pool
from sifman.container.partitions import Partition, record
from sifman.gpu import smi
from sifman.gpu.local import parse_cpuinfo, parse_kernel_version
from sifman.gpu.node_info import CPU_VENDORS, GpuDevice, NodeInfo
from sifman.gpu.tables import tables, version
from sifman.images.session import Session
from sifman.scheduler.commands import call, slurm_cluster
from sifman.scheduler.slurm import outside_job

# Plain shell, because a partition may have another processor than sifman's Python was built for.
_LOOK = f"""\
echo @sifman; uname -m
echo @sifman; sed '/^$/q' /proc/cpuinfo
echo @sifman; cat /proc/driver/nvidia/version
echo @sifman; timeout 20 nvidia-smi --query-gpu=compute_cap,{smi.FIELDS} {smi.FORMAT} ||
    timeout 20 nvidia-smi --query-gpu={smi.FIELDS} {smi.FORMAT}
echo @sifman; timeout 10 nvidia-smi
echo @sifman
"""
_RUN_SECONDS = 90
_FAMILIES = {6: "intel", 23: "amd", 25: "amd", 26: "amd"}


@dataclass(frozen=True)
class Visit:
    """A short job that reports on one kind of node in a partition."""

    partition: str
    is_default: bool
    gpu_type: str | None
    """None for nodes without GPUs; empty if Slurm knows no type."""
    command: Sequence[str]


def scheduler_here() -> str:
    for program, scheduler in (("sinfo", "slurm"), ("condor_status", "htcondor")):
        if find_program(program, os.environ):
            return scheduler
    raise SifmanError(
        "found neither Slurm's sinfo nor condor_status",
        "--driver and --gpu describe a node by hand",
        code="no-scheduler",
    )


def plan_visits(partitions: Sequence[str], account: str | None, extra: Sequence[str], patience: int) -> list[Visit]:
    kinds: dict[tuple[str, bool], set[str | None]] = {}
    for line in call(["sinfo", "--noheader", "--format=%P|%a|%G"]).splitlines():
        name, state, resources = [*line.strip().split("|"), "", ""][:3]
        if state == "up" or name.rstrip("*") in partitions:
            types = re.findall(r"\bgpu:(?:([^:,(]+):)?[0-9]+", resources.replace(":no_consume", ""))
            kinds.setdefault((name.rstrip("*"), name.endswith("*")), set()).update(types or [None])
    names = [name for name, _ in kinds]
    if unknown := [name for name in partitions if name not in names]:
        raise SifmanError(
            f"Slurm has no partition {excerpt(unknown[0])}; it has {format_list(names, 20)}", code="no-such-partition"
        )
    common = ["--job-name=sifman-survey", "--nodes=1", "--ntasks=1", "--time=2", f"--immediate={patience}"]
    common += [*[f"--account={account}"] * bool(account), *extra]
    visits = []
    for (name, is_default), offered in kinds.items():
        for gpu_type in sorted(offered - {None} or offered, key=str):
            gres = [] if gpu_type is None else [":".join(filter(None, ("--gres=gpu", gpu_type, "1")))]
            visits.append(Visit(name, is_default, gpu_type, ["srun", f"--partition={name}", *gres, *common]))
    return [visit for visit in visits if not partitions or visit.partition in partitions]


def survey_slurm(visits: Sequence[Visit], patience: int) -> list[Partition]:
    """All at once. Each answer is recorded as it comes, and a partition that gives none keeps its old record."""
    cluster, stores, stop = slurm_cluster() or "", Session.open(os.environ).stores, Event()
    environ = outside_job(os.environ)  # or srun would start a step of that job

    def visit(one: Visit) -> Partition | None:
        argv = [*one.command, "--chdir=/", "/bin/sh", "-c", _LOOK]
        answer = run_command(argv, patience + _RUN_SECONDS, env=environ, stop=stop)
        parts = answer.out.split("@sifman\n")[1:]
        if len(parts) < 6:
            if not stop.is_set():
                waited = "Unable to allocate resources: Requested nodes are busy" in answer.err or answer.status is None
                cause = (
                    f"its job did not start in {format_duration(patience)}"
                    if waited
                    else excerpt(answer.complaint, 200)
                )
                logger.warning("%s is not surveyed: %s", one.partition, cause)
            return None
        found = Partition(one.partition, "slurm", cluster, _machine(parts, one), int(time.time()), one.gpu_type or "")
        record(stores.writable, [found := replace(found, is_default=one.is_default)])
        return found

    with Pool(max(len(visits), 1)) as pool:
        try:
            return list(filter(None, pool.map(visit, visits)))
        finally:
            stop.set()


def describe(visit: Visit) -> str:
    return shlex.join(visit.command)


def survey_pool() -> list[Partition]:
    """From the machine ads: no job is needed. Each kind of node counts as a partition, named after its GPU."""
    slots = "DynamicSlot =!= true && (DetectedGPUs {} undefined)"
    ads = _ads("-constraint", slots.format("=!="))
    ads += _ads("-constraint", slots.format("=?="), "-attributes", "Arch,CpuFamily")
    machines = dict.fromkeys(machine for ad in ads for machine in _machines_of(ad))
    now = int(time.time())
    found = [Partition(_pool_name(machine), "htcondor", "", machine, now) for machine in machines]
    if not found:
        raise SifmanError("the pool shows no machine", code="scheduler-failed")
    record(Session.open(os.environ).stores.writable, found, whole=True)
    return sorted(found, key=lambda item: item.name)


def _machine(parts: Sequence[str], visit: Visit) -> NodeInfo:
    architecture, cpuinfo, kernel, query, banner = parts[:5]
    found = smi.parse(query, banner=banner)
    # A job that got no GPU is shown none, so only Slurm's word makes it a node without.
    driver = found.driver or parse_kernel_version(kernel) or ("" if visit.gpu_type is None else None)
    cards = tuple(dict.fromkeys(GpuDevice(card.name, card.capability, memory=card.memory) for card in found.cards))
    machine = parse_cpuinfo(Platform.of(architecture.strip()).architecture, cpuinfo)
    return replace(machine, driver=driver, cards=cards, cuda=found.cuda)


def _ads(*arguments: str) -> list[Mapping[str, Any]]:
    answer = call(["condor_status", "-json", *arguments])
    try:
        return [{key.lower(): value for key, value in ad.items()} for ad in json.loads(answer.strip() or "[]")]
    except (ValueError, AttributeError, TypeError) as error:
        raise SifmanError(
            f"condor_status -json gave no list of ads: {excerpt(answer)}", code="scheduler-failed"
        ) from error


def _machines_of(ad: Mapping[str, Any]) -> Iterator[NodeInfo]:
    """Since 9.8 each GPU has an ad of its own inside the machine's. What all have in common may stand outside."""
    vendor = CPU_VENDORS.get(_FAMILIES.get(ad.get("cpufamily", 0), ""))
    bare = NodeInfo(Platform.of(str(ad.get("arch", ""))).architecture, "", cpu_vendor=vendor)
    common = {re.sub("^(gpus_|cuda)", "", key): value for key, value in ad.items() if key.startswith(("gpus_", "cuda"))}
    nested = [
        {key.lower(): item for key, item in value.items()} for value in common.values() if isinstance(value, dict)
    ]
    gpus = [gpu for own in nested or [{}] if "capability" in (gpu := {**common, **own})]
    for gpu in gpus:
        cuda = str(gpu.get("driverversion", ""))
        older = [own for toolkit, own in tables().drivers.items() if toolkit <= version(cuda)]
        driver = str(gpu.get("nvidiadriver", "")) or (older[-1].partition(".")[0] if older else None)
        card = GpuDevice(str(gpu.get("devicename", "")), str(gpu["capability"]))
        yield replace(bare, driver=driver, cards=(card,), cuda=cuda or None)
    if not gpus:
        yield bare


def _pool_name(machine: NodeInfo) -> str:
    name = re.sub(r"(?i)^(nvidia|tesla) ", "", machine.cards[0].name or "gpu") if machine.cards else "cpu"
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-")
