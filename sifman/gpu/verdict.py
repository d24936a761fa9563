"""Whether an image runs on a node. These functions decide from their arguments and NVIDIA's tables alone.

The CPU, the driver and each GPU are checked one by one. Each check gives reasons, and the most serious reason is the
verdict. In the text of a reason, "it" is the image.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sifman.base.log import logger
from sifman.base.text import format_list
from sifman.gpu.node_info import GpuDevice, NodeInfo
from sifman.gpu.requirements import Requirements, TorchTargets
from sifman.gpu.tables import Version, format_version, is_at_least, parse_version, tables

Level = Literal["ok", "unknown", "warn", "fail"]
LEVELS: Sequence[Level] = ("ok", "unknown", "warn", "fail")
"""The levels, from the least serious to the most."""

Doubt = Literal["too new", "other"]
"""Why an image may not run. If it is "too new" for the node, an older tag may serve."""


@dataclass(frozen=True)
class Reason:
    """The outcome of one check of an image against a node."""

    level: Level
    text: str
    """A sentence for the user. Its wording may change in any release."""
    doubt: Doubt | None = None
    """Why the image may not run. It is None if the image runs as far as this reason goes, perhaps with limits."""
    compat: bool = False
    """Whether the image can run only with its forward-compatibility libraries."""
    code: str = ""
    """A stable name for the outcome. Code that must tell reasons apart reads this, and never the text."""

    def softened(self) -> Reason:
        """Return the same reason, but as a warning if it is a failure."""
        return replace(self, level="warn") if self.level == "fail" else self


@dataclass(frozen=True)
class CheckResult:
    """The verdict on an image, with its reasons."""

    reasons: Sequence[Reason]
    """The reasons for the verdict, with the most serious one first."""

    @classmethod
    def of(cls, reasons: Iterable[Reason]) -> CheckResult:
        """Return the result that has each of these reasons once, in order of seriousness."""
        return cls(sorted(dict.fromkeys(reasons), key=lambda reason: LEVELS.index(reason.level), reverse=True))

    @property
    def level(self) -> Level:
        """The verdict, which is the level of the most serious reason."""
        return self.reasons[0].level

    @property
    def runs(self) -> bool:
        """Whether the image is expected to run, if need be with limits."""
        return not any(reason.doubt for reason in self.reasons)

    @property
    def too_new(self) -> bool:
        """Whether the image may be too new for the node, so that an older tag is worth trying."""
        return any(reason.doubt == "too new" for reason in self.reasons)

    @property
    def needs_compat(self) -> bool:
        """Whether a launch should switch on the image's forward-compatibility libraries."""
        return any(reason.compat for reason in self.reasons)

    def has_reason(self, code: str) -> bool:
        """Return whether one of the reasons has this code."""
        return any(reason.code == code for reason in self.reasons)


def check_compatibility(requirements: Requirements, node: NodeInfo) -> CheckResult:
    """Return the verdict on whether an image with these requirements runs on the node."""
    check_gpus = _check_with_cuda if requirements.cuda else _check_without_cuda
    result = CheckResult.of([*_check_cpu(requirements, node), *check_gpus(requirements, node)])
    logger.debug("the verdict is %s on %s", result.level, node.summary)
    for reason in result.reasons:
        logger.debug("reason %s (%s): %s", reason.code, reason.level, reason.text)
    return result


def capability_range(requirements: Requirements) -> tuple[Version, Version]:
    """Return the capability of the oldest GPU that runs the image, and of the first that is too new for it.

    Either is empty if nothing is certain.
    """
    if not requirements.cuda or requirements.cuda_inferred_from:
        return requirements.min_capability, ()
    capabilities = tables().capabilities
    suitable = [capability for capability in capabilities if _runs_on_capability(requirements, capability)]
    if not suitable:
        return requirements.min_capability, ()
    first_too_new = next((capability for capability in capabilities if capability > suitable[-1]), ())
    return suitable[0], first_too_new


