"""Turning the messages that probe.py prints into a report, with a cause and a remedy for each fault.

`sifman gpus --json` prints the fields of these records, so their names must stay.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sifman.base.log import ignoring
from sifman.base.programs import CommandResult
from sifman.base.text import excerpt, format_count
from sifman.gpu.grant import ANOTHER_NODE
from sifman.gpu.node_info import GpuDevice
from sifman.gpu.probe import MARK, MISSING_CALL

FRAMEWORKS = {"tensorflow": "TensorFlow", "torch": "PyTorch", "jax": "JAX"}
"""The name of each framework that is queried, keyed by its Python module."""
_LONGEST_QUOTE = 200


@dataclass(frozen=True)
class QueriedGpu:
    """A GPU as the device query saw it. What it could not learn is None."""

    name: str | None = None
    uuid: str | None = None
    memory: int | None = None
    pci_bus_id: str | None = None
    capability: str | None = None
    multiprocessors: int | None = None
    kernel: bool | None = None
    """Whether a kernel gave the right result. It is None if none was tried."""

    @classmethod
    def of(cls, gpu: GpuDevice) -> QueriedGpu:
        """Return the record for a GPU that only nvidia-smi or AMD's topology has shown. No kernel was tried on it."""
        return cls(
            name=gpu.name,
            uuid=gpu.uuid,
            memory=gpu.memory,
            pci_bus_id=gpu.pci_bus_id,
            capability=gpu.capability,
        )


@dataclass(frozen=True)
class Framework:
    """A machine-learning framework that is installed in the image."""

    name: str
    version: str | None
    gpus: int | None
    """How many GPUs it sees. It is None if the framework failed before it could count them."""


@dataclass(frozen=True)
class Problem:
    """A fault that the device query has met, and what to try."""

    cause: str
    remedy: str


