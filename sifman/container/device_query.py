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
from sifman.container.whole_nodes import job_has_whole_node
from sifman.gpu import probe
from sifman.gpu.amd import query as amd
from sifman.gpu.grant import VISIBLE_DEVICES, is_granted, scheduler_of
from sifman.gpu.local import local_vendor
from sifman.gpu.node_info import parse_visible_devices, visible_devices
from sifman.gpu.nvidia import driver, smi
from sifman.gpu.reasons import CheckResult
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
from sifman.gpu.software import AMD, GpuSoftware
from sifman.images.session import Session
from sifman.launch.request import ExecRequest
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
    vendor = local_vendor(session.environ)
    if vendor and vendor.name == AMD:
        return amd.query_devices(session.environ, {}, lambda argv: run_on_host(argv, QUERY_SECONDS, b""))
    result = _run_probe(run_on_host, [sys.executable, "-I"], "devices")
    if not vendor and not read_messages(result, "device"):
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
    vendor = local_vendor(session.environ)
    if not vendor:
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
    software = launch.source.facts.with_recorded_software(session).software or GpuSoftware()
    if vendor.name == AMD:
        requested = launch.source.defaults.under(request).env
        report = amd.query_devices(session.environ, requested, lambda argv: run_in_image(argv, QUERY_SECONDS, b""))
        _query_frameworks(report, run_in_image, pythons, software)
    else:
        visible = request.env.get(VISIBLE_DEVICES, session.environ.get(VISIBLE_DEVICES))
        report = _query_nvidia(run_in_image, pythons, visible, software)
        _add_driver_version(report, session.environ)
        _compare_with_grant(report, visible)
    _add_verdict(report, launch.verdict)
    return report


def _run_probe(run: _RunProgram, python: Sequence[str], task: str) -> CommandResult:
    seconds = FRAMEWORK_SECONDS if task in FRAMEWORKS else QUERY_SECONDS
    result = run([*python, "-", task], seconds, Path(probe.__file__).read_bytes())
    logger.debug("the query for %s under %s ended with status %s", task, python[0], result.status)
    return result


def _query_nvidia(run: _RunProgram, pythons: Sequence[str], visible: str | None, software: GpuSoftware) -> DeviceReport:
    """Query the devices with the first of the Pythons that can, or else with nvidia-smi, and then the frameworks."""
    report = DeviceReport()
    for position, python in enumerate(pythons):
        result = _run_probe(run, [python], "devices")
        has_hung = result.status is None
        if has_hung or read_messages(result, "started"):
            add_devices(report, result)
            _query_frameworks(report, run, pythons[position:], software, first_answer=result)
            return report
    logger.debug("none of the Pythons %s could run the query, so nvidia-smi is asked", pythons)
    _query_with_smi(report, run, visible)
    return report


def _query_frameworks(
    report: DeviceReport,
    run: _RunProgram,
    pythons: Sequence[str],
    software: GpuSoftware,
    first_answer: CommandResult | None = None,
) -> None:
    """Ask each framework for its GPUs. `first_answer` is what the first Python has said of its frameworks already.

    An old image may have a Python 2 for its system, and its framework under another name. So the Pythons are tried
    until one has a framework.
    """
    for position, python in enumerate(pythons):
        answer = first_answer if first_answer and position == 0 else _run_probe(run, [python], "frameworks")
        modules = installed_frameworks(answer)
        if report.problems:
            report.unchecked += [FRAMEWORKS[module] for module in modules]
            return
        for module in modules:
            logger.info("asking %s", FRAMEWORKS[module])
            builds = [framework for framework in software.frameworks if framework.name == FRAMEWORKS[module]]
            is_for_cpu = bool(builds) and not any(build.vendor for build in builds)
            add_framework(report, module, _run_probe(run, [python], module), is_for_cpu=is_for_cpu)
        if modules:
            return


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
    report.driver = report.driver or driver.kernel_inventory().driver
    if not report.driver and (program := find_program("nvidia-smi", environ)):
        try:
            report.driver = driver.smi_inventory(program, environ).driver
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
    environ, scheduler = session.environ, scheduler_of(session.environ)
    if scheduler and not (is_granted(environ) or session.settings.gpu == "always" or job_has_whole_node(environ)):
        raise SifmanError(
            f"this {scheduler} job was granted no GPU",
            _how_to_get_a_gpu(session.environ),
            code="gpu-not-granted",
        )


def _no_gpu(environ: Mapping[str, str]) -> SifmanError:
    return SifmanError(
        "there is no GPU on this node: it has no driver of NVIDIA's or AMD's",
        _how_to_get_a_gpu(environ),
        code="no-gpu",
    )


def _how_to_get_a_gpu(environ: Mapping[str, str]) -> str:
    if find_program("condor_submit", environ) and not find_program("srun", environ):
        return "a job on a GPU node: condor_submit -interactive request_gpus=1"
    return "a job on a GPU node, such as srun --gres=gpu:1 --pty bash"
