"""How many threads this process should keep busy."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sifman.base.log import ignoring, logger

_GRANT_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
_ON_A_SHARED_NODE = 4
"""Outside a job, the node is probably a login node that many people share."""
_MOST = 16
"""Beyond this the network or the disk is the limit."""


def usable_cpus(asked: int | None, environ: Mapping[str, str], root: Path = Path("/")) -> int:
    """Return the number that the user has `asked` for, or else as many CPUs as the job and the node allow.

    `root` is the folder that holds /proc and /sys.
    """
    if asked:
        return asked
    granted = _granted_cpus(environ)
    affinity = len(os.sched_getaffinity(0))
    quotas = _cgroup_quotas(root)
    usable = min(granted or _ON_A_SHARED_NODE, affinity, _MOST, *quotas)
    logger.debug("using %d CPUs; granted: %s, affinity: %d, cgroup quotas: %s", usable, granted, affinity, quotas)
    return usable


def _granted_cpus(environ: Mapping[str, str]) -> int | None:
    """Return the number of CPUs that a scheduler has granted, or None outside a job."""
    variables = list(_GRANT_VARIABLES)
    if "_CONDOR_SCRATCH_DIR" in environ:
        variables.append("OMP_NUM_THREADS")
    for variable in variables:
        if re.fullmatch("[1-9][0-9]{0,4}", environ.get(variable, "")):
            return int(environ[variable])
    return None


def _cgroup_quotas(root: Path) -> list[int]:
    """Return the CPU quotas of this process's control group and of those above it, in cgroups v1 and v2."""
    memberships = ""
    with ignoring(OSError):
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes())
    quotas = []
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)$", memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with suppress(OSError, ValueError):  # a group without a quota has no such file, or "max" in it
                quota, period = (int(word) for file in files for word in (folder / file).read_bytes().split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas
