"""Whether an image that is built for CUDA runs on a node: by the code of its frameworks, or else by its toolkit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from sifman.gpu.node_info import GpuDevice, NodeInfo
from sifman.gpu.nvidia.code import Coverage, Target, describe_code
from sifman.gpu.nvidia.driver_check import check_driver, check_forward_compatibility
from sifman.gpu.reasons import (
    CheckResult,
    Doubt,
    Reason,
    about_code_of,
    code_partly_missing,
    code_present,
    code_unread,
    for_each_component,
    for_each_gpu,
)
from sifman.gpu.requirements import Requirements, TorchTargets
from sifman.gpu.software import NVIDIA, Component, LockedFramework
from sifman.gpu.tables import Version, format_version, parse_version, tables


def check(requirements: Requirements, node: NodeInfo) -> list[Reason]:
    """Return the reasons about the driver and about each GPU."""
    if frameworks := requirements.built_for(NVIDIA):
        return for_each_component(frameworks, lambda framework: _check_framework(framework, requirements, node))
    if not requirements.cuda_inferred_from:
        return [check_driver(requirements, node), *for_each_gpu(node.cards, lambda gpu: _check_gpu(requirements, gpu))]

    # A version that is only inferred must neither refuse an image nor switch on its libraries.
    def as_guess(reason: Reason) -> Reason:
        return reason if reason.code == "gpu-too-old-for-image" else replace(reason.softened(), compat=False)

    text = f"it does not say which CUDA it holds; {requirements.cuda_inferred_from} suggests "
    return [
        Reason("unknown", text + format_version(requirements.cuda), code="cuda-inferred"),
        *map(as_guess, check(replace(requirements, cuda_inferred_from=None), node)),
    ]


def capability_range(requirements: Requirements) -> tuple[Version, Version]:
    """Return the capability of the oldest GPU that runs the image, and of the first that is too new for it.

    Either is empty if nothing is certain.
    """
    if not requirements.certain_cuda:
        return requirements.min_capability, ()
    capabilities = tables().capabilities
    suitable = [capability for capability in capabilities if _runs_on_capability(requirements, capability)]
    if not suitable:
        return requirements.min_capability, ()
    first_too_new = next((capability for capability in capabilities if capability > suitable[-1]), ())
    return suitable[0], first_too_new


def _runs_on_capability(requirements: Requirements, capability: Version) -> bool:
    node = NodeInfo(architecture="", cards=(GpuDevice(name="", capability=format_version(capability)),))
    about_others = ("driver-unknown", "toolkit-missing")
    return CheckResult.of(reason for reason in check(requirements, node) if reason.code not in about_others).runs


# By the toolkit, and by the limits that the catalogue knows.


def _check_gpu(requirements: Requirements, gpu: GpuDevice) -> Iterator[Reason]:
    if not gpu.compute_capability:
        yield _unknown_model(gpu)
        return
    yield _check_toolkit(requirements, gpu)
    yield from _check_limits(requirements, gpu)
    if requirements.torch_targets:
        yield from _check_torch_variable(requirements.torch_targets, gpu)


def _unknown_model(gpu: GpuDevice) -> Reason:
    return Reason("unknown", f"the compute capability of {gpu} is not in sifman's tables", code="gpu-not-in-tables")


def _check_limits(requirements: Requirements, gpu: GpuDevice) -> Iterator[Reason]:
    if gpu.compute_capability < requirements.min_capability:
        yield below_min_capability(requirements, gpu)
    elif gpu.compute_capability < requirements.tested_capability:
        tested = format_version(requirements.tested_capability)
        text = f"its publisher supports only GPUs of capability {tested} or newer, and the node has {gpu}"
        yield Reason("warn", text, code="gpu-untested")


def below_min_capability(requirements: Requirements, gpu: GpuDevice) -> Reason:
    """Return the failure of a GPU that is older than the image's publisher, or the job, allows."""
    text = (
        f"it needs a GPU of capability {format_version(requirements.min_capability)} or newer, and the node has {gpu}"
    )
    return Reason("fail", text, doubt="too new", code="gpu-too-old-for-image")


def _check_toolkit(requirements: Requirements, gpu: GpuDevice) -> Reason:
    """Check whether this CUDA version can compile for the GPU, and so whether its libraries have code for it."""
    cuda, cuda_name = requirements.cuda, requirements.cuda_name
    capability = gpu.compute_capability
    cuda_ranges = tables().capabilities
    last_cuda = cuda_ranges[capability].last if capability in cuda_ranges else None
    if (last_cuda and cuda > last_cuda) or capability < min(cuda_ranges):
        text = f"{cuda_name} does not support {gpu}"
        if last_cuda:
            text += f"; {format_version(last_cuda)} was the last that did"
        return Reason("fail", text, doubt="too new", code="gpu-too-old-for-cuda")

    has_code = any(
        Target(target).runs_on(capability, cuda) and cuda_range.first <= cuda
        for target, cuda_range in cuda_ranges.items()
    )
    newest_cuda = max(tables().drivers)
    if has_code and capability in cuda_ranges and cuda[0] <= newest_cuda[0]:
        return Reason("ok", f"{cuda_name} supports {gpu}", code="gpu-ok")
    if has_code or cuda > newest_cuda:
        text = f"sifman's tables do not say whether {cuda_name} supports {gpu}"
        return Reason("unknown", text, code="gpu-support-unknown")
    text = f"{cuda_name} is older than {gpu}: only PTX code runs, and its libraries may fail"
    return Reason("warn", text, doubt="other", code="gpu-newer-than-cuda")


