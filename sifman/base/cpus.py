"""How many threads this process should keep busy."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sifman.base.log import ignoring

_GRANTS = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
_ON_A_SHARED_NODE = 4
_MOST = 16
"""Beyond this the network or the disk is the limit."""


def usable_cpus(asked: int | None, environ: Mapping[str, str], root: Path = Path("/")) -> int:
    """Outside a job, the node is probably a login node that many people share."""
    if asked:
        return asked
    names = (*_GRANTS, "OMP_NUM_THREADS") if "_CONDOR_SCRATCH_DIR" in environ else _GRANTS
    grants = (int(text) for name in names if re.fullmatch("[1-9][0-9]{0,4}", text := environ.get(name, "")))
    return min(next(grants, _ON_A_SHARED_NODE), len(os.sched_getaffinity(0)), _MOST, *_quotas(root))


def _quotas(root: Path) -> Iterator[int]:
    """Of this process's control group and those above it, in both versions."""
    with ignoring(OSError):
        for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)$", (root / "proc/self/cgroup").read_text()):
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for group in (Path(path), *Path(path).parents):
                with ignoring(OSError, ValueError):
                    folder = root / "sys/fs/cgroup" / controllers / group
                    quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                    if quota > 0:
                        yield math.ceil(quota / period)
