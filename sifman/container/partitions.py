"""What `sifman survey` has learnt. It lies in the store, so that one survey serves a group or a site."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from sifman.base.json_object import JsonObject
from sifman.gpu.node_info import NodeInfo
from sifman.images.session import Session
from sifman.scheduler.commands import slurm_cluster
from sifman.store.layout import SURVEY
from sifman.store.store import Store


@dataclass(frozen=True)
class Partition:
    """One kind of node in a Slurm partition or an HTCondor pool."""

    name: str
    scheduler: str
    cluster: str
    machine: NodeInfo
    time: int
    gpu_type: str = ""
    is_default: bool = False

    @property
    def key(self) -> tuple[str, ...]:
        return self.scheduler, self.cluster, self.name, self.gpu_type

    @classmethod
    def read(cls, item: JsonObject) -> Partition:
        name, scheduler, cluster = (item.get(key, str) for key in ("name", "scheduler", "cluster"))
        rest = item.get("time", int), item.get("gpu_type", str, ""), item.get("is_default", bool, False)
        return cls(name, scheduler, cluster, NodeInfo.read(item.child("machine")), *rest)


def surveyed(session: Session) -> list[Partition]:
    """The newest record of each. Clusters may share a home or a store, so another cluster's are left out."""
    found = [item for store in session.stores.all for item in _read(store)]
    cluster = slurm_cluster() if any(item.scheduler == "slurm" for item in found) else None
    newest = {item.key: item.time for item in sorted(found, key=lambda item: item.time)}
    current = [item for item in dict.fromkeys(found) if item.time == newest[item.key]]
    return sorted((item for item in current if not cluster or item.cluster in ("", cluster)), key=lambda item: item.key)


def labelled(partitions: Sequence[Partition]) -> dict[str, Partition]:
    """By a name that tells each from the others."""
    counts, labels = Counter(item.name for item in partitions), {}
    for item in partitions:
        machine = item.machine
        detail = item.gpu_type or " ".join(filter(None, (machine.driver, machine.cpu_vendor, machine.architecture)))
        labels[item.name if counts[item.name] == 1 else f"{item.name} ({detail})"] = item
    return labels


def record(store: Store, partitions: Sequence[Partition], *, whole: bool = False) -> None:
    """If `whole`, they replace all that is known of their scheduler."""
    width = 1 if whole else None
    replaced = {item.key[:width] for item in partitions}
    with store.disk.changing(SURVEY, "survey", "recording a survey"):
        kept = [item for item in _read(store) if item.key[:width] not in replaced]
        store.disk.write(SURVEY, {"partitions": [asdict(item) for item in (*kept, *partitions)]})


def _read(store: Store) -> list[Partition]:
    return store.disk.record(SURVEY, lambda survey: list(map(Partition.read, survey.children("partitions")))) or []
