"""Whether an image runs on a node. These functions decide from their arguments and the vendors' tables alone.

The CPU, the driver and each GPU are checked one by one. Each check gives reasons, and the most serious reason is the
verdict.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sifman.base.log import logger
from sifman.base.text import format_list
from sifman.gpu.node_info import NodeInfo
from sifman.gpu.nvidia.check import below_min_capability
from sifman.gpu.reasons import CheckResult, Reason
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import NVIDIA
from sifman.gpu.vendors import VENDORS


def check_compatibility(requirements: Requirements, node: NodeInfo) -> CheckResult:
    """Return the verdict on whether an image with these requirements runs on the node."""
    result = CheckResult.of([*_check_cpu(requirements, node), *_check_gpus(requirements, node)], requirements.basis)
    logger.debug("by the image's %s, the verdict is %s on %s", result.basis, result.level, node.summary)
    for reason in result.reasons:
        logger.debug("reason %s (%s): %s", reason.code, reason.level, reason.text)
    return result


def find_refusal(verdict: CheckResult, by_description: CheckResult) -> Reason | None:
    """Return why a start or a job is refused, if it is. `by_description` is the verdict that ignores the contents.

    The contents can lift a refusal but never cause one, because the command may not load the framework that fails. Nor
    is an image refused for another vendor's GPUs, since it still runs on the CPU.
    """

    def first_failure(result: CheckResult) -> Reason | None:
        failures = (reason for reason in result.reasons if reason.level == "fail" and reason.code != "wrong-vendor")
        return next(failures, None)

    return first_failure(by_description) and first_failure(verdict)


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


# The driver and the GPUs.


def _check_gpus(requirements: Requirements, node: NodeInfo) -> Iterator[Reason]:
    vendors = requirements.vendors
    if not vendors:
        yield from _check_without_toolkit(requirements, node)
    elif node.driver == "":
        text = f"{requirements.describe_build(vendors[0])}, and the node has no {vendors[0]} GPU"
        yield Reason("warn", text, code="no-gpu")
    elif node.vendor and node.vendor not in vendors:
        yield _wrong_vendor(requirements, vendors[0], node)
    else:
        yield from VENDORS[node.vendor or vendors[0]].check(requirements, node)
        yield from _check_other_vendors_frameworks(requirements, node)
    for framework in requirements.built_for(""):
        yield Reason("ok", f"{framework} is built for the CPU, and uses no GPU", code="cpu-only")


def _check_without_toolkit(requirements: Requirements, node: NodeInfo) -> Iterator[Reason]:
    """Check an image that has neither CUDA nor ROCm, or does not show it. Only the catalogue's limits can apply."""
    if requirements.cpu_only:
        yield Reason("ok", "it is built for the CPU, and uses no GPU", code="cpu-only")
    elif not requirements.software:
        yield Reason("unknown", "it does not say which CUDA it holds, if any", doubt="other", code="cuda-unknown")
    elif not requirements.software.frameworks:  # a program may still have CUDA linked into it
        yield Reason("unknown", "sifman has found no framework, CUDA or ROCm in it", doubt="other", code="cuda-unknown")
    capabilities = [gpu.compute_capability for gpu in node.cards]
    if capabilities and all(capabilities) and max(capabilities) < requirements.min_capability:
        yield below_min_capability(requirements, node.cards[0])


def _wrong_vendor(requirements: Requirements, vendor: str, node: NodeInfo) -> Reason:
    text = f"{requirements.describe_build(vendor)}, which needs an {vendor} GPU, and the node's are {node.vendor}'s"
    reason = Reason("fail", text, doubt="other", code="wrong-vendor")
    is_guess = requirements.cuda_inferred_from if vendor == NVIDIA else requirements.rocm_inferred_from
    return reason.softened() if is_guess and not requirements.built_for(vendor) else reason


def _check_other_vendors_frameworks(requirements: Requirements, node: NodeInfo) -> Iterator[Reason]:
    """Warn of the frameworks that cannot use the node's GPUs, in an image that also has some which can."""
    frameworks = requirements.software.frameworks if requirements.software else ()
    for vendor in dict.fromkeys(framework.vendor for framework in frameworks):
        if node.vendor and vendor not in ("", node.vendor):
            yield _wrong_vendor(requirements, vendor, node).softened()
