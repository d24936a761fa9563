"""Whether this node has an NVIDIA driver, and whether this job was granted GPUs. No program is started."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.programs import find_program

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
KERNEL_DRIVER = Path("/proc/driver/nvidia")
ANOTHER_NODE = "another node, and tell your administrator"
"""The remedy for a fault of the node, which a user cannot mend."""

_NONE_OF_THE_GRANT = "this job was granted GPUs but will get none"
_SCHEDULER_BY_JOB_VARIABLE = {
    "SLURM_JOB_ID": "Slurm",
    "_CONDOR_SCRATCH_DIR": "HTCondor",
    "_CONDOR_JOB_AD": "HTCondor",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
    "SGE_TASK_ID": "Grid Engine",
}
_GRANT_VARIABLES = (VISIBLE_DEVICES, "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "_CONDOR_AssignedGPUs", "SGE_HGR_gpu")
_NO_DEVICES = ("", "-1", "NoDevFiles", "none", "void", "10000")
"""The ways in which schedulers and users spell an empty list of GPUs."""


class GpuShortfallError(SifmanError):
    """A container would get fewer GPUs than its job was granted.

    `cause` says what is wrong with the node. It makes sense without the message, and outside a job too.
    """

    code = "gpu-shortfall"

    def __init__(self, message: str, hint: str | None = None, *, cause: str | None = None) -> None:
        super().__init__(message, hint)
        self.cause = cause or message

    @classmethod
    def total(cls, cause: str, hint: str) -> GpuShortfallError:
        """Return the error for a container that would get no GPU at all."""
        return cls(f"{_NONE_OF_THE_GRANT}: {cause}", hint, cause=cause)


@dataclass(frozen=True)
class GpuChoice:
    """Whether a container gets the node's GPUs, and why."""

    wanted: bool
    reason: str
    note: str | None = None
    """A warning for the user, if the choice may come as a surprise."""


def has_driver(environ: Mapping[str, str]) -> bool:
    """Return whether the kernel has NVIDIA's driver loaded, or nvidia-smi is on the PATH."""
    return os.path.exists(KERNEL_DRIVER / "version") or bool(find_program("nvidia-smi", environ))


def scheduler_of(environ: Mapping[str, str]) -> str | None:
    """Return the name of the scheduler whose job this process is in, or None outside a job."""
    return next((name for variable, name in _SCHEDULER_BY_JOB_VARIABLE.items() if environ.get(variable)), None)


def is_granted(environ: Mapping[str, str]) -> bool:
    """Return whether the job's variables list or count at least one GPU."""
    if any(environ.get(variable, "") not in _NO_DEVICES for variable in _GRANT_VARIABLES):
        return True
    return environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0")


def choose_gpus(flag: bool | None, setting: str, driver: bool, environ: Mapping[str, str]) -> GpuChoice:
    """Return whether a container gets the GPUs.

    `flag` is --gpu or --no-gpu, `setting` is the setting `gpu`, and `driver` is whether the node has one.
    """
    scheduler = scheduler_of(environ)
    granted = bool(scheduler) and is_granted(environ)
    logger.debug(
        "choosing GPUs: flag %s, setting %s, driver %s, scheduler %s, granted %s",
        flag,
        setting,
        driver,
        scheduler,
        granted,
    )
    if flag is False:
        return GpuChoice(wanted=False, reason="--no-gpu was given")
    if flag and granted and not driver:
        raise GpuShortfallError.total("this node has no NVIDIA driver", ANOTHER_NODE)
    if flag:
        note = None if driver else "found no NVIDIA driver on this node"
        return GpuChoice(wanted=True, reason="--gpu was given", note=note)
    if not driver or setting == "never":
        reason = "the setting gpu is 'never'" if driver else "this node has no NVIDIA driver"
        note = f"{_NONE_OF_THE_GRANT}: {reason}" if granted else None
        return GpuChoice(wanted=False, reason=reason, note=note)
    if scheduler and not granted and setting != "always":
        reason = f"this {scheduler} job was granted no GPU"
        note = f"{reason}, so the container gets none (--gpu overrides this)"
        return GpuChoice(wanted=False, reason=reason, note=note)
    return GpuChoice(wanted=True, reason="this node has an NVIDIA driver")


def require_within_grant(devices: str, environ: Mapping[str, str]) -> None:
    """Raise an error if `devices`, the container's CUDA_VISIBLE_DEVICES, names a GPU that the job's does not."""
    granted = environ.get(VISIBLE_DEVICES)
    if granted is None or not scheduler_of(environ) or devices in _NO_DEVICES:
        return
    if not _device_names(devices) <= _device_names(granted):
        raise SifmanError(
            f"{VISIBLE_DEVICES}={devices} names GPUs that this job was not granted; it has '{granted}'",
            "leave the variable out, or choose among the job's",
            code="gpu-not-granted",
        )


def _device_names(devices: str) -> set[str]:
    return set(re.findall(r"[^\s,]+", devices))
