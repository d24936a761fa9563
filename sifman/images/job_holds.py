"""Asking the schedulers, and lifting the holds of jobs that have ended.

A job cannot do that itself: it may be cancelled before it starts, or die with its node.
"""

from __future__ import annotations

import os

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.process_id import user_name
from sifman.images.session import Session
from sifman.scheduler.commands import BRIEF_SECONDS, call, slurm_cluster, slurm_settings
from sifman.store.store import StoredImage


def hold_for_job(image: StoredImage, holder: str, scheduler: str, number: str) -> None:
    image.store.holds.add(image.record.digest, holder, f"job {number}", f"{scheduler} {_queue(scheduler)} {number}")


def release_ended_jobs(session: Session, ended: str | None = None) -> None:
    """Whatever cannot be found out, as on another cluster that shares the store, leaves a hold in place."""
    listings: dict[str, set[str] | None] = {}
    for store in session.stores.own:
        for file, hold in (item for holds in store.holds.all().items() for item in holds[1].items() if item[1].job):
            scheduler, queue, number = [*hold.job.split(" "), "", ""][:3]
            is_own = hold.owner == user_name()
            if queue != _queue(scheduler) or not (is_own or _shows_all_jobs(scheduler)):
                continue
            if scheduler not in listings:
                listings[scheduler] = _queued(scheduler)
            queued = listings[scheduler]
            if (is_own and number == ended) or (queued is not None and number not in queued):
                with ignoring(SifmanError):
                    store.disk.remove(file)


def _queue(scheduler: str) -> str:
    return (slurm_cluster() or "?") if scheduler == "slurm" else os.uname().nodename


def _shows_all_jobs(scheduler: str) -> bool:
    return scheduler != "slurm" or "jobs" not in slurm_settings().get("PrivateData", "jobs")


def _queued(scheduler: str) -> set[str] | None:
    # Variables such as SQUEUE_USERS would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    slurm, htcondor = ["squeue", "--all", "--noheader", "--format=%F"], ["condor_q", "-allusers", "-af", "ClusterId"]
    with ignoring(SifmanError):
        return set(call(slurm if scheduler == "slurm" else htcondor, env=env, seconds=BRIEF_SECONDS).split())
    return None