@dataclass
class DeviceReport:
    """All that a device query has learnt. Each step of the query adds to it."""

    driver: str | None = None
    cuda: str | None = None
    """The newest CUDA that the loaded libcuda supports."""
    library: str | None = None
    """The path of the libcuda that was loaded."""
    gpus: list[QueriedGpu] = field(default_factory=list)
    frameworks: list[Framework] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What the query could not check. That is no fault."""


_OLDER_TAG = "an older tag; sifman tags REPO --fits lists them"
_WHO_USES_IT = "nvidia-smi, to see who is using it"
_STUB_LIBRARY = 34
_PROBLEM_BY_CUDA_STATUS = {
    2: Problem("the GPU's memory is full", _WHO_USES_IT),
    _STUB_LIBRARY: Problem(
        "that libcuda is the toolkit's stub, not the driver's",
        "take the stubs folder out of LD_LIBRARY_PATH",
    ),
    35: Problem("the driver is older than this CUDA needs", _OLDER_TAG),
    46: Problem("the GPU is busy, or reserved for another process", _WHO_USES_IT),
    100: Problem("CUDA sees no GPU", "check CUDA_VISIBLE_DEVICES, and that the job asked for GPUs"),
    209: Problem("there is no kernel image for this GPU", "a tag built for its capability; sifman tags REPO --fits"),
    221: Problem("the driver's PTX compiler, libnvidia-ptxjitcompiler, is missing", ANOTHER_NODE),
    222: Problem("the driver is too old to compile this PTX", _OLDER_TAG),
    802: Problem("the fabric manager, which NVSwitch systems need, is not running", ANOTHER_NODE),
    803: Problem(
        "that libcuda does not match the kernel's driver",
        "--no-cuda-compat, or take any compat folder out of LD_LIBRARY_PATH; after a driver update, a reboot",
    ),
    804: Problem("forward compatibility does not work on this GPU", f"--no-cuda-compat, and {_OLDER_TAG}"),
    999: Problem(
        "the kernel module nvidia-uvm is probably not loaded, and a container cannot load it",
        "nvidia-modprobe -u -c=0, or sifman gpus without an image, on this node",
    ),
}
_BUILT_FOR_CPU = Problem("it is built for the CPU", "a GPU build of it")
_PROBLEM_BY_COMPLAINT = {
    "no kernel image|no_binary_for_gpu": _PROBLEM_BY_CUDA_STATUS[209],
    "driver version is insufficient|driver on your system is too old": _PROBLEM_BY_CUDA_STATUS[35],
    "unsupported toolchain": _PROBLEM_BY_CUDA_STATUS[222],
    "out of memory": _PROBLEM_BY_CUDA_STATUS[2],
    "stub library": _PROBLEM_BY_CUDA_STATUS[_STUB_LIBRARY],
    "hiperrornobinaryforgpu|invalid device function|tensilelibrary": Problem(
        "it has no code for this GPU", "sifman info IMAGE, for the GPUs that it has code for"
    ),
    r"no ptx compilation provider|(find|invoke|launch)\b.{0,40}\bptxas|ptxas\b.{0,40}\bnot found": Problem(
        "it compiles its kernels with CUDA's ptxas, which the image lacks",
        "add the package nvidia-cuda-nvcc (for CUDA 12, nvidia-cuda-nvcc-cu12), or conda's cuda-nvcc-tools",
    ),
    r"libdevice\b.{0,40}\bnot found|find libdevice": Problem(
        "it compiles its kernels with CUDA's libdevice, which it does not find",
        "--env XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER, with the folder that has nvvm/libdevice",
    ),
    r"\.so\S*: cannot open shared object|cannot dlopen some gpu libraries|unable to load cu": Problem(
        "a library that it needs is not in the image, or not on its LD_LIBRARY_PATH",
        "install the framework with its libraries, as in pip install 'tensorflow[and-cuda]' or 'jax[cuda12]'",
    ),
    "cuda-enabled jaxlib is not installed|not compiled with cuda": _BUILT_FOR_CPU,
}
"""The frameworks report errors in words, and not by their numbers. The keys are patterns for those, in lower case."""


def read_messages(result: CommandResult, kind: str) -> list[dict[str, Any]]:
    """Return the probe's messages of one kind.

    Only marked lines count, because an image's start-up scripts and frameworks print into the same stream.
    """
    messages = []
    for line in result.out.splitlines():
        if line.startswith(MARK):
            with ignoring(ValueError):
                messages.append(json.loads(line.removeprefix(MARK)))
    return [message for message in messages if isinstance(message, dict) and message.get("kind") == kind]


def installed_frameworks(result: CommandResult) -> Sequence[str]:
    """Return the modules of the frameworks that the probe's Python has."""
    messages = read_messages(result, "finished")
    return [module for message in messages for module in FRAMEWORKS if module in message["frameworks"]]


def add_devices(report: DeviceReport, result: CommandResult) -> None:
    """Add to the report what the probe's task `devices` has printed."""
    for message in read_messages(result, "unloadable"):
        cause = f"cannot load libcuda: {excerpt(message['text'], _LONGEST_QUOTE)}"
        remedy = "tell your administrator: the driver's libcuda.so.1 must be in the loader's cache (ldconfig -p)"
        report.problems.append(Problem(cause, remedy))
    for message in read_messages(result, "library"):
        report.library = message["path"]
        report.cuda = _format_cuda(message["cuda"]) if message["cuda"] else None
    report.gpus.extend(map(_queried_gpu, read_messages(result, "device")))
    for message in read_messages(result, "kernel"):
        _record_kernel(report, message["index"], is_right=message["right"])
        if not message["right"]:
            report.problems.append(Problem(f"GPU {message['index']} gave a wrong result", ANOTHER_NODE))
    for message in read_messages(result, "error"):
        if "index" in message:
            _record_kernel(report, message["index"], is_right=False)
        report.problems.append(_cuda_problem(message, report.library or "libcuda"))
    if not read_messages(result, "finished"):
        report.problems.append(Problem(f"the device query {_describe_early_end(result)}", ANOTHER_NODE))