def _check_torch_variable(targets: TorchTargets, gpu: GpuDevice) -> Iterator[Reason]:
    """Yield a reason if TORCH_CUDA_ARCH_LIST says that the image's PyTorch has no machine code for the GPU."""
    capability = gpu.compute_capability
    cubins = {
        name: Target(parse_version(name), name.removesuffix("+PTX").lstrip("0123456789.")) for name in targets.names
    }
    if any(cubin.runs_on(capability) for cubin in cubins.values()):
        return
    text = f"its PyTorch is compiled for {' '.join(targets.names)}, not for {gpu}"
    if not targets.certain:
        text = f"its TORCH_CUDA_ARCH_LIST, which may be out of date, says that {text}"
        yield Reason("warn", text, code="torch-may-lack-gpu")
        return

    doubt: Doubt = "too new" if capability < max(map(parse_version, targets.names)) else "other"
    if any(replace(cubin, is_ptx=True).runs_on(capability) for name, cubin in cubins.items() if "PTX" in name):
        text += ": only PTX code runs, after a slow first start"
        yield Reason("warn", text, doubt=doubt, code="torch-ptx-only")
    else:
        yield Reason("fail", text, doubt=doubt, code="torch-lacks-gpu")


# By the code of a framework.


def _check_framework(framework: Component, image: Requirements, node: NodeInfo) -> Iterator[Reason]:
    requirements = image.for_framework(framework)
    if requirements.cuda:
        yield check_driver(requirements, node)
    else:
        yield Reason("unknown", f"{framework} does not say which CUDA it is built for", code="cuda-unknown")
    if image.lacks_toolkit_for(framework):
        text = f"{framework} needs the libraries of {framework.built_for}, which the image lacks, to use a GPU"
        yield Reason("warn", text, doubt="other", code="toolkit-missing")

    def check_gpu(gpu: GpuDevice) -> Iterator[Reason]:
        if not gpu.compute_capability:
            yield _unknown_model(gpu)
            return
        if framework.code:
            yield from _check_code(framework, requirements, gpu, node)
        else:
            yield from _check_unread_code(framework, requirements, gpu)
        yield from _check_limits(requirements, gpu)

    yield from for_each_gpu(node.cards, check_gpu)


def _check_code(framework: Component, requirements: Requirements, gpu: GpuDevice, node: NodeInfo) -> Iterator[Reason]:
    capability = gpu.compute_capability
    coverage = Coverage.of(framework, capability)
    if coverage.is_nearly_all(coverage.with_cubin):
        yield code_present(framework, gpu)
        return

    if not coverage.usable:
        oldest = min((target.capability for target in Target.parse_all(framework.main_targets)), default=())
        text = f"{framework} has {describe_code(framework, capability)}; {gpu.subject} is {format_version(capability)}"
        reason = Reason("fail", text, doubt="too new" if capability < oldest else "other", code="code-missing")
    elif not coverage.is_nearly_all(coverage.usable):
        reason = code_partly_missing(framework, gpu, usable_parts=coverage.usable)
    else:
        reason = _check_ptx(framework, requirements, coverage, gpu, node)
    yield about_code_of(framework, reason)

    # CUDA's own libraries, which the framework calls, may fail although its PTX runs.
    toolkit = _check_toolkit(requirements, gpu) if requirements.cuda else None
    if toolkit and (toolkit.level == "fail" or (toolkit.level == "warn" and coverage.usable)):
        yield toolkit


def _check_ptx(
    framework: Component, requirements: Requirements, coverage: Coverage, gpu: GpuDevice, node: NodeInfo
) -> Reason:
    """Check whether the driver can compile the PTX. Minor-version compatibility does not cover that."""
    only_ptx = f"{framework} has only PTX for {gpu}"
    supported = parse_version(node.cuda or "") or tables().cuda_of(node.driver or "")
    if not node.driver or supported >= coverage.ptx_cuda:
        return Reason("warn", f"{only_ptx}: the driver compiles that, so the first start is slow", code="ptx-only")
    gap = f"{only_ptx}, which needs a driver for CUDA {format_version(coverage.ptx_cuda)}; the node has {node.driver}"
    if not node.cuda and supported == max(tables().drivers):
        return Reason("unknown", f"{gap}, which is newer than sifman's tables", code="cuda-not-in-tables")
    if requirements.compat_cuda and requirements.compat_cuda < coverage.ptx_cuda:
        requirements = replace(requirements, has_compat=False)
    reason = check_forward_compatibility(replace(requirements, cuda=coverage.ptx_cuda), node.driver, [gpu], gap)
    return reason.softened() if coverage.with_cubin else reason


def _check_unread_code(framework: Component, requirements: Requirements, gpu: GpuDevice) -> Iterator[Reason]:
    capability = gpu.compute_capability
    if isinstance(framework, LockedFramework) and capability < framework.min_capability:
        oldest = format_version(framework.min_capability)
        text = f"{framework} is built for {framework.built_for} and capability {oldest} or newer"
        text += f"; {gpu.subject} is {format_version(capability)}"
        yield Reason("fail", text, doubt="too new", code="code-missing")
    else:
        yield code_unread(framework)
    if requirements.cuda:
        yield _check_toolkit(requirements, gpu)