def _runs_on_capability(requirements: Requirements, capability: Version) -> bool:
    gpu = GpuDevice(name="", capability=format_version(capability))
    return CheckResult.of(_check_gpu(requirements, gpu)).runs


# The CPU.


def _check_cpu(requirements: Requirements, node: NodeInfo) -> Iterator[Reason]:
    if requirements.architecture not in (None, node.architecture):
        text = f"it is built for {requirements.architecture}, and the node is {node.architecture}"
        yield Reason("fail", text, doubt="other", code="wrong-platform")
    if requirements.cpu_vendors:
        yield _check_cpu_vendor(requirements.cpu_vendors, node.cpu_vendor)
    if requirements.cpu_flags:
        yield from _check_cpu_flags(requirements.cpu_flags, node.cpu_flags)


def _check_cpu_vendor(allowed: Sequence[str], vendor: str | None) -> Reason:
    limit = f"it runs only on CPUs of {format_list(allowed)}"
    if not vendor:
        return Reason("unknown", f"{limit}, and the node's CPU is not known", code="cpu-vendor-unknown")
    if vendor in allowed:
        return Reason("ok", f"{limit}, which the node has", code="cpu-vendor-ok")
    return Reason("fail", f"{limit}, and the node's is {vendor}", doubt="other", code="wrong-cpu-vendor")


def _check_cpu_flags(required: Sequence[str], present: Sequence[str] | None) -> Iterator[Reason]:
    if present is None:
        text = f"it needs a CPU with {format_list(required)}, and the node's is not known"
        yield Reason("unknown", text, code="cpu-flags-unknown")
    elif missing := [flag for flag in required if flag not in present]:
        text = f"it needs a CPU with {format_list(missing)}, which the node's lacks"
        yield Reason("fail", text, doubt="too new", code="cpu-flags-missing")


# The driver and the GPUs together.


def _check_without_cuda(requirements: Requirements, node: NodeInfo) -> Iterator[Reason]:
    """Check an image that has no CUDA, or does not show which. Only the catalogue's limits can apply to it."""
    if requirements.cpu_only:
        yield Reason("ok", "it is built for the CPU, and uses no GPU", code="cpu-only")
    else:
        yield Reason("unknown", "it does not say which CUDA it holds, if any", doubt="other", code="cuda-unknown")
    capabilities = [gpu.compute_capability for gpu in node.cards]
    if capabilities and all(capabilities) and max(capabilities) < requirements.min_capability:
        yield _below_min_capability(requirements, node.cards[0])


def _check_with_cuda(requirements: Requirements, node: NodeInfo) -> list[Reason]:
    cuda = format_version(requirements.cuda)
    if node.driver == "":
        return [Reason("warn", f"it is built for CUDA {cuda}, and the node has no NVIDIA GPU", code="no-gpu")]
    reasons = [_check_driver(requirements, node), *_check_all_gpus(requirements, node.cards)]
    if not requirements.cuda_inferred_from:
        return reasons

    # A version that is only inferred must neither refuse an image nor switch on its libraries.
    text = f"it does not say which CUDA it holds; {requirements.cuda_inferred_from} suggests {cuda}"
    softened = [replace(reason.softened(), compat=False) for reason in reasons]
    return [Reason("unknown", text, code="cuda-inferred"), *softened]


# The driver.


def _check_driver(requirements: Requirements, node: NodeInfo) -> Reason:
    cuda, driver = requirements.cuda, node.driver
    cuda_name = f"CUDA {format_version(cuda)}"
    minimum = _minimum_driver(cuda)
    if not driver:
        demand = f"{cuda_name} needs driver {minimum} or newer" if minimum else f"it holds {cuda_name}"
        return Reason("unknown", f"{demand}, and the driver is not known", doubt="other", code="driver-unknown")

    full_drivers = filter(None, (_toolkit_driver(cuda), requirements.release_driver))
    if any(is_at_least(driver, full_driver) for full_driver in full_drivers) or parse_version(node.cuda or "") >= cuda:
        return Reason("ok", f"driver {driver} runs {cuda_name}", code="driver-ok")
    if not minimum or cuda < min(tables().drivers):
        text = f"{cuda_name} is not in sifman's tables, so driver {driver} may be too old"
        return Reason("unknown", text, doubt="too new", code="cuda-not-in-tables")
    if is_at_least(driver, minimum):
        text = (
            f"driver {driver} runs {cuda_name} through minor-version compatibility: "
            "without PTX compilation or the features of newer drivers"
        )
        return Reason("warn", text, code="minor-version-compat")
    gap = f"{cuda_name} needs driver {minimum} or newer, and the node has {driver}"
    return _check_forward_compatibility(requirements, driver, node.cards, gap)


