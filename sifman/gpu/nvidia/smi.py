"""Running nvidia-smi, and reading what its old and new versions print."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.programs import CommandResult
from sifman.base.text import excerpt
from sifman.gpu.grant import ANOTHER_NODE
from sifman.gpu.node_info import GpuDevice

TIMEOUT_SECONDS = 10
FIELDS = "uuid,pci.bus_id,driver_version,memory.total,name"
"""The fields of --query-gpu that every version knows. The name comes last, because it may hold a comma."""
FORMAT = "--format=csv,noheader,nounits"

_STATUS_INVALID_ARGUMENT = 2
_STATUS_NO_DEVICES = 6
_CAUSE_BY_STATUS = {
    4: "it has no permission to use the GPUs",
    9: "the NVIDIA driver is not loaded",
    12: "it cannot find its library, libnvidia-ml",
    15: "a GPU has fallen off the bus",
    18: "its library and the kernel's driver differ, as after an update without a reboot",
}

_MIB = 1 << 20
_GB = 10**9
_LONGEST_ROW = 1000
_VERSION = r"[0-9]{1,9}(?:\.[0-9]{1,9})+"
_ROW = (
    r"(?:(?P<capability>[^,]*), *)?(?P<uuid>[^,]*), *(?P<pci_bus_id>[^,]*), *"
    rf"(?P<driver>{_VERSION}), *(?P<memory>[^,]*), *(?P<name>.+)"
)
_LISTED_DEVICE = r"\s*(?:GPU [0-9]+:|MIG (?P<profile>\S+)).{0,200}\(UUID: (?P<uuid>[^)\s]+)\)"

RunSmi = Callable[[Sequence[str]], CommandResult]
"""Runs nvidia-smi with these arguments, on the host or in a container."""


@dataclass(frozen=True)
class Inventory:
    """A node's driver and GPUs, as nvidia-smi or the kernel reports them. The cache stores these fields."""

    driver: str | None = None
    cards: tuple[GpuDevice, ...] = ()
    cuda: str | None = None
    """The newest CUDA that the driver says it supports."""


def take_inventory(run_smi: RunSmi) -> Inventory:
    """Return what nvidia-smi reports. If it fails or hangs, the error says why."""

    def run(*arguments: str) -> CommandResult:
        result = run_smi(arguments)
        logger.debug("%s ended with status %s", " ".join(["nvidia-smi", *arguments]), result.status)
        return result

    query = run(f"--query-gpu=compute_cap,{FIELDS}", FORMAT)
    if query.status == _STATUS_INVALID_ARGUMENT:
        # Drivers up to 470 do not know compute_cap, and one unknown field fails the whole query.
        query = run(f"--query-gpu={FIELDS}", FORMAT)
    if query.status == _STATUS_NO_DEVICES:
        return Inventory()
    if query.status != 0:
        raise SifmanError(_describe_failure(query), ANOTHER_NODE, code="nvidia-smi-failed")

    listing = run("-L")
    has_hung = listing.status is None
    banner = "" if has_hung else run().out
    return parse(query.out, listing.out, banner)


def parse(query: str, listing: str = "", banner: str = "") -> Inventory:
    """Return the inventory in what nvidia-smi prints with --query-gpu, with -L, and with no arguments.

    Lines of another form are skipped, because the start-up scripts of images print into the same stream.
    """
    matches = (re.fullmatch(_ROW, line.strip()) for line in query.splitlines() if len(line) < _LONGEST_ROW)
    rows = [match for match in matches if match]
    mig_devices = _parse_mig_devices(listing)
    return Inventory(
        driver=rows[0]["driver"] if rows else _version_in_banner("(?:Driver|KMD) Version", banner),
        cards=tuple(_parse_gpu(row, mig_devices) for row in rows),
        cuda=_version_in_banner("CUDA (?:UMD )?Version", banner),
    )


def _describe_failure(result: CommandResult) -> str:
    if result.status is None:
        return "nvidia-smi hangs, so the driver or a GPU is stuck"
    cause = _CAUSE_BY_STATUS.get(result.status) or excerpt(" ".join((result.out + result.err).split()), 200)
    return f"nvidia-smi failed with status {result.status}: {cause}"


def _parse_gpu(row: re.Match[str], mig_devices: Mapping[str, Sequence[tuple[str, str]]]) -> GpuDevice:
    capability = _stated(row["capability"])
    mebibytes = _stated(row["memory"])
    gpu = GpuDevice(
        name=_stated(row["name"]) or "an unnamed GPU",
        capability=capability if capability and re.fullmatch(_VERSION, capability) else None,
        uuid=_stated(row["uuid"]),
        memory=int(mebibytes) * _MIB if mebibytes and re.fullmatch("[0-9]{1,9}", mebibytes) else None,
        pci_bus_id=_stated(row["pci_bus_id"]),
    )
    slices = (
        replace(gpu, name=f"{gpu.name} MIG {profile}", uuid=uuid, memory=_memory_of_profile(profile))
        for profile, uuid in mig_devices.get(gpu.uuid or "", ())
    )
    return replace(gpu, slices=tuple(slices))


def _stated(field: str | None) -> str | None:
    """Return a field's text, or None for [N/A], [Not Supported] and [Insufficient Permissions]."""
    if not field or field.startswith("[") or field == "N/A":
        return None
    return field.strip()


def _parse_mig_devices(listing: str) -> Mapping[str, Sequence[tuple[str, str]]]:
    """Return the profile and the UUID of each MIG device, keyed by the UUID of the GPU that it is part of."""
    mig_devices: dict[str, list[tuple[str, str]]] = {}
    gpu_uuid = ""
    for line in listing.splitlines():
        match = re.match(_LISTED_DEVICE, line)
        if match and match["profile"]:
            mig_devices.setdefault(gpu_uuid, []).append((match["profile"], match["uuid"]))
        elif match:
            gpu_uuid = match["uuid"]
    return mig_devices


def _memory_of_profile(profile: str) -> int | None:
    """Return the bytes of memory in a MIG profile such as 2g.35gb."""
    match = re.search(r"\.([0-9]{1,4})gb", profile)
    return int(match[1]) * _GB if match else None


def _version_in_banner(label: str, banner: str) -> str | None:
    match = re.search(rf"{label} *: *({_VERSION})", banner)
    return match[1] if match else None
