"""From the device query's lines to a report, with a cause and a remedy for each fault."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sifman.base.programs import CommandResult
from sifman.base.text import excerpt, format_count
from sifman.gpu.grant import ANOTHER_NODE
from sifman.gpu.node_info import GpuDevice
from sifman.gpu.probe import MARK

FRAMEWORKS = {"tensorflow": "TensorFlow", "torch": "PyTorch", "jax": "JAX"}
_OLDER = "an older tag; sifman tags REPO --fits lists them"
_CAUSES = {
    2: ("the GPU's memory is full", "nvidia-smi, to see who is using it"),
    34: ("that libcuda is the toolkit's stub, not the driver's", "take the stubs folder out of LD_LIBRARY_PATH"),
    35: ("the driver is older than this CUDA needs", _OLDER),
    46: ("the GPU is busy, or reserved for another process", "nvidia-smi, to see who is using it"),
    100: ("CUDA sees no GPU", "check CUDA_VISIBLE_DEVICES, and that the job asked for GPUs"),
    209: ("there is no kernel image for this GPU", "a tag built for its capability; sifman tags REPO --fits"),
    221: ("the driver's PTX compiler, libnvidia-ptxjitcompiler, is missing", ANOTHER_NODE),
    222: ("the driver is too old to compile this PTX", _OLDER),
    802: ("the fabric manager, which NVSwitch systems need, is not running", ANOTHER_NODE),
    803: (
        "that libcuda does not match the kernel's driver",
        "--no-cuda-compat, or take any compat folder out of LD_LIBRARY_PATH; after a driver update, a reboot",
    ),
    804: ("forward compatibility does not work on this GPU", f"--no-cuda-compat, and {_OLDER}"),
    999: (
        "the kernel module nvidia-uvm is probably not loaded, and a container cannot load it",
        "nvidia-modprobe -u -c=0, or sifman gpus without an image, on this node",
    ),
}
_IN_FRAMEWORKS = {
    "no kernel image": 209,
    "no_binary_for_gpu": 209,
    "driver version is insufficient": 35,
    "driver on your system is too old": 35,
    "unsupported toolchain": 222,
    "out of memory": 2,
    "stub library": 34,
}


@dataclass(frozen=True)
class QueriedGpu:
    name: str | None = None
    uuid: str | None = None
    memory: int | None = None
    pci_bus_id: str | None = None
    capability: str | None = None
    multiprocessors: int | None = None
    kernel: bool | None = None
    """Whether a kernel gave the right result. None if none was tried."""

    @classmethod
    def of(cls, card: GpuDevice) -> QueriedGpu:
        return cls(card.name, card.uuid, card.memory, card.pci_bus_id, card.capability)


@dataclass(frozen=True)
class Framework:
    name: str
    version: str | None
    gpus: int | None


@dataclass(frozen=True)
class Problem:
    cause: str
    remedy: str


@dataclass
class DeviceReport:
    driver: str | None = None
    cuda: str | None = None
    """The newest that the loaded libcuda supports."""
    library: str | None = None
    gpus: list[QueriedGpu] = field(default_factory=list)
    frameworks: list[Framework] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def findings(answer: CommandResult, kind: str) -> list[dict[str, Any]]:
    """Only marked lines count: an image's start-up scripts and frameworks print into the same stream."""
    found = []
    for line in answer.out.splitlines():
        with suppress(ValueError):
            if line.startswith(MARK) and isinstance(item := json.loads(line[len(MARK) :]), dict):
                found.append(item)
    return [item for item in found if item.get("kind") == kind]


def installed_frameworks(answer: CommandResult) -> Sequence[str]:
    return [name for item in findings(answer, "finished") for name in FRAMEWORKS if name in item["frameworks"]]


def add_devices(report: DeviceReport, answer: CommandResult) -> None:
    for item in findings(answer, "unloadable"):
        remedy = "tell your administrator: the driver's libcuda.so.1 must be in the loader's cache (ldconfig -p)"
        report.problems.append(Problem(f"cannot load libcuda: {excerpt(item['text'], 200)}", remedy))
    for item in findings(answer, "library"):
        report.library = item["path"]
        report.cuda = f"{item['cuda'] // 1000}.{item['cuda'] % 1000 // 10}" if item["cuda"] else None
    for item in findings(answer, "device"):
        report.gpus.append(QueriedGpu(**{key.name: item.get(key.name) for key in fields(QueriedGpu)}))
    for item in findings(answer, "kernel"):
        report.gpus[item["index"]] = replace(report.gpus[item["index"]], kernel=item["right"])
        if not item["right"]:
            report.problems.append(Problem(f"GPU {item['index']} gave a wrong result", ANOTHER_NODE))
    for item in findings(answer, "error"):
        if "index" in item:
            report.gpus[item["index"]] = replace(report.gpus[item["index"]], kernel=False)
        report.problems.append(_cuda_problem(item, report.library or "libcuda"))
    if not findings(answer, "finished"):
        report.problems.append(Problem(f"the device query {_end_of(answer)}", ANOTHER_NODE))


def add_framework(report: DeviceReport, module: str, answer: CommandResult) -> None:
    name = FRAMEWORKS[module]
    seen = next(iter(findings(answer, "framework")), {})
    report.frameworks.append(Framework(name, seen.get("version") or None, seen.get("gpus")))
    sums, exceptions = findings(answer, "sums"), findings(answer, "exception")
    said = f"{[item['text'] for item in exceptions]} {answer.err}".lower()
    cause, remedy = next(
        (_CAUSES[status] for words, status in _IN_FRAMEWORKS.items() if words in said),
        ("", "a GPU build of it that fits this node; sifman check IMAGE compares them"),
    )
    if exceptions:
        problem = f"failed with {excerpt(exceptions[0]['text'].strip().partition(chr(10))[0], 200)}"
    elif not sums:
        problem = _end_of(answer)
    elif seen["gpus"] < len(report.gpus):
        problem = f"sees {seen['gpus']} of the {format_count(len(report.gpus), 'GPU')}"
    elif sums[0]["right"] is False:
        problem = "gave a wrong result on a GPU"
    else:
        report.unchecked += [f"whether {name} can compute on the GPUs"] * (sums[0]["right"] is None)
        return
    report.problems.append(Problem(f"{name} {problem}" + (cause and f": {cause}"), remedy))


def _cuda_problem(error: dict[str, Any], library: str) -> Problem:
    status = 34 if "/stubs/" in library else error["status"]  # old stubs have no status of their own
    where = f"{error['call']} of {library}" + (f" on GPU {error['index']}" if "index" in error else "")
    if status == -1:
        return Problem(f"{library} lacks {error['call']}, so it is not a whole driver", ANOTHER_NODE)
    cause, remedy = _CAUSES.get(status, ("sifman does not know that one", ANOTHER_NODE))
    return Problem(f"{where} failed with error {error['status']}: {cause}", remedy)


def _end_of(answer: CommandResult) -> str:
    return "hangs" if answer.status is None else f"ended early: {excerpt(answer.complaint, 200)}"
