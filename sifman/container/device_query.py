"""The device query, on the host or inside an image."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import Progress
from sifman.base.programs import CommandResult, find_program, run_command
from sifman.base.settings import load_settings
from sifman.base.text import excerpt, format_count
from sifman.container.prepare import ExecOptions, Launch, prepare
from sifman.gpu import local, probe, smi
from sifman.gpu.grant import VISIBLE, has_driver, is_granted, scheduler_of
from sifman.gpu.node_info import listed_devices, select
from sifman.gpu.report import (
    FRAMEWORKS,
    DeviceReport,
    Problem,
    QueriedGpu,
    add_devices,
    add_framework,
    findings,
    installed_frameworks,
)
from sifman.images.session import Session
from sifman.launch.plan import ExecRequest
from sifman.launch.trial import run_in_container

QUERY_SECONDS = 120
FRAMEWORK_SECONDS = 600
"""A first import from a shared file system, and a PTX compilation, can each take minutes."""
_PYTHONS = ("python", "python3", "python2")

_Start = Callable[[Sequence[str], float, bytes], CommandResult]


def query_host() -> DeviceReport:
    _require_grant()
    answer = _probe(
        lambda argv, seconds, script: run_command(argv, seconds, env=os.environ, input=script),
        [sys.executable, "-I"],
        "devices",
    )
    if not has_driver(os.environ) and not findings(answer, "device"):
        raise _no_gpu()
    report = DeviceReport()
    add_devices(report, answer)
    return _completed(report, os.environ.get(VISIBLE))


def query_image(image: str, request: ExecRequest, options: ExecOptions, progress: Progress) -> DeviceReport:
    if not has_driver(os.environ):
        raise _no_gpu()
    if not options.gpu:
        _require_grant()
    launch = prepare(
        image,
        replace(request, command=["true"]),
        replace(options, check=False),
        Session.open(os.environ),
        progress=progress,
    )
    if not launch.gpus.wanted:
        raise SifmanError(f"the container gets no GPU: {launch.gpus.reason}", "--gpu", code="no-gpu")
    start, report = _starter(launch, request), DeviceReport()
    target = launch.target
    pythons = [name for name in _PYTHONS if request.entrypoint or not target.converted or target.which(name)]
    visible = request.env.get(VISIBLE, os.environ.get(VISIBLE))
    if not _query_with_python(report, start, pythons):
        _query_with_smi(report, start, visible)
    if report.problems and launch.verdict.level == "fail":
        logger.warning("%s", launch.verdict.reasons[0].text)
    elif launch.verdict.level == "fail":
        # The query uses the driver alone, so it passes where the image's own CUDA would not.
        report.problems.append(Problem(launch.verdict.reasons[0].text, "sifman tags REPO --fits"))
    return _completed(report, visible)


def _starter(launch: Launch, request: ExecRequest) -> _Start:
    def start(argv: Sequence[str], seconds: float, script: bytes) -> CommandResult:
        return run_in_container(launch.plan_for(replace(request, command=argv)), seconds, script)

    return start


def _probe(start: _Start, python: Sequence[str], task: str) -> CommandResult:
    seconds = FRAMEWORK_SECONDS if task in FRAMEWORKS else QUERY_SECONDS
    return start([*python, "-", task], seconds, Path(probe.__file__).read_bytes())


def _query_with_python(report: DeviceReport, start: _Start, pythons: Sequence[str]) -> bool:
    """An old image may have a Python 2 for its system, and its framework under another name."""
    queried = False
    for python in pythons:
        answer = _probe(start, [python], "frameworks" if queried else "devices")
        if findings(answer, "started") or (answer.status is None and not queried):
            add_devices(report, answer)
            queried = True
        if report.problems:
            report.unchecked += [FRAMEWORKS[name] for name in installed_frameworks(answer)]
            break
        for name in installed_frameworks(answer):
            logger.info("asking %s", FRAMEWORKS[name])
            add_framework(report, name, _probe(start, [python], name))
        if report.frameworks:
            break
    return queried


def _query_with_smi(report: DeviceReport, start: _Start, visible: str | None) -> None:
    def ask_inside(arguments: Sequence[str]) -> CommandResult:
        answer = start(["nvidia-smi", *arguments], smi.SECONDS + 20, b"")
        if answer.status in (126, 127, 255):
            raise SifmanError(
                f"neither a Python with ctypes nor nvidia-smi starts in the image: {excerpt(answer.complaint)}",
                "sifman gpus without an image, for the node alone",
                code="missing-in-image",
            )
        return answer

    found = smi.inventory(ask_inside)
    report.driver, report.cuda = found.driver, found.cuda
    report.gpus = [QueriedGpu.of(card) for card in select(found.cards, visible)]
    report.unchecked.append("whether libcuda loads and a kernel runs, because the image has no Python with ctypes")


def _completed(report: DeviceReport, visible: str | None) -> DeviceReport:
    report.driver = report.driver or local.from_kernel().driver
    if not report.driver and (program := find_program("nvidia-smi", os.environ)):
        try:
            report.driver = local.ask_smi(program, os.environ).driver
        except SifmanError as error:
            report.unchecked.append(f"the driver's version, because {error}")
    granted = listed_devices(visible or "")
    slices = any((gpu.uuid or "").startswith("MIG-") for gpu in report.gpus)
    if len(report.gpus) < len(granted) and slices:
        report.unchecked.append("the job's other MIG devices, because a process can use only one")
    elif len(report.gpus) < max(len(granted), 1) and not report.problems:
        named = f", and {VISIBLE} is '{excerpt(visible)}'" if visible is not None else ""
        report.problems.append(
            Problem(f"found {format_count(len(report.gpus), 'GPU')}{named}", f"check {VISIBLE} against nvidia-smi -L")
        )
    return report


def _require_grant() -> None:
    scheduler = scheduler_of(os.environ)
    if scheduler and not is_granted(os.environ) and load_settings(os.environ).gpu != "always":
        raise SifmanError(f"this {scheduler} job was granted no GPU", _how_to_get_one(), code="gpu-not-granted")


def _no_gpu() -> SifmanError:
    return SifmanError("there is no NVIDIA GPU on this node: it has no driver", _how_to_get_one(), code="no-gpu")


def _how_to_get_one() -> str:
    if find_program("condor_submit", os.environ) and not find_program("srun", os.environ):
        return "a job on a GPU node: condor_submit -interactive request_gpus=1"
    return "a job on a GPU node, such as srun --gres=gpu:1 --pty bash"
