"""Asking the schedulers, and lifting the holds of jobs that have ended.

A job cannot do that itself: it may be cancelled before it starts, or die with its node.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sifman.base.errors import SifmanError
from sifman.base.process_id import user_name
from sifman.base.programs import run_command, which
from sifman.base.text import excerpt
from sifman.store.store import StoredImage
from sifman.store.stores import Stores

_SECONDS = 120
_BRIEF_SECONDS = 5


def call(
    argv: Sequence[str], *, env: Mapping[str, str] | None = None, input: bytes = b"", seconds: float = _SECONDS
) -> str:
    if not which(argv[0]):
        raise SifmanError(f"there is no {argv[0]} on PATH", "a login node of the cluster, or --scheduler")
    answer = run_command(argv, seconds, env=env, input=input)
    if answer.status != 0:
        said = " ".join(re.sub(rf"(?m)^{argv[0]}: (error: )?", "", answer.err).split()) or answer.complaint
        raise SifmanError(f"{argv[0]} failed: {excerpt(said, 400)}")
    return answer.out


def is_unknown_job(error: SifmanError) -> bool:
    return "Invalid job id" in str(error)


def slurm_cluster() -> str | None:
    return _slurm_settings().get("ClusterName")


def hold_for_job(image: StoredImage, holder: str, scheduler: str, number: str) -> None:
    image.store.holds.add(image.record.digest, holder, f"job {number}", f"{scheduler} {_queue(scheduler)} {number}")


def release_ended_jobs(stores: Stores, ended: str | None = None) -> None:
    """Whatever cannot be found out, as on another cluster that shares the store, leaves a hold in place."""
    listings: dict[str, set[str] | None] = {}
    for store in (store for store in stores.all if store not in stores.sites):
        for file, hold in (item for holds in store.holds.all().items() for item in holds[1].items() if item[1].job):
            scheduler, queue, number = [*hold.job.split(" "), "", ""][:3]
            is_own = hold.owner == user_name()
            if queue != _queue(scheduler) or not (is_own or _shows_all_jobs(scheduler)):
                continue
            if scheduler not in listings:
                listings[scheduler] = _queued(scheduler)
            queued = listings[scheduler]
            if (is_own and number == ended) or (queued is not None and number not in queued):
                with suppress(SifmanError):
                    store.disk.remove(file)


def _queue(scheduler: str) -> str:
    return (slurm_cluster() or "?") if scheduler == "slurm" else os.uname().nodename


def _shows_all_jobs(scheduler: str) -> bool:
    return scheduler != "slurm" or "jobs" not in _slurm_settings().get("PrivateData", "jobs")


def _queued(scheduler: str) -> set[str] | None:
    # Variables such as SQUEUE_USERS would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    slurm, htcondor = ["squeue", "--all", "--noheader", "--format=%F"], ["condor_q", "-allusers", "-af", "ClusterId"]
    with suppress(SifmanError):
        return set(call(slurm if scheduler == "slurm" else htcondor, env=env, seconds=_BRIEF_SECONDS).split())
    return None


@functools.cache
def _slurm_settings() -> Mapping[str, str]:
    with suppress(SifmanError):
        return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", call(["scontrol", "show", "config"], seconds=_BRIEF_SECONDS)))
    return {}