def add_framework(report: DeviceReport, module: str, result: CommandResult, *, is_for_cpu: bool = False) -> None:
    """Add to the report what the probe has printed about one framework. The report must have its GPUs already.

    `is_for_cpu` says that the image's contents show a build without GPU support.
    """
    name = FRAMEWORKS[module]
    facts = next(iter(read_messages(result, "framework")), {})
    framework = Framework(name=name, version=facts.get("version") or None, gpus=facts.get("gpus"))
    report.frameworks.append(framework)
    if failure := _describe_framework_failure(result, gpus_seen=framework.gpus or 0, gpus_present=len(report.gpus)):
        known = _BUILT_FOR_CPU if is_for_cpu and framework.gpus == 0 else _known_cause(result)
        if known:
            report.problems.append(Problem(f"{name} {failure}: {known.cause}", known.remedy))
        else:
            remedy = f"sifman check IMAGE; and sifman run IMAGE python -c 'import {module}', for its own messages"
            report.problems.append(Problem(f"{name} {failure}", remedy))
    elif read_messages(result, "sums")[0]["right"] is None:
        report.unchecked.append(f"whether {name} can compute on the GPUs")


def _format_cuda(number: int) -> str:
    """Return "12.2" for 12020, which is how libcuda gives its version."""
    major, rest = divmod(number, 1000)
    return f"{major}.{rest // 10}"


def _queried_gpu(message: dict[str, Any]) -> QueriedGpu:
    return QueriedGpu(
        name=message.get("name"),
        uuid=message.get("uuid"),
        memory=message.get("memory"),
        pci_bus_id=message.get("pci_bus_id"),
        capability=message.get("capability"),
        multiprocessors=message.get("multiprocessors"),
    )


def _record_kernel(report: DeviceReport, index: int, *, is_right: bool) -> None:
    report.gpus[index] = replace(report.gpus[index], kernel=is_right)


def _cuda_problem(message: dict[str, Any], library: str) -> Problem:
    """Return the problem behind a call of libcuda that has failed."""
    status = _STUB_LIBRARY if "/stubs/" in library else message["status"]  # old stubs have no status of their own
    if status == MISSING_CALL:
        return Problem(f"{library} lacks {message['call']}, so it is not a whole driver", ANOTHER_NODE)
    call = f"{message['call']} of {library}"
    if "index" in message:
        call += f" on GPU {message['index']}"
    known = _PROBLEM_BY_CUDA_STATUS.get(status, Problem("sifman does not know that one", ANOTHER_NODE))
    return Problem(f"{call} failed with error {message['status']}: {known.cause}", known.remedy)


def _describe_framework_failure(result: CommandResult, *, gpus_seen: int, gpus_present: int) -> str | None:
    """Return what has gone wrong, in words that follow the framework's name, or None if nothing has."""
    if exceptions := read_messages(result, "exception"):
        first_line = exceptions[0]["text"].strip().partition("\n")[0]
        return f"failed with {excerpt(first_line, _LONGEST_QUOTE)}"
    sums = read_messages(result, "sums")
    if not sums:
        return _describe_early_end(result)
    if gpus_seen < gpus_present:
        return f"sees {gpus_seen} of the {format_count(gpus_present, 'GPU')}"
    if sums[0]["right"] is False:
        return "gave a wrong result on a GPU"
    return None


def _known_cause(result: CommandResult) -> Problem | None:
    """Return the fault that a framework has named. Its exception counts first, for it also warns of harmless ones."""
    exceptions = [message["text"] for message in read_messages(result, "exception")]
    for complaint in (*exceptions, result.err):
        for pattern, problem in _PROBLEM_BY_COMPLAINT.items():
            if re.search(pattern, complaint.lower()):
                return problem
    return None


def _describe_early_end(result: CommandResult) -> str:
    return "hangs" if result.status is None else f"ended early: {excerpt(result.last_message, _LONGEST_QUOTE)}"
