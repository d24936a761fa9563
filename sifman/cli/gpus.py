"""`sifman gpus` and `sifman check`."""

from __future__ import annotations

from typing import Any

import click

from sifman.base.text import format_count
from sifman.cli import options, output, run_options
from sifman.cli.session import open_session
from sifman.container import check as checking
from sifman.container import device_query
from sifman.gpu.report import DeviceReport
from sifman.gpu.verdict import CheckResult


@click.command()
@click.argument("image", required=False)
@run_options.launch_options
@run_options.entrypoint
@options.as_json
def gpus(image: str | None, as_json: bool, **flags: Any) -> int:
    """Query the GPUs and run a kernel on each, here or in an image.

    An image's TensorFlow, PyTorch or JAX must see them too. The exit status is 1 if anything fails.

    \b
      srun --gres=gpu:2 sifman gpus nvcr.io/nvidia/tensorflow:21.12-tf2-py3
    """

    if image is None:
        report = device_query.query_host()
    else:
        report = device_query.query_image(image, *run_options.read(**flags), output.progress)
    if as_json:
        output.show_json({"ok": not report.problems, **vars(report)})
    else:
        _show(report)
    for item in report.unchecked:
        output.say(f"not checked: {item}")
    for problem in report.problems:
        output.fail(problem.cause, problem.remedy)
    return int(bool(report.problems))


@click.command()
@click.argument("image")
@options.node
@options.platform
@options.as_json
def check(image: str, as_json: bool, **node: Any) -> int:
    """Say whether an image will run, without downloading it.

    The verdict is ok, warn, fail or unknown. The exit status is 1 for fail.

    \b
      sifman check nvcr.io/nvidia/pytorch:24.10-py3
      sifman check pytorch:24.10-py3 --driver 535.104.05 --gpu A100
    """

    verdicts = checking.check(image, checking.NodeSelector(**node), open_session(node["platform"]))
    verdict = checking.overall(verdicts)
    if as_json:
        partitions = {label: verdict_fields(item) for label, item in verdicts.items() if label not in checking.NODES}
        output.show_json(verdict_fields(verdict) | ({"partitions": partitions} if partitions else {}))
    else:
        for label, item in verdicts.items():
            output.show_table([(f"{item.level}: {image} on {label}",)])
            output.show_table((f"  {reason.text}",) for reason in item.reasons)
        if not options.describes_node(node) and any("driver is not known" in item.text for item in verdict.reasons):
            output.say("sifman survey; or --driver and --gpu, to describe a GPU node", "try: ")
    return int(verdict.level == "fail")


def verdict_fields(verdict: CheckResult) -> dict[str, object]:
    return {"verdict": verdict.level, "reasons": [reason.text for reason in verdict.reasons]}


def _show(report: DeviceReport) -> None:
    facts = [("Driver", report.driver), ("CUDA", report.cuda and f"up to {report.cuda}"), ("Library", report.library)]
    for number, gpu in enumerate(report.gpus):
        size = f"{gpu.memory >> 20} MiB" if gpu.memory else None
        parts = (size, gpu.capability and f"capability {gpu.capability}")
        cores = format_count(gpu.multiprocessors, "multiprocessor") if gpu.multiprocessors else None
        kernel = {True: "a kernel ran and gave the right result", False: "the kernel failed", None: None}[gpu.kernel]
        facts += [(f"GPU {number}", gpu.name or "(no name)"), ("", ", ".join(filter(None, (*parts, cores))))]
        facts += [("", ", ".join(filter(None, (gpu.uuid, gpu.pci_bus_id and f"PCI {gpu.pci_bus_id}")))), ("", kernel)]
    for item in report.frameworks:
        seen = "failed" if item.gpus is None else f"sees {format_count(item.gpus, 'GPU')}"
        facts.append((item.name, f"{item.version or ''} {seen}".strip()))
    output.show_table((title, text) for title, text in facts if text)
