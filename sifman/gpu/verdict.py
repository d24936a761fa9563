"""Whether an image runs on a machine. These functions decide; they look at nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sifman.base.text import format_list
from sifman.gpu.node_info import GpuDevice, NodeInfo
from sifman.gpu.requirements import Kernels, Requirements
from sifman.gpu.tables import Version, dotted, reaches, tables, version

Level = Literal["ok", "unknown", "warn", "fail"]
LEVELS: Sequence[Level] = ("ok", "unknown", "warn", "fail")


@dataclass(frozen=True)
class Reason:
    level: Level
    text: str
    doubt: Literal["too new", "other"] | None = None
    """Why the image may not run. None if it runs as far as this reason goes, perhaps with limits."""
    compat: bool = False
    """Whether the forward-compatibility libraries are its only chance."""


@dataclass(frozen=True)
class CheckResult:
    reasons: Sequence[Reason]
    """The reasons for the verdict, with the most serious one first."""

    @classmethod
    def of(cls, reasons: Iterable[Reason]) -> CheckResult:
        return cls(sorted(dict.fromkeys(reasons), key=lambda reason: -LEVELS.index(reason.level)))

    @property
    def level(self) -> Level:
        return self.reasons[0].level

    @property
    def runs(self) -> bool:
        return not any(reason.doubt for reason in self.reasons)

    @property
    def too_new(self) -> bool:
        return any(reason.doubt == "too new" for reason in self.reasons)

    @property
    def needs_compat(self) -> bool:
        return any(reason.compat for reason in self.reasons)


def check_compatibility(needs: Requirements, machine: NodeInfo) -> CheckResult:
    return CheckResult.of([*_processor(needs, machine), *_gpus(needs, machine)])


def capability_range(needs: Requirements) -> tuple[Version, Version]:
    """The oldest GPU that runs it, and the first that is too new for it. Either is empty if nothing is certain."""
    if not needs.cuda or needs.hint:
        return needs.min_capability, ()
    known = list(tables().capabilities)
    serving = [item for item in known if not any(reason.doubt for reason in _card(needs, GpuDevice("", dotted(item))))]
    if not serving:
        return needs.min_capability, ()
    return serving[0], next((item for item in known if item > serving[-1]), ())


def _processor(needs: Requirements, machine: NodeInfo) -> Iterator[Reason]:
    if needs.architecture not in (None, machine.architecture):
        yield Reason("fail", f"it is built for {needs.architecture}, and the node is {machine.architecture}", "other")
    if needs.cpu_vendors:
        only = f"it runs only on CPUs of {format_list(needs.cpu_vendors)}"
        if not machine.cpu_vendor:
            yield Reason("unknown", f"{only}, and the node's CPU is not known")
        elif machine.cpu_vendor in needs.cpu_vendors:
            yield Reason("ok", f"{only}, which the node has")
        else:
            yield Reason("fail", f"{only}, and the node's is {machine.cpu_vendor}", "other")
    if needs.cpu_flags and machine.cpu_flags is None:
        yield Reason("unknown", f"it needs a CPU with {format_list(needs.cpu_flags)}, and the node's is not known")
    elif lacking := [flag for flag in needs.cpu_flags if flag not in (machine.cpu_flags or ())]:
        yield Reason("fail", f"it needs a CPU with {format_list(lacking)}, which the node's lacks", "too new")


def _gpus(needs: Requirements, machine: NodeInfo) -> Iterator[Reason]:
    if not needs.cuda:
        if needs.cpu_only:
            yield Reason("ok", "it is built for the CPU, and uses no GPU")
        else:
            yield Reason("unknown", "it does not say which CUDA it holds, if any", "other")
        if machine.cards and all(() < card.generation < needs.min_capability for card in machine.cards):
            yield _too_old(needs, machine.cards[0])
        return
    if machine.driver == "":
        yield Reason("warn", f"it is built for CUDA {dotted(needs.cuda)}, and the node has no NVIDIA GPU")
        return
    reasons = [_driver(needs, machine)]
    each = [list(_card(needs, card)) for card in machine.cards] or [[Reason("unknown", "the GPU is not known")]]
    some_card_serves = any(all(reason.level != "fail" for reason in card) for card in each)
    reasons += [softened(reason) if some_card_serves else reason for card in each for reason in card]
    if needs.hint:
        yield Reason("unknown", f"it does not say which CUDA it holds; {needs.hint} suggests {dotted(needs.cuda)}")
    yield from (replace(softened(reason), compat=False) if needs.hint else reason for reason in reasons)


def softened(reason: Reason) -> Reason:
    return replace(reason, level="warn") if reason.level == "fail" else reason


def _driver(needs: Requirements, machine: NodeInfo) -> Reason:
    cuda, driver, known = needs.cuda, machine.driver, tables()
    name = f"CUDA {dotted(cuda)}"
    own = next((floor for toolkit, floor in known.drivers.items() if toolkit >= cuda), None)
    least = known.minor.get(cuda[0])
    if own and (not least or reaches(least, own)):
        least = own
    if not driver:
        wanted = f"{name} needs driver {least} or newer" if least else f"it holds {name}"
        return Reason("unknown", f"{wanted}, and the driver is not known", "other")
    if any(reaches(driver, floor) for floor in (own, needs.own_driver) if floor) or version(machine.cuda or "") >= cuda:
        return Reason("ok", f"driver {driver} runs {name}")
    if not least or cuda < min(known.drivers):
        return Reason("unknown", f"{name} is not in sifman's tables, so driver {driver} may be too old", "too new")
    if reaches(driver, least):
        return Reason(
            "warn",
            f"driver {driver} runs {name} through minor-version compatibility: "
            "without PTX compilation or the features of newer drivers",
        )
    return _forward(needs, driver, machine.cards, f"{name} needs driver {least} or newer, and the node has {driver}")


def _forward(needs: Requirements, driver: str, cards: Sequence[GpuDevice], shortfall: str) -> Reason:
    cuda, branch = needs.cuda, version(driver)[0]
    packages = {toolkit: branches for toolkit, branches in tables().forward.items() if toolkit[0] == cuda[0]}
    ever = [accepted for branches in packages.values() for accepted in branches]
    takes = {card.takes_forward_libraries for card in cards}
    if not ever or branch < min(ever):
        return Reason("fail", shortfall, "too new")
    if takes == {False}:
        return Reason("fail", f"{shortfall}; forward compatibility does not work on {cards[0].name}", "too new")
    if needs.has_compat is False:
        return Reason("fail", f"{shortfall}; it has no forward-compatibility libraries in use", "too new")
    # A newer package drops old branches, and never adds one that is older than this package.
    supported = any(branch in branches for toolkit, branches in packages.items() if toolkit >= cuda)
    doubts = [
        *["the image may lack them"] * (not needs.has_compat),
        *["they work only on data-centre GPUs and a few others"] * (takes != {True}),
        *[f"NVIDIA does not support them on branch {branch}"] * (not supported),
    ]
    if doubts:
        text = f"{shortfall}; forward-compatibility libraries may bridge that, but {', and '.join(doubts)}"
        return Reason("warn", text, "too new", compat=bool(needs.has_compat))
    return Reason("warn", f"{shortfall}; it runs with its forward-compatibility libraries", compat=True)


def _card(needs: Requirements, card: GpuDevice) -> Iterator[Reason]:
    capability = card.generation
    if not capability:
        yield Reason("unknown", f"the compute capability of {card} is not in sifman's tables")
        return
    yield _toolkit(needs.cuda, card)
    if capability < needs.min_capability:
        yield _too_old(needs, card)
    elif capability < needs.tested_capability:
        yield Reason("warn", f"its makers support capability {dotted(needs.tested_capability)} and newer, not {card}")
    if needs.kernels:
        yield from _framework(needs.kernels, card)


def _too_old(needs: Requirements, card: GpuDevice) -> Reason:
    return Reason("fail", f"it needs capability {dotted(needs.min_capability)} or newer, not {card}", "too new")


def _toolkit(cuda: Version, card: GpuDevice) -> Reason:
    name, capability, known = f"CUDA {dotted(cuda)}", card.generation, tables()
    last = known.capabilities.get(capability, ((), None))[1]
    if (last and cuda > last) or capability < min(known.capabilities):
        until = f"; {dotted(last)} was the last that did" if last else ""
        return Reason("fail", f"{name} does not support {card}{until}", "too new")
    # Code for one capability runs on the later ones of its major.
    served = any(
        other[0] == capability[0] and other <= capability and first <= cuda
        for other, (first, _) in known.capabilities.items()
    )
    is_new = cuda[0] > max(known.drivers)[0] or (not served and cuda > max(known.drivers))
    if is_new or (served and capability not in known.capabilities):
        return Reason("unknown", f"sifman's tables do not say whether {name} supports {card}")
    if served:
        return Reason("ok", f"{name} supports {card}")
    return Reason("warn", f"{name} is older than {card}: only PTX code runs, and its libraries may fail", "other")


def _framework(kernels: Kernels, card: GpuDevice) -> Iterator[Reason]:
    capability = card.generation
    compiled = [(version(target), target) for target in kernels.targets]
    if any(
        number == capability or ("a" not in target and number[0] == capability[0] and number < capability)
        for number, target in compiled
    ):
        return
    text = f"its PyTorch is compiled for {' '.join(kernels.targets)}, not for {card}"
    doubt: Literal["too new", "other"] = "too new" if capability < max(compiled)[0] else "other"
    if not kernels.certain:
        yield Reason("warn", f"{text}, if its TORCH_CUDA_ARCH_LIST is still true")
    elif any(target == f"{dotted(number)}+PTX" and number < capability for number, target in compiled):
        yield Reason("warn", f"{text}: only PTX code runs, after a slow first start", doubt)
    else:
        yield Reason("fail", text, doubt)
