"""Whether an image that is built for ROCm runs on a node. AMD's code runs only on the very target it was built for."""

from __future__ import annotations

from collections.abc import Iterator

from sifman.base.text import format_list
from sifman.gpu.node_info import GpuDevice, NodeInfo
from sifman.gpu.reasons import (
    Reason,
    about_code_of,
    code_partly_missing,
    code_present,
    code_unread,
    for_each_component,
    for_each_gpu,
)
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import AMD, NEARLY_ALL, Component
from sifman.gpu.tables import format_version, parse_version, tables

_DEFAULT_FEATURES = ("xnack-",)
"""The mode of a GPU unless HSA_XNACK=1 changes it."""
_MOST_TARGETS_NAMED = 16


def check(requirements: Requirements, node: NodeInfo) -> list[Reason]:
    """Return the reasons about each of the image's components on each GPU, and about the driver."""
    components = requirements.built_for(AMD)
    releases = dict.fromkeys(filter(None, (component.toolkit for component in components))) or [requirements.rocm]
    reasons = [reason for release in releases for reason in _check_driver(release or "", node.driver or "")]
    if not components:
        text = "it is built for ROCm, and does not show for which GPUs"
        return [*reasons, Reason("unknown", text, code="gpu-code-unknown")]
    return reasons + for_each_component(
        components, lambda component: for_each_gpu(node.cards, lambda gpu: [_check_code(component, gpu)])
    )


def _check_driver(rocm: str, driver: str) -> Iterator[Reason]:
    """Yield a reason if the tables have the driver. They know it by its release, which only a user can tell."""
    window, release = tables().rocm_windows.get(driver), parse_version(rocm)[:2]
    if not window or len(release) < 2:
        return
    first, last = window
    if first <= release <= last:
        yield Reason("ok", f"the driver of release {driver} runs ROCm {rocm}", code="driver-ok")
    else:  # centres do run such pairs, and AMD has widened these ranges afterwards
        supported = f"ROCm {format_version(first)} to {format_version(last)}"
        text = f"AMD supports only {supported} on the driver of release {driver}, and it has ROCm {rocm}"
        yield Reason("warn", text, doubt="too new" if release > last else "other", code="rocm-untested")


def _check_code(component: Component, gpu: GpuDevice) -> Reason:
    if not gpu.gfx_target:
        return Reason("unknown", f"the gfx target of {gpu} is not known", code="gpu-not-in-tables")
    if not component.code:
        return code_unread(component)
    processor, *stated_features = gpu.gfx_target.split(":")
    features = stated_features or list(_DEFAULT_FEATURES)
    fitting = sum(
        group.count for group in component.code if any(_runs_on(name, processor, features) for name in group.targets)
    )
    if fitting >= NEARLY_ALL * component.part_count:
        return code_present(component, gpu)

    targets = [name for group in component.code for name in group.targets]
    text = f"{component} has code for {format_list(component.main_targets, _MOST_TARGETS_NAMED)}"
    if any("generic" in name or "spirv" in name for name in targets):
        return Reason("unknown", f"{text}; sifman cannot tell whether that serves {gpu}", code="gpu-code-unknown")
    if fitting:
        return code_partly_missing(component, gpu, usable_parts=fitting)
    if not stated_features and any(name.startswith(f"{processor}:") for name in targets):
        return Reason("warn", f"{text}, so it runs on {gpu} only with HSA_XNACK=1", doubt="other", code="code-xnack")
    text += f"; {gpu.subject} is {gpu.gfx_target}"
    return about_code_of(component, Reason("fail", text, doubt="other", code="code-missing"))


def _runs_on(target: str, processor: str, features: list[str]) -> bool:
    """Return whether code for a target runs on a GPU. A target that leaves a feature out suits either mode of it."""
    built_for, *required = target.split(":")
    opposite = {feature[:-1] + ("-" if feature.endswith("+") else "+") for feature in features}
    return built_for == processor and opposite.isdisjoint(required)
