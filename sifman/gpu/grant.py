"""Whether this job was granted GPUs, and so whether a container gets them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.log import logger

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
ANOTHER_NODE = "another node, and tell your administrator"
"""The remedy for a fault of the node, which a user cannot mend."""

NO_DRIVER = "no NVIDIA driver and no AMD GPU"
_NONE_OF_THE_GRANT = "this job was granted GPUs but will get none"
_SCHEDULER_BY_JOB_VARIABLE = {
    "SLURM_JOB_ID": "Slurm",
    "_CONDOR_SCRATCH_DIR": "HTCondor",
    "_CONDOR_JOB_AD": "HTCondor",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
    "SGE_TASK_ID": "Grid Engine",
}
_GRANT_VARIABLES = (
    *(VISIBLE_DEVICES, "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "_CONDOR_AssignedGPUs", "SGE_HGR_gpu"),
)
NO_DEVICES = ("", "-1", "NoDevFiles", "none", "void", "10000")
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


def scheduler_of(environ: Mapping[str, str]) -> str | None:
    """Return the name of the scheduler whose job this process is in, or None outside a job."""
    return next((name for variable, name in _SCHEDULER_BY_JOB_VARIABLE.items() if environ.get(variable)), None)


def is_granted(environ: Mapping[str, str]) -> bool:
    """Return whether the job's variables list or count at least one GPU."""
    if any(environ.get(variable, "") not in NO_DEVICES for variable in _GRANT_VARIABLES):
        return True
    return environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0")


def choose_gpus(
    flag: bool | None,
    setting: str,
    presence: str | None,
    environ: Mapping[str, str],
    gives_whole_nodes: Callable[[], bool],
) -> GpuChoice:
    """Return whether a container gets the GPUs.

    `flag` is --gpu or --no-gpu, and `setting` is the setting `gpu`. `presence` is that field of the node's vendor, or
    None if the node has no GPUs. `gives_whole_nodes` asks the scheduler whether it leaves the GPUs to each node's job.
    """
    scheduler = scheduler_of(environ)
    granted = bool(scheduler) and is_granted(environ)
    logger.debug(
        "choosing GPUs: flag %s, setting %s, the node has %s, scheduler %s, granted %s",
        flag,
        setting,
        presence or NO_DRIVER,
        scheduler,
        granted,
    )
    if flag is False:
        return GpuChoice(wanted=False, reason="--no-gpu was given")
    if flag and granted and not presence:
        raise GpuShortfallError.total(f"this node has {NO_DRIVER}", ANOTHER_NODE)
    if flag:
        note = None if presence else f"found {NO_DRIVER} on this node"
        return GpuChoice(wanted=True, reason="--gpu was given", note=note)
    if not presence or setting == "never":
        reason = "the setting gpu is 'never'" if presence else f"this node has {NO_DRIVER}"
        note = f"{_NONE_OF_THE_GRANT}: {reason}" if granted else None
        return GpuChoice(wanted=False, reason=reason, note=note)
    if scheduler and not granted and setting != "always":
        if gives_whole_nodes():
            return GpuChoice(wanted=True, reason=f"{scheduler} has no GPU resource, so a job has all those of its node")
        reason = f"this {scheduler} job was granted no GPU"
        note = f'{reason}, so the container gets none (--gpu overrides this, as does the setting gpu = "always")'
        return GpuChoice(wanted=False, reason=reason, note=note)
    return GpuChoice(wanted=True, reason=f"this node has {presence}")


def not_granted(assignment: str, granted: str) -> SifmanError:
    """Return the error for a variable, given as NAME=VALUE, that would give a container another job's GPUs."""
    return SifmanError(
        f"{assignment} names GPUs that this job was not granted; it has {granted}",
        "leave the variable out, or choose among the job's",
        code="gpu-not-granted",
    )