def _toolkit_driver(cuda: Version) -> str | None:
    """Return the driver that came with this CUDA version, or with the next one that the tables have."""
    return next((driver for toolkit, driver in tables().drivers.items() if toolkit >= cuda), None)


def _minimum_driver(cuda: Version) -> str | None:
    """Return the oldest driver that runs this CUDA version without forward-compatibility libraries."""
    toolkit_driver = _toolkit_driver(cuda)
    minor_driver = tables().minor.get(cuda[0])
    if toolkit_driver and (not minor_driver or is_at_least(minor_driver, toolkit_driver)):
        return toolkit_driver
    return minor_driver


def _check_forward_compatibility(
    requirements: Requirements,
    driver: str,
    gpus: Sequence[GpuDevice],
    gap: str,
) -> Reason:
    """Check whether the image's libraries can make up for a driver that is too old, which `gap` puts in words."""
    cuda, branch = requirements.cuda, parse_version(driver)[0]
    packages = {toolkit: branches for toolkit, branches in tables().forward.items() if toolkit[0] == cuda[0]}
    oldest_branch = min((min(branches) for branches in packages.values()), default=None)
    gpu_support = {gpu.supports_forward_compatibility for gpu in gpus}
    if oldest_branch is None or branch < oldest_branch:
        return Reason("fail", gap, doubt="too new", code="driver-too-old")
    if gpu_support == {False}:
        text = f"{gap}; forward compatibility does not work on {gpus[0].name}"
        return Reason("fail", text, doubt="too new", code="forward-compat-wrong-gpu")
    if requirements.has_compat is False:
        text = f"{gap}; its forward-compatibility libraries are missing or switched off"
        return Reason("fail", text, doubt="too new", code="forward-compat-missing")

    caveats = []
    if not requirements.has_compat:
        caveats.append("the image may lack them")
    if gpu_support != {True}:
        caveats.append("they work only on data-centre GPUs and a few others")
    # A newer package drops old branches, and never adds one that is older than this package.
    if not any(branch in branches for toolkit, branches in packages.items() if toolkit >= cuda):
        caveats.append(f"NVIDIA does not support them on branch {branch}")
    if caveats:
        text = f"{gap}; forward-compatibility libraries may bridge that, but {', and '.join(caveats)}"
        compat = bool(requirements.has_compat)
        return Reason("warn", text, doubt="too new", compat=compat, code="forward-compat-doubtful")
    text = f"{gap}; it runs with its forward-compatibility libraries"
    return Reason("warn", text, compat=True, code="forward-compat")


# The GPUs.


def _check_all_gpus(requirements: Requirements, gpus: Sequence[GpuDevice]) -> list[Reason]:
    """Check each GPU. While one of them serves, the failures of the others are only warnings."""
    if not gpus:
        return [Reason("unknown", "the GPU is not known", code="gpu-unknown")]
    reasons_by_gpu = [list(_check_gpu(requirements, gpu)) for gpu in gpus]
    all_reasons = [reason for reasons in reasons_by_gpu for reason in reasons]
    if any(CheckResult.of(reasons).level != "fail" for reasons in reasons_by_gpu):
        return [reason.softened() for reason in all_reasons]
    return all_reasons


