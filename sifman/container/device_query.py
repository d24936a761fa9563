"""Running the device query, which is gpu/probe.py, on the host or inside an image."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import Progress
from sifman.base.programs import CommandResult, find_program, run_command
from sifman.base.text import excerpt, format_count
from sifman.container.prepare import ExecOptions, prepare
from sifman.gpu import local, probe, smi
from sifman.gpu.grant import VISIBLE_DEVICES, has_driver, is_granted, scheduler_of
from sifman.gpu.node_info import parse_visible_devices, visible_devices
from sifman.gpu.report import (
    FRAMEWORKS,
    DeviceReport,
    Problem,
    QueriedGpu,
    add_devices,
    add_framework,
    installed_frameworks,
    read_messages,
)
from sifman.gpu.verdict import CheckResult
from sifman.images.session import Session
from sifman.launch.plan import ExecRequest
from sifman.launch.trial import run_in_container

QUERY_SECONDS = 120
FRAMEWORK_SECONDS = 600
"""A first import from a shared file system, and a PTX compilation, can each take minutes."""
_CONTAINER_START_SECONDS = 20
_PYTHONS = ("python", "python3", "python2")
_STATUSES_OF_A_FAILED_START = (126, 127, 255)

_RunProgram = Callable[[Sequence[str], float, bytes], CommandResult]
"""Runs a command, on the host or in the image, with a time limit in seconds and with these bytes as its input."""


def query_host(session: Session) -> DeviceReport:
    """Return a report on the GPUs that this process may use, without starting a container."""

    def run_on_host(argv: Sequence[str], seconds: float, script: bytes) -> CommandResult:
        return run_command(argv, seconds, env=session.environ, input=script)

    _require_grant(session)
    result = _run_probe(run_on_host, [sys.executable, "-I"], "devices")
    if not has_driver(session.environ) and not read_messages(result, "device"):
        raise _no_gpu(session.environ)
    report = DeviceReport()
    add_devices(report, result)
    _add_driver_version(report, session.environ)
    _compare_with_grant(report, session.environ.get(VISIBLE_DEVICES))
    return report


def query_image(
    image: str,
    request: ExecRequest,
    options: ExecOptions,
    session: Session,
    progress: Progress,
) -> DeviceReport:
    """Return a report on the GPUs as IMAGE and its frameworks see them, when it is started as `run` would start it."""
    if not has_driver(session.environ):
        raise _no_gpu(session.environ)
    if not options.gpu:
        _require_grant(session)
    launch = prepare(
        image,
        replace(request, command=["true"]),
        replace(options, check=False),
        session,
        progress=progress,
    )
    if not launch.gpus.wanted:
        raise SifmanError(f"the container gets no GPU: {launch.gpus.reason}", "--gpu", code="no-gpu")

    def run_in_image(argv: Sequence[str], seconds: float, script: bytes) -> CommandResult:
        return run_in_container(launch.plan_for(replace(request, command=argv)), seconds, script)

    # An entrypoint may change PATH, and so may the start-up scripts of an image that sifman has not converted.
    is_path_known = launch.image.converted and not request.entrypoint
    pythons = [name for name in _PYTHONS if not is_path_known or launch.image.which(name)]
    visible = request.env.get(VISIBLE_DEVICES, session.environ.get(VISIBLE_DEVICES))
    report = DeviceReport()
    if not _query_with_python(report, run_in_image, pythons):
        logger.debug("none of the Pythons %s could run the query, so nvidia-smi is asked", pythons)
        _query_with_smi(report, run_in_image, visible)
    _add_verdict(report, launch.verdict)
    _add_driver_version(report, session.environ)
    _compare_with_grant(report, visible)
    return report


def _run_probe(run: _RunProgram, python: Sequence[str], task: str) -> CommandResult:
    seconds = FRAMEWORK_SECONDS if task in FRAMEWORKS else QUERY_SECONDS
    result = run([*python, "-", task], seconds, Path(probe.__file__).read_bytes())
    logger.debug("the query for %s under %s ended with status %s", task, python[0], result.status)
    return result


def _query_with_python(report: DeviceReport, run: _RunProgram, pythons: Sequence[str]) -> bool:
    """Query the devices and the frameworks, and return whether any of the Pythons could do so.

    An old image may have a Python 2 for its system, and its framework under another name. So the Pythons are tried
    until one has a framework.
    """
    has_queried_devices = False
    for python in pythons:
        result = _run_probe(run, [python], "frameworks" if has_queried_devices else "devices")
        has_hung = result.status is None
        if not has_queried_devices and (has_hung or read_messages(result, "started")):
            add_devices(report, result)
            has_queried_devices = True

        modules = installed_frameworks(result)
        if report.problems:
            report.unchecked += [FRAMEWORKS[module] for module in modules]
            break
        for module in modules:
            logger.info("asking %s", FRAMEWORKS[module])
            add_framework(report, module, _run_probe(run, [python], module))
        if report.frameworks:
            break
    return has_queried_devices


def _query_with_smi(report: DeviceReport, run: _RunProgram, visible: str | None) -> None:
    def run_smi(arguments: Sequence[str]) -> CommandResult:
        result = run(["nvidia-smi", *arguments], smi.TIMEOUT_SECONDS + _CONTAINER_START_SECONDS, b"")
        if result.status in _STATUSES_OF_A_FAILED_START:
            raise SifmanError(
                f"neither a Python with ctypes nor nvidia-smi starts in the image: {excerpt(result.last_message)}",
                "sifman gpus without an image, for the node alone",
                code="missing-in-image",
            )
        return result

    inventory = smi.take_inventory(run_smi)
    report.driver = inventory.driver
    report.cuda = inventory.cuda
    report.gpus = [QueriedGpu.of(gpu) for gpu in visible_devices(inventory.cards, visible)]
    report.unchecked.append("whether libcuda loads and a kernel runs, because the image has no Python with ctypes")


def _add_verdict(report: DeviceReport, verdict: CheckResult) -> None:
    """Report a verdict of "fail". The query uses the driver alone, so it can pass where the image's CUDA would not."""
    if verdict.level != "fail":
        return
    if report.problems:
        logger.warning("%s", verdict.reasons[0].text)
    else:
        report.problems.append(Problem(verdict.reasons[0].text, "sifman tags REPO --fits"))


