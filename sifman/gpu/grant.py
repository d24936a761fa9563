"""Whether this node has an NVIDIA driver, and whether this job was granted GPUs. No program is started."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.programs import find_program

VISIBLE = "CUDA_VISIBLE_DEVICES"
KERNEL_DRIVER = Path("/proc/driver/nvidia")
ANOTHER_NODE = "another node, and tell your administrator"
SHORTFALL = "this job was granted GPUs but will get none"
_JOB_SIGNS = {
    "SLURM_JOB_ID": "Slurm",
    "_CONDOR_SCRATCH_DIR": "HTCondor",
    "_CONDOR_JOB_AD": "HTCondor",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
    "SGE_TASK_ID": "Grid Engine",
}
_DEVICE_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "_CONDOR_AssignedGPUs", "SGE_HGR_gpu")
_NO_DEVICES = ("", "-1", "NoDevFiles", "none", "void", "10000")


@dataclass(frozen=True)
class GpuChoice:
    wanted: bool
    reason: str
    note: str | None = None


def has_driver(environ: Mapping[str, str]) -> bool:
    return os.path.exists(KERNEL_DRIVER / "version") or bool(find_program("nvidia-smi", environ))


def scheduler_of(environ: Mapping[str, str]) -> str | None:
    """The scheduler whose job this process is in."""
    return next((name for variable, name in _JOB_SIGNS.items() if environ.get(variable)), None)


def is_granted(environ: Mapping[str, str]) -> bool:
    listed = any(environ.get(name, "") not in _NO_DEVICES for name in (VISIBLE, *_DEVICE_LISTS))
    return listed or environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0")


def choose_gpus(flag: bool | None, setting: str, driver: bool, environ: Mapping[str, str]) -> GpuChoice:
    scheduler = scheduler_of(environ)
    granted = bool(scheduler) and is_granted(environ)
    if flag is False:
        return GpuChoice(False, "--no-gpu was given")
    if flag and granted and not driver:
        raise SifmanError(f"{SHORTFALL}: this node has no NVIDIA driver", ANOTHER_NODE, code="gpu-shortfall")
    if flag:
        return GpuChoice(True, "--gpu was given", None if driver else "found no NVIDIA driver on this node")
    if not driver or setting == "never":
        reason = "the setting gpu is 'never'" if driver else "this node has no NVIDIA driver"
        return GpuChoice(False, reason, f"{SHORTFALL}: {reason}" if granted else None)
    if scheduler and not granted and setting != "always":
        reason = f"this {scheduler} job was granted no GPU"
        return GpuChoice(False, reason, f"{reason}, so the container gets none (--gpu overrides this)")
    return GpuChoice(True, "this node has an NVIDIA driver")


def require_within_grant(devices: str, environ: Mapping[str, str]) -> None:
    """A job may narrow its CUDA_VISIBLE_DEVICES for the container, but not widen it."""
    granted = environ.get(VISIBLE)
    if granted is None or not scheduler_of(environ) or devices in _NO_DEVICES:
        return
    if not set(re.findall(r"[^\s,]+", devices)) <= set(re.findall(r"[^\s,]+", granted)):
        raise SifmanError(
            f"{VISIBLE}={devices} names GPUs that this job was not granted; it has '{granted}'",
            "leave the variable out, or choose among the job's",
            code="gpu-not-granted",
        )
