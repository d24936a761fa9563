"""`sifman gpus` and `sifman check`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import click

from sifman.base.text import format_count
from sifman.cli import options, output, run_options
from sifman.cli.session import open_session
from sifman.cli.syncing import sync_first
from sifman.container.check import check_image, overall_verdict, partition_verdicts
from sifman.container.device_query import query_host, query_image
from sifman.container.node_selector import NodeSelector
from sifman.container.start_check import with_start_reasons
from sifman.environments.check import facts_of_image_or_environment
from sifman.gpu.reasons import Basis, CheckResult
from sifman.gpu.report import DeviceReport, Framework, QueriedGpu

_MIB = 1 << 20
_BASES: Mapping[Basis, str] = {
    "description": "the image's variables and tag",
    "lock": "the lock file, until sifman sync installs it",
    "contents": "the image's contents",
}


@click.command()
@click.argument("image", required=False)
@run_options.launch_options
@run_options.entrypoint
@options.as_json
def gpus(image: str | None, as_json: bool, **launch_flags: Any) -> int:
    """Query the GPUs and run a kernel on each, here or in an image.

    An image's TensorFlow, PyTorch or JAX must see them too. The exit status is 1 if anything fails.

    \b
      srun --gres=gpu:2 sifman gpus nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """
    session = open_session()
    if image is None:
        report = query_host(session)
    else:
        request, exec_options = run_options.read(**launch_flags)
        sync_first(image, session)
        report = query_image(image, request, exec_options.under(session.settings), session, output.progress)

    if as_json:
        output.show_json({"ok": not report.problems, **vars(report)})
    else:
        _show_report(report)
    for subject in report.unchecked:
        output.say(f"not checked: {subject}")
    for problem in report.problems:
        output.fail(problem.cause, problem.remedy)
    return 1 if report.problems else 0


def _show_report(report: DeviceReport) -> None:
    """Print the report as a table, without the rows for which nothing is known."""
    rows = [
        ("Driver", report.driver),
        ("CUDA", f"up to {report.cuda}" if report.cuda else None),
        ("Library", report.library),
    ]
    for index, gpu in enumerate(report.gpus):
        rows.append((f"GPU {index}", gpu.name or "(no name)"))
        rows.extend(("", line) for line in _describe_gpu(gpu))
    rows.extend((framework.name, _describe_framework(framework)) for framework in report.frameworks)
    output.show_table((title, text) for title, text in rows if text)


def _describe_gpu(gpu: QueriedGpu) -> list[str]:
    """Return the lines under a GPU's name: its size, its identity, and how the kernel did."""
    size = [
        f"{gpu.memory // _MIB} MiB" if gpu.memory else None,
        f"capability {gpu.capability}" if gpu.capability and gpu.capability not in (gpu.name or "") else None,
        format_count(gpu.multiprocessors, "multiprocessor") if gpu.multiprocessors else None,
    ]
    identity = [gpu.uuid, f"PCI {gpu.pci_bus_id}" if gpu.pci_bus_id else None]
    lines = [", ".join(filter(None, size)), ", ".join(filter(None, identity))]
    if gpu.kernel is not None:
        lines.append("a kernel ran and gave the right result" if gpu.kernel else "the kernel failed")
    return lines


def _describe_framework(framework: Framework) -> str:
    outcome = "failed" if framework.gpus is None else f"sees {format_count(framework.gpus, 'GPU')}"
    return f"{framework.version} {outcome}" if framework.version else outcome


@click.command()
@click.argument("image")
@options.node
@options.platform
@run_options.presets
@options.as_json
def check(
    image: str,
    driver: str | None,
    gpu: str | None,
    cpu: str | None,
    partition: str | None,
    platform: str | None,
    presets: tuple[str, ...],
    as_json: bool,
) -> int:
    """Say whether an image will run, without downloading it.

    A stored image is judged by the frameworks and the GPU code in it, and any other by its variables and its tag.
    The verdict is ok, warn, fail or unknown. The exit status is 1 for fail.

    \b
      sifman check nvcr.io/nvidia/pytorch:24.10-py3
      sifman check pytorch:24.10-py3 --driver 535.104.05 --gpu A100
      sifman check --gpu MI250X --with mpi ./image.sif
    """
    selector = NodeSelector(driver=driver, gpu=gpu, cpu=cpu, partition=partition, platform=platform)
    session = open_session(platform)
    verdicts = check_image(functools.partial(facts_of_image_or_environment, image), selector, session)
    verdicts = with_start_reasons(verdicts, image, presets, selector, session)
    overall = overall_verdict(verdicts)
    if as_json:
        _show_verdicts_as_json(overall, verdicts)
    else:
        for label, verdict in verdicts.items():
            output.show_table([(f"{verdict.level}: {image} on {label}",)])
            output.show_table((f"  {reason.text}",) for reason in verdict.reasons)
        output.show_table([(f"This rests on {_BASES[overall.basis]}.",)])
        if overall.has_reason("driver-unknown") and not selector.describes_node:
            output.say("sifman survey; or --driver and --gpu, to describe a GPU node", "try: ")
    return 1 if overall.level == "fail" else 0


def verdict_fields(verdict: CheckResult) -> dict[str, object]:
    """Return the fields with which `check` and `tags` print a verdict as JSON."""
    return {"verdict": verdict.level, "reasons": [reason.text for reason in verdict.reasons], "basis": verdict.basis}


def _show_verdicts_as_json(overall: CheckResult, verdicts: Mapping[str, CheckResult]) -> None:
    fields = verdict_fields(overall)
    partitions = {label: verdict_fields(verdict) for label, verdict in partition_verdicts(verdicts).items()}
    if partitions:
        fields["partitions"] = partitions
    output.show_json(fields)