def _add_driver_version(report: DeviceReport, environ: Mapping[str, str]) -> None:
    """Take the driver's version from the host, because libcuda tells only which CUDA it supports."""
    report.driver = report.driver or local.kernel_inventory().driver
    if not report.driver and (program := find_program("nvidia-smi", environ)):
        try:
            report.driver = local.smi_inventory(program, environ).driver
        except SifmanError as error:
            report.unchecked.append(f"the driver's version, because {error}")


def _compare_with_grant(report: DeviceReport, visible: str | None) -> None:
    """Report it if the query has seen no GPU, or fewer than `visible`, the value of CUDA_VISIBLE_DEVICES, names."""
    seen = len(report.gpus)
    granted = len(parse_visible_devices(visible or ""))
    has_mig_device = any((gpu.uuid or "").startswith("MIG-") for gpu in report.gpus)
    if seen < granted and has_mig_device:
        report.unchecked.append("the job's other MIG devices, because a process can use only one")
    elif seen < max(granted, 1) and not report.problems:
        cause = f"found {format_count(seen, 'GPU')}"
        if visible is not None:
            cause += f", and {VISIBLE_DEVICES} is '{excerpt(visible)}'"
        report.problems.append(Problem(cause, f"check {VISIBLE_DEVICES} against nvidia-smi -L"))


def _require_grant(session: Session) -> None:
    """Raise an error inside a job that was granted no GPU, because those of the node are other jobs'."""
    scheduler = scheduler_of(session.environ)
    if scheduler and not is_granted(session.environ) and session.settings.gpu != "always":
        raise SifmanError(
            f"this {scheduler} job was granted no GPU",
            _how_to_get_a_gpu(session.environ),
            code="gpu-not-granted",
        )


def _no_gpu(environ: Mapping[str, str]) -> SifmanError:
    return SifmanError(
        "there is no NVIDIA GPU on this node: it has no driver",
        _how_to_get_a_gpu(environ),
        code="no-gpu",
    )


def _how_to_get_a_gpu(environ: Mapping[str, str]) -> str:
    if find_program("condor_submit", environ) and not find_program("srun", environ):
        return "a job on a GPU node: condor_submit -interactive request_gpus=1"
    return "a job on a GPU node, such as srun --gres=gpu:1 --pty bash"
