"""Whether this job's cluster gives each job whole nodes, and so grants no GPUs although a job may use them all."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress

from sifman.base.errors import SifmanError
from sifman.base.files import write_json
from sifman.base.folders import cache_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.store.layout import readable_name

_CACHE_SECONDS = 3600
"""Each rank of each job would ask otherwise, and a controller serves the whole cluster."""


def job_has_whole_node(environ: Mapping[str, str]) -> bool:
    """Return whether this process runs on a node of a Slurm job, in a cluster that has no GPU resource."""
    if not environ.get("SLURMD_NODENAME"):  # the shell of salloc is in a job too, but on the login node
        return False
    cache = cache_folder(environ) / "clusters" / f"{readable_name(environ.get('SLURM_CLUSTER_NAME', ''))}.json"
    with ignoring(OSError, SifmanError), suppress(FileNotFoundError):
        if time.time() - cache.stat().st_mtime < _CACHE_SECONDS:
            return JsonObject.parse(cache.read_bytes(), str(cache)).get("whole_nodes", bool)

    from sifman.scheduler.slurm import Slurm  # noqa: PLC0415  (hardly any start gets here)

    answer = Slurm(environ).lacks_gpu_resource()
    if answer is not None:
        with ignoring(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            write_json(cache, {"whole_nodes": answer})
    return bool(answer)
