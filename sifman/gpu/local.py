"""What this node has. The kernel's files tell most of it at once; nvidia-smi can take seconds."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import write_json
from sifman.base.folders import cache_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.platform import host_platform
from sifman.base.programs import find_program, run_command
from sifman.gpu import smi
from sifman.gpu.grant import ANOTHER_NODE, KERNEL_DRIVER, SHORTFALL, VISIBLE
from sifman.gpu.node_info import GpuDevice, NodeInfo, listed_devices, select

_UVM = "/dev/nvidia-uvm"


def this_node(environ: Mapping[str, str], *, quick: bool) -> NodeInfo:
    """With the cards that this process may get. If `quick`, nvidia-smi runs at most once for each boot."""
    found = from_kernel()
    program = find_program("nvidia-smi", environ)
    if program and not (quick and found.driver):
        found = (_remembered(program, environ) if quick else None) or _ask_and_remember(program, environ, found)
    driver = found.driver if found.driver or program else ""
    return replace(processor(), driver=driver, cards=_candidates(found.cards, environ), cuda=found.cuda)


def shortfall(environ: Mapping[str, str]) -> SifmanError | None:
    """Why a container would get fewer GPUs than the job was granted, although the node has a driver."""
    if ldconfig := shutil.which("ldconfig", path=f"{environ.get('PATH', '')}:/sbin:/usr/sbin"):
        known = run_command([ldconfig, "-p"], smi.SECONDS, env=environ)
        if known.status == 0 and "libcuda.so" not in known.out:
            return SifmanError(
                f"{SHORTFALL}: --nv looks for libcuda in ldconfig -p, which lacks it",
                ANOTHER_NODE,
                code="gpu-shortfall",
            )
    found = from_kernel()
    if found.driver and not os.path.exists(_UVM):
        return SifmanError(
            f"{SHORTFALL}: {_UVM} is missing, and a container cannot load it",
            "nvidia-modprobe -u -c=0",
            code="gpu-shortfall",
        )
    visible = environ.get(VISIBLE, "")
    granted, present = len(listed_devices(visible)), len(select(found.cards, visible))
    # The kernel's files know no MIG devices, and hide a UUID until the GPU has been used.
    if present < granted and "MIG-" not in visible and found.cards and all(card.uuid for card in found.cards):
        return SifmanError(
            f"this job was granted the GPUs {visible}, but the node has {present} of them",
            ANOTHER_NODE,
            code="gpu-shortfall",
        )
    return None


def processor() -> NodeInfo:
    with ignoring(OSError), open("/proc/cpuinfo", errors="replace") as file:
        return parse_cpuinfo(host_platform().architecture, file.read(1 << 14))
    return NodeInfo(host_platform().architecture)


def parse_cpuinfo(architecture: str, text: str) -> NodeInfo:
    vendor, flags = (re.search(rf"(?m)^(?:{key})\s*: *(.*)$", text) for key in ("vendor_id", "flags|Features"))
    return NodeInfo(architecture, cpu_vendor=vendor and vendor[1], cpu_flags=flags and tuple(flags[1].split()))


def from_kernel() -> smi.Inventory:
    driver, cards = None, []
    with ignoring(OSError):
        driver = parse_kernel_version((KERNEL_DRIVER / "version").read_text(errors="replace"))
        for file in sorted(KERNEL_DRIVER.glob("gpus/*/information")):
            fields = dict(re.findall(r"(?m)^([\w ]+):\s*(.*?)\s*$", file.read_text(errors="replace")))
            uuid = fields.get("GPU UUID", "?")
            cards.append(
                GpuDevice(fields.get("Model", ""), uuid=None if "?" in uuid else uuid, pci_bus_id=file.parent.name)
            )
    return smi.Inventory(driver, tuple(cards))


def parse_kernel_version(text: str) -> str | None:
    found = re.search(r"Kernel Module.*?\s([0-9]{1,9}(?:\.[0-9]{1,9})+)", text)
    return found and found[1]


def ask_smi(program: str, environ: Mapping[str, str]) -> smi.Inventory:
    return smi.inventory(lambda arguments: run_command([program, *arguments], smi.SECONDS, env=environ))


def _candidates(cards: tuple[GpuDevice, ...], environ: Mapping[str, str]) -> tuple[GpuDevice, ...]:
    """Numbers count the fastest card first unless the order is set, so then any card may be meant."""
    visible = environ.get(VISIBLE, "")
    if any(map(str.isdigit, listed_devices(visible))) and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return cards
    return tuple(select(cards, visible)) or cards


def _ask_and_remember(program: str, environ: Mapping[str, str], otherwise: smi.Inventory) -> smi.Inventory:
    try:
        found = ask_smi(program, environ)
    except SifmanError as error:
        logger.warning("%s", error)
        found = otherwise
    with ignoring(OSError):  # a failure too, so that a hung one delays only the first run
        _cache(environ).parent.mkdir(parents=True, exist_ok=True)
        write_json(_cache(environ), {"key": _key(program), **asdict(found)})
    return found if found.driver else otherwise


def _remembered(program: str, environ: Mapping[str, str]) -> smi.Inventory | None:
    with ignoring(OSError, SifmanError):
        known = JsonObject.parse(_cache(environ).read_bytes(), "the cache")
        if known.get("key", str) == _key(program):
            driver, cuda = (known.get(key, str, "") or None for key in ("driver", "cuda"))
            return smi.Inventory(driver, tuple(map(GpuDevice.read, known.children("cards"))), cuda)
    return None


def _cache(environ: Mapping[str, str]) -> Path:
    return cache_folder(environ) / "nodes" / f"{os.uname().nodename.replace('/', '-')}.json"


def _key(program: str) -> str:
    status = os.stat(program)
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {program} {status.st_size} {status.st_mtime_ns}"
