"""What `sifman survey` has learnt about the nodes. It lies in the store, so one survey serves a group or a site."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from sifman.base.json_object import JsonObject
from sifman.gpu.node_info import NodeInfo
from sifman.images.session import Session
from sifman.scheduler.table import scheduler_named
from sifman.store.layout import SURVEY
from sifman.store.store import Store


@dataclass(frozen=True)
class Partition:
    """One kind of node in a Slurm partition or an HTCondor pool. The fields' names are stored and printed as JSON."""

    name: str
    scheduler: str
    cluster: str
    """The cluster's name. It is empty if none is known."""
    machine: NodeInfo
    time: int
    """When the node was surveyed, in Unix seconds."""
    gpu_type: str = ""
    is_default: bool = False

    @property
    def key(self) -> tuple[str, ...]:
        """What the record is about. A later survey replaces the records that have the same key."""
        return self.scheduler, self.cluster, self.name, self.gpu_type

    @property
    def cpu(self) -> str:
        """The processor's vendor, if it is known, and its architecture."""
        return " ".join(filter(None, (self.machine.cpu_vendor, self.machine.architecture)))

    @classmethod
    def read(cls, record: JsonObject) -> Partition:
        """Return the partition that an entry of the store's survey describes."""
        return cls(
            name=record.get("name", str),
            scheduler=record.get("scheduler", str),
            cluster=record.get("cluster", str),
            time=record.get("time", int),
            gpu_type=record.get("gpu_type", str, ""),
            is_default=record.get("is_default", bool, False),
            machine=NodeInfo.read(record.child("machine")),
        )


def surveyed(session: Session) -> list[Partition]:
    """Return the newest record of each partition in any store, sorted by key.

    Clusters may share a home or a store, so the partitions of other clusters are left out.
    """
    records = [partition for store in session.stores.all for partition in _read(store)]
    newest_time = {partition.key: partition.time for partition in sorted(records, key=lambda record: record.time)}
    cluster_names = {name: _cluster_name(name, session) for name in {partition.scheduler for partition in records}}

    def is_current(partition: Partition) -> bool:
        this_cluster = cluster_names[partition.scheduler]
        is_here = not this_cluster or partition.cluster in ("", this_cluster)
        return is_here and partition.time == newest_time[partition.key]

    return sorted(filter(is_current, dict.fromkeys(records)), key=lambda partition: partition.key)


def labelled(partitions: Sequence[Partition]) -> dict[str, Partition]:
    """Return the partitions keyed by a label for the user: the name, and more if several have the same name."""
    name_counts = Counter(partition.name for partition in partitions)
    by_label = {}
    for partition in partitions:
        label = partition.name
        if name_counts[partition.name] > 1:
            detail = partition.gpu_type or " ".join(filter(None, (partition.machine.driver, partition.cpu)))
            label += f" ({detail})"
        by_label[label] = partition
    return by_label


def record_partition(store: Store, partition: Partition) -> None:
    """Write one partition into the store's survey, in place of its older record."""
    _record(store, [partition], replaces=lambda old: old.key == partition.key)


def record_pool(store: Store, partitions: Sequence[Partition]) -> None:
    """Write partitions into the store's survey, in place of all that is known of their scheduler."""
    schedulers = {partition.scheduler for partition in partitions}
    _record(store, partitions, replaces=lambda old: old.scheduler in schedulers)


def _record(store: Store, partitions: Sequence[Partition], *, replaces: Callable[[Partition], bool]) -> None:
    with store.disk.changing(SURVEY, "survey", "recording a survey"):
        kept = [old for old in _read(store) if not replaces(old)]
        store.disk.write(SURVEY, {"partitions": [asdict(partition) for partition in (*kept, *partitions)]})


def _read(store: Store) -> list[Partition]:
    return store.disk.record(SURVEY, lambda survey: list(map(Partition.read, survey.children("partitions")))) or []


def _cluster_name(scheduler_name: str, session: Session) -> str | None:
    scheduler = scheduler_named(scheduler_name, session.environ)
    return scheduler.cluster_name() if scheduler else None