def _check_gpu(requirements: Requirements, gpu: GpuDevice) -> Iterator[Reason]:
    capability = gpu.compute_capability
    if not capability:
        text = f"the compute capability of {gpu} is not in sifman's tables"
        yield Reason("unknown", text, code="gpu-not-in-tables")
        return
    yield _check_toolkit(requirements.cuda, gpu)
    if capability < requirements.min_capability:
        yield _below_min_capability(requirements, gpu)
    elif capability < requirements.tested_capability:
        tested = format_version(requirements.tested_capability)
        text = f"its publisher supports only GPUs of capability {tested} or newer, and the node has {gpu}"
        yield Reason("warn", text, code="gpu-untested")
    if requirements.torch_targets:
        yield from _check_torch(requirements.torch_targets, gpu)


def _below_min_capability(requirements: Requirements, gpu: GpuDevice) -> Reason:
    text = (
        f"it needs a GPU of capability {format_version(requirements.min_capability)} or newer, and the node has {gpu}"
    )
    return Reason("fail", text, doubt="too new", code="gpu-too-old-for-image")


def _check_toolkit(cuda: Version, gpu: GpuDevice) -> Reason:
    """Check whether this CUDA version can compile for the GPU, and so whether its libraries have code for it."""
    cuda_name = f"CUDA {format_version(cuda)}"
    capability = gpu.compute_capability
    cuda_ranges = tables().capabilities
    last_cuda = cuda_ranges[capability].last if capability in cuda_ranges else None
    if (last_cuda and cuda > last_cuda) or capability < min(cuda_ranges):
        text = f"{cuda_name} does not support {gpu}"
        if last_cuda:
            text += f"; {format_version(last_cuda)} was the last that did"
        return Reason("fail", text, doubt="too new", code="gpu-too-old-for-cuda")

    has_code = any(
        _code_runs_on(target, capability) and cuda_range.first <= cuda for target, cuda_range in cuda_ranges.items()
    )
    newest_cuda = max(tables().drivers)
    if has_code and capability in cuda_ranges and cuda[0] <= newest_cuda[0]:
        return Reason("ok", f"{cuda_name} supports {gpu}", code="gpu-ok")
    if has_code or cuda > newest_cuda:
        text = f"sifman's tables do not say whether {cuda_name} supports {gpu}"
        return Reason("unknown", text, code="gpu-support-unknown")
    text = f"{cuda_name} is older than {gpu}: only PTX code runs, and its libraries may fail"
    return Reason("warn", text, doubt="other", code="gpu-newer-than-cuda")


def _check_torch(targets: TorchTargets, gpu: GpuDevice) -> Iterator[Reason]:
    """Yield a reason if the image's PyTorch has no machine code for the GPU."""
    capability = gpu.compute_capability
    if any(_target_runs_on(name, capability) for name in targets.names):
        return
    text = f"its PyTorch is compiled for {' '.join(targets.names)}, not for {gpu}"
    if not targets.certain:
        text = f"its TORCH_CUDA_ARCH_LIST, which may be out of date, says that {text}"
        yield Reason("warn", text, code="torch-may-lack-gpu")
        return

    doubt: Doubt = "too new" if capability < max(map(parse_version, targets.names)) else "other"
    if any(_has_ptx_for(name, capability) for name in targets.names):
        text += ": only PTX code runs, after a slow first start"
        yield Reason("warn", text, doubt=doubt, code="torch-ptx-only")
    else:
        yield Reason("fail", text, doubt=doubt, code="torch-lacks-gpu")


def _code_runs_on(target: Version, capability: Version) -> bool:
    """Machine code for one capability also runs on the later ones that have the same major number."""
    return target[0] == capability[0] and target <= capability


def _target_runs_on(name: str, capability: Version) -> bool:
    """A target with the suffix "a", such as 9.0a, uses features that only this one capability has."""
    if "a" in name:
        return parse_version(name) == capability
    return _code_runs_on(parse_version(name), capability)


def _has_ptx_for(name: str, capability: Version) -> bool:
    """The driver can compile the PTX code of a plain target, such as 8.0+PTX, for any newer GPU."""
    target = parse_version(name)
    return name == f"{format_version(target)}+PTX" and target < capability
