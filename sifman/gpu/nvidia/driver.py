"""The NVIDIA driver and GPUs of this node. The kernel's files tell most at once, while nvidia-smi can take seconds."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import write_json
from sifman.base.folders import cache_folder
from sifman.base.json_object import JsonObject
from sifman.base.loader_cache import cached_libraries
from sifman.base.log import ignoring, logger
from sifman.base.programs import find_program, run_command
from sifman.gpu.grant import ANOTHER_NODE, VISIBLE_DEVICES, GpuShortfallError
from sifman.gpu.node_info import GpuDevice, NodeInfo, parse_visible_devices, visible_devices
from sifman.gpu.nvidia import smi

KERNEL_DRIVER = Path("/proc/driver/nvidia")
_UVM_DEVICE = "/dev/nvidia-uvm"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def describe(node: NodeInfo, environ: Mapping[str, str], *, quick: bool) -> NodeInfo:
    """Return this node with its driver, and with the GPUs that this process may get.

    If `quick`, nvidia-smi runs only where the kernel's files show no driver, and then once for each boot.
    """
    inventory = kernel_inventory()
    program = find_program("nvidia-smi", environ)
    if program and not quick:
        inventory = _run_smi_and_cache(program, environ, fallback=inventory)
    elif program and not inventory.driver:
        inventory = _read_cache(program, environ) or _run_smi_and_cache(program, environ, fallback=inventory)
    return replace(node, driver=inventory.driver, cards=_possible_gpus(inventory.cards, environ), cuda=inventory.cuda)


def find_shortfall(environ: Mapping[str, str]) -> GpuShortfallError | None:
    """Return why a container would get fewer GPUs than the job was granted, although the node has a driver."""
    if _loader_cache_lacks_libcuda(environ):
        return GpuShortfallError.total("--nv looks for libcuda in ldconfig -p, which lacks it", ANOTHER_NODE)
    inventory = kernel_inventory()
    if inventory.driver and not os.path.exists(_UVM_DEVICE):
        cause = f"{_UVM_DEVICE} is missing, and a container cannot load it"
        return GpuShortfallError.total(cause, "nvidia-modprobe -u -c=0")

    visible = environ.get(VISIBLE_DEVICES, "")
    # The kernel's files know no MIG devices, and hide a UUID until the GPU has been used.
    if "MIG-" in visible or not inventory.cards or not all(gpu.uuid for gpu in inventory.cards):
        return None
    present = len(visible_devices(inventory.cards, visible))
    if present < len(parse_visible_devices(visible)):
        message = f"this job was granted the GPUs {visible}, but the node has {present} of them"
        return GpuShortfallError(message, ANOTHER_NODE)
    return None


def kernel_inventory() -> smi.Inventory:
    """Return the driver and the GPUs that /proc/driver/nvidia shows. It is empty on a node without that folder."""
    driver = None
    gpus = []
    with ignoring(OSError), suppress(FileNotFoundError):
        driver = parse_kernel_version((KERNEL_DRIVER / "version").read_text(encoding="utf-8", errors="replace"))
        for file in sorted(KERNEL_DRIVER.glob("gpus/*/information")):
            gpus.append(_read_kernel_gpu(file))
    logger.debug("%s shows the driver %s and %d GPUs", KERNEL_DRIVER, driver, len(gpus))
    return smi.Inventory(driver=driver, cards=tuple(gpus))


def parse_kernel_version(text: str) -> str | None:
    """Return the driver's version from the text of /proc/driver/nvidia/version."""
    match = re.search(r"Kernel Module.*?\s([0-9]{1,9}(?:\.[0-9]{1,9})+)", text)
    return match[1] if match else None


def smi_inventory(program: str, environ: Mapping[str, str]) -> smi.Inventory:
    """Return the driver and the GPUs that the nvidia-smi at `program` reports."""
    logger.debug("asking %s", program)
    return smi.take_inventory(lambda arguments: run_command([program, *arguments], smi.TIMEOUT_SECONDS, env=environ))


def _loader_cache_lacks_libcuda(environ: Mapping[str, str]) -> bool:
    """Return True only if ldconfig answers, and does not list the library."""
    libraries = cached_libraries(environ)
    return libraries is not None and not any(name.startswith("libcuda.so") for name, _ in libraries)


def _read_kernel_gpu(file: Path) -> GpuDevice:
    text = file.read_text(encoding="utf-8", errors="replace")
    fields = dict(re.findall(r"(?m)^([\w ]+):\s*(.*?)\s*$", text))
    uuid = fields.get("GPU UUID", "?")
    return GpuDevice(name=fields.get("Model", ""), uuid=None if "?" in uuid else uuid, pci_bus_id=file.parent.name)


def _possible_gpus(gpus: tuple[GpuDevice, ...], environ: Mapping[str, str]) -> tuple[GpuDevice, ...]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES may stand for, or all of them if it names none."""
    visible = environ.get(VISIBLE_DEVICES, "")
    has_numbers = any(name.isdigit() for name in parse_visible_devices(visible))
    if has_numbers and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return gpus  # CUDA then counts the fastest GPU first, so a number may mean any of them
    return tuple(visible_devices(gpus, visible)) or gpus


# The cache of what nvidia-smi has reported.


def _run_smi_and_cache(program: str, environ: Mapping[str, str], *, fallback: smi.Inventory) -> smi.Inventory:
    """Return what nvidia-smi reports, or `fallback` if it fails or names no driver."""
    try:
        inventory = smi_inventory(program, environ)
    except SifmanError as error:
        logger.warning("%s", error)
        inventory = fallback
    with ignoring(OSError):  # a failure is cached too, so that an nvidia-smi that hangs delays only the first run
        file = _cache_file(environ)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, {"key": _cache_key(program), **asdict(inventory)})
    return inventory if inventory.driver else fallback


def _read_cache(program: str, environ: Mapping[str, str]) -> smi.Inventory | None:
    with ignoring(OSError, SifmanError), suppress(FileNotFoundError):
        file = _cache_file(environ)
        record = JsonObject.parse(file.read_bytes(), "the cache")
        if record.get("key", str) == _cache_key(program):
            logger.debug("taking what nvidia-smi reported from %s", file)
            return smi.Inventory(
                driver=record.get("driver", str, "") or None,
                cards=tuple(map(GpuDevice.read, record.children("cards"))),
                cuda=record.get("cuda", str, "") or None,
            )
    return None


def _cache_file(environ: Mapping[str, str]) -> Path:
    return cache_folder(environ) / "nodes" / f"{os.uname().nodename.replace('/', '-')}.json"


def _cache_key(program: str) -> str:
    """Return a text that changes when the node boots, and when nvidia-smi is replaced."""
    status = os.stat(program)
    return f"{_BOOT_ID.read_text(encoding='utf-8')} {program} {status.st_size} {status.st_mtime_ns}"
