"""Which of a library's cubins and PTX run on a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sifman.gpu.software import NEARLY_ALL, Component
from sifman.gpu.tables import Version, format_version, parse_version, tables

_TARGET = re.compile(r"(?P<kind>sm|compute)_(?P<number>[0-9]{2,3})(?P<suffix>[af]?)(?:/(?P<ptx_version>[0-9.]+))?")
_MOST_LISTED = 2
"""More plain targets than this are given as a range."""


@dataclass(frozen=True)
class Target:
    """The GPUs that a cubin, or a piece of PTX, was compiled for."""

    capability: Version
    suffix: str = ""
    """It is "a" for code that only this one capability runs, and "f" for code that stays within its family."""
    is_ptx: bool = False
    ptx_version: Version = ()
    """The version of the PTX language, which the driver must know. It is empty if it was not read."""

    @classmethod
    def parse_all(cls, names: Iterable[str]) -> list[Target]:
        """Return the targets that a `CodeGroup` names."""
        return [
            cls(
                capability=divmod(int(match["number"]), 10),
                suffix=match["suffix"],
                is_ptx=match["kind"] == "compute",
                ptx_version=parse_version(match["ptx_version"] or ""),
            )
            for match in filter(None, map(_TARGET.fullmatch, names))
        ]

    def runs_on(self, capability: Version, cuda: Version = ()) -> bool:
        """Return whether a GPU runs this code, given a driver that is new enough. `cuda` is the code's toolkit."""
        if capability == self.capability:
            return True
        if self.suffix == "a" or capability < self.capability:
            return False
        if self.is_ptx and not self.suffix:
            return True
        return capability[0] == self.capability[0] and (self.is_ptx or tables().runs_older_cubins(capability, cuda))

    def __str__(self) -> str:
        return format_version(self.capability) + self.suffix


@dataclass(frozen=True)
class Coverage:
    """How many parts of a library run on one GPU, and by which means."""

    total: int
    with_cubin: int
    with_ptx: int
    """The parts that have no cubin for the GPU, but PTX that the driver can compile for it."""
    ptx_cuda: Version
    """The CUDA version that the driver must support in order to compile all of those."""

    @classmethod
    def of(cls, component: Component, capability: Version) -> Coverage:
        """Return how a component's code covers a GPU."""
        cuda = parse_version(component.toolkit)
        with_cubin = with_ptx = 0
        ptx_cuda: Version = ()
        for group in component.code:
            fitting = [target for target in Target.parse_all(group.targets) if target.runs_on(capability, cuda)]
            if not all(target.is_ptx for target in fitting):
                with_cubin += group.count
            elif fitting:
                with_ptx += group.count
                ptx_cuda = max(ptx_cuda, min(tables().cuda_of_ptx(target.ptx_version) or cuda for target in fitting))
        return cls(total=component.part_count, with_cubin=with_cubin, with_ptx=with_ptx, ptx_cuda=ptx_cuda)

    @property
    def usable(self) -> int:
        """The parts that run by either means."""
        return self.with_cubin + self.with_ptx

    def is_nearly_all(self, count: int) -> bool:
        """Return whether so many parts are as good as the whole library."""
        return count >= NEARLY_ALL * self.total


def describe_code(component: Component, capability: Version) -> str:
    """Return, in words, the code of a component that does not suit a GPU of this capability."""
    targets = Target.parse_all(component.main_targets)
    cubins = _describe_targets([target for target in targets if not target.is_ptx], capability)
    ptx = _describe_targets([target for target in targets if target.is_ptx], capability)
    if not cubins:
        return f"only PTX, for capability {ptx}"
    return f"code for capability {cubins} and " + (f"PTX for {ptx}" if ptx else "no PTX")


def _describe_targets(targets: list[Target], capability: Version) -> str:
    """Return a range, unless the GPU lies within it, where a range would hide the gap."""
    ordered = sorted(targets, key=lambda target: (target.capability, target.suffix))
    if len(ordered) > _MOST_LISTED and not ordered[0].capability <= capability <= ordered[-1].capability:
        return f"{ordered[0]} to {ordered[-1]}"
    return ", ".join(dict.fromkeys(map(str, ordered)))
