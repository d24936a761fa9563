"""Asking nvidia-smi, and reading what its old and new versions print."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import SifmanError
from sifman.base.programs import CommandResult
from sifman.base.text import excerpt
from sifman.gpu.grant import ANOTHER_NODE
from sifman.gpu.node_info import GpuDevice

SECONDS = 10
FIELDS = "uuid,pci.bus_id,driver_version,memory.total,name"
FORMAT = "--format=csv,noheader,nounits"
_CAUSES = {
    4: "it has no permission to use the GPUs",
    9: "the NVIDIA driver is not loaded",
    12: "it cannot find its library, libnvidia-ml",
    15: "a GPU has fallen off the bus",
    18: "its library and the kernel's driver differ, as after an update without a reboot",
}
_NOTHING_FOUND = 6
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})+"
_ROW = rf"(?:([^,]*), *)?([^,]*), *([^,]*), *({_NUMBER}), *([^,]*), *(.+)"

Ask = Callable[[Sequence[str]], CommandResult]
"""Runs nvidia-smi with these arguments."""


@dataclass(frozen=True)
class Inventory:
    driver: str | None = None
    cards: tuple[GpuDevice, ...] = ()
    cuda: str | None = None


def inventory(ask: Ask) -> Inventory:
    # Drivers up to 470 do not know compute_cap, and one unknown field fails the whole query.
    answer = ask([f"--query-gpu=compute_cap,{FIELDS}", FORMAT])
    if answer.status == 2:
        answer = ask([f"--query-gpu={FIELDS}", FORMAT])
    if answer.status is None:
        raise SifmanError("nvidia-smi hangs, so the driver or a GPU is stuck", ANOTHER_NODE, code="nvidia-smi-failed")
    if answer.status == _NOTHING_FOUND:
        return Inventory()
    if answer.status:
        cause = _CAUSES.get(answer.status) or excerpt(" ".join((answer.out + answer.err).split()), 200)
        raise SifmanError(
            f"nvidia-smi failed with status {answer.status}: {cause}", ANOTHER_NODE, code="nvidia-smi-failed"
        )
    listing = ask(["-L"])
    return parse(answer.out, listing.out, "" if listing.status is None else ask([]).out)


def parse(query: str, listing: str = "", banner: str = "") -> Inventory:
    """Lines of another form are skipped: start-up scripts of images print into the same stream."""
    rows = [found for line in query.splitlines() if len(line) < 1000 and (found := re.fullmatch(_ROW, line.strip()))]
    slices = _slices(listing)
    cards = []
    for capability, uuid, bus, _, memory, name in (map(_value, row.groups()) for row in rows):
        size = int(memory) << 20 if memory and re.fullmatch("[0-9]{1,9}", memory) else None
        known = capability if capability and re.fullmatch(_NUMBER, capability) else None
        card = GpuDevice(name or "an unnamed GPU", known, uuid, size, bus)
        parts = (
            replace(card, name=f"{card.name} MIG {profile}", uuid=identifier, memory=_memory_of(profile))
            for profile, identifier in slices.get(uuid or "", ())
        )
        cards.append(replace(card, slices=tuple(parts)))
    driver = re.search(rf"(?:Driver|KMD) Version *: *({_NUMBER})", banner)
    cuda = re.search(rf"CUDA (?:UMD )?Version *: *({_NUMBER})", banner)
    return Inventory(rows[0][4] if rows else driver and driver[1], tuple(cards), cuda and cuda[1])


def _value(field: str | None) -> str | None:
    """None for [N/A], [Not Supported] and [Insufficient Permissions]."""
    return None if not field or field.startswith("[") or field == "N/A" else field.strip()


def _slices(listing: str) -> Mapping[str, Sequence[tuple[str, str]]]:
    slices: dict[str, list[tuple[str, str]]] = {}
    parent = ""
    for line in listing.splitlines():
        if found := re.match(r"\s*(?:GPU [0-9]+:|MIG (\S+)).{0,200}\(UUID: ([^)\s]+)\)", line):
            if found[1]:
                slices.setdefault(parent, []).append((found[1], found[2]))
            else:
                parent = found[2]
    return slices


def _memory_of(profile: str) -> int | None:
    found = re.search(r"\.([0-9]{1,4})gb", profile)
    return int(found[1]) * 10**9 if found else None
