"""The device query for AMD: the job's GPUs in the kernel's topology, and whether their devices can be opened."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sifman.base.programs import CommandResult
from sifman.base.text import excerpt
from sifman.gpu.amd import topology
from sifman.gpu.grant import ANOTHER_NODE
from sifman.gpu.report import DeviceReport, Problem, QueriedGpu

_TRY_DEVICES = """
for device; do
    if [ ! -e "$device" ]; then echo "@missing $device"
    elif ! (exec 3<>"$device") 2>/dev/null; then echo "@closed $device"
    fi
done
echo @finished
"""


def query_devices(
    environ: Mapping[str, str], requested: Mapping[str, str], run: Callable[[Sequence[str]], CommandResult]
) -> DeviceReport:
    """Return a report on the GPUs that a program gets. `run` starts it, with the `requested` variables set."""
    variables = {**topology.without_double_filter(environ), **requested}
    gpus = topology.visible_gpus(topology.read_topology().gpus, variables)
    report = DeviceReport(
        driver=topology.driver_version(),
        gpus=[replace(QueriedGpu.of(gpu.device), multiprocessors=gpu.compute_units) for gpu in gpus],
        unchecked=["whether a kernel of sifman's own runs, because it has one only for NVIDIA's GPUs"],
    )
    if len(gpus) < max(1, topology.count_named(variables)):
        filters = topology.filters_in(variables)
        lists = ", ".join(f"{name} is '{excerpt(value)}'" for name, value in variables.items() if value in filters)
        cause = f"found {len(gpus)} of AMD's GPUs" + (f", and {lists}" if lists else "")
        report.problems.append(Problem(cause, f"check {topology.FIRST_FILTER}, and that the job asked for GPUs"))

    lines = run(["/bin/sh", "-c", _TRY_DEVICES, "sh", *topology.devices_of(gpus)]).out.splitlines()
    for state, _, device in (line.partition(" ") for line in lines):
        if state == "@missing":
            report.problems.append(Problem(f"{device} is missing", ANOTHER_NODE))
        elif state == "@closed":
            report.problems.append(Problem(f"{device} is closed to you", topology.CLOSED_DEVICE_REMEDY))
    if "@finished" not in lines:
        report.unchecked.append("whether the devices can be opened, because /bin/sh did not start")
    return report
