"""A verdict, and the reasons that it consists of. In the text of a reason, "it" is the image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sifman.gpu.node_info import GpuDevice
from sifman.gpu.software import Component

Level = Literal["ok", "unknown", "warn", "fail"]
LEVELS: Sequence[Level] = ("ok", "unknown", "warn", "fail")
"""The levels, from the least serious to the most."""

Doubt = Literal["too new", "other"]
"""Why an image may not run. If it is "too new" for the node, an older tag may serve."""

Basis = Literal["description", "lock", "contents"]
"""What a verdict rests on: the image's variables and tag, a project's lock file, or the image's files."""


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
    basis: Basis = "description"

    @classmethod
    def of(cls, reasons: Iterable[Reason], basis: Basis = "description") -> CheckResult:
        """Return the result that has each of these reasons once, in order of seriousness."""
        ordered = sorted(dict.fromkeys(reasons), key=lambda reason: LEVELS.index(reason.level), reverse=True)
        return cls(ordered, basis)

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


def code_unread(component: Component) -> Reason:
    """Return the reason for a component whose GPU code is not known."""
    return Reason("unknown", f"sifman has not read the GPU code of {component}", code="gpu-code-unknown")


def code_present(component: Component, gpu: GpuDevice) -> Reason:
    """Return the reason for a component that has machine code for a GPU in nearly all of its parts."""
    return Reason("ok", f"{component} has code for {gpu}", code="code-ok")


def code_partly_missing(component: Component, gpu: GpuDevice, *, usable_parts: int) -> Reason:
    """Return the reason for a component of which only some parts run on a GPU."""
    text = f"only {usable_parts} of the {component.part_count} parts of {component} have code for {gpu}"
    return Reason("warn", text, doubt="other", code="code-partly-missing")


def about_code_of(component: Component, reason: Reason) -> Reason:
    """Return a reason about the code that a component brings. It is no failure if the component can do without."""
    if reason.level != "fail" or not component.compiles_at_run_time:
        return reason
    return replace(reason.softened(), text=f"{reason.text}, so only what it compiles at run time can work")


def for_each_gpu(gpus: Sequence[GpuDevice], check: Callable[[GpuDevice], Iterable[Reason]]) -> list[Reason]:
    """Return the reasons about a node's GPUs, any one of which may serve."""
    if not gpus:
        return [Reason("unknown", "the GPU is not known", code="gpu-unknown")]
    return _while_one_serves(map(check, gpus))


def for_each_component(components: Sequence[Component], check: Callable[[Component], Iterable[Reason]]) -> list[Reason]:
    """Return the reasons about an image's components. If one is installed several times, any copy may serve."""
    return [
        reason
        for name in dict.fromkeys(component.name for component in components)
        for reason in _while_one_serves(check(component) for component in components if component.name == name)
    ]


def _while_one_serves(alternatives: Iterable[Iterable[Reason]]) -> list[Reason]:
    """Return the reasons about all the alternatives. While one of them serves, the others' failures are warnings."""
    reasons_by_alternative = [list(reasons) for reasons in alternatives]
    all_reasons = [reason for reasons in reasons_by_alternative for reason in reasons]
    if any(all(reason.level != "fail" for reason in reasons) for reasons in reasons_by_alternative):
        return [reason.softened() for reason in all_reasons]
    return all_reasons
