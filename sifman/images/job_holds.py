"""Holding an image for a batch job, and releasing the holds of jobs that have ended.

A job cannot release its own hold: it may be cancelled before it starts, or die with its node. So later commands ask
the scheduler which jobs are left. A hold names its job as "SCHEDULER QUEUE ID".
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.process_id import user_name
from sifman.images.session import Session
from sifman.scheduler.protocol import Scheduler
from sifman.scheduler.table import scheduler_named
from sifman.store.store import Store, StoredImage


@dataclass(frozen=True)
class _JobHold:
    """A hold that a job has on an image, and where its record is."""

    store: Store
    file: str
    is_own: bool
    scheduler_name: str
    queue_name: str
    job_id: str

    def release(self) -> None:
        """Remove the hold's record, if this user may."""
        with ignoring(SifmanError):
            self.store.disk.remove(self.file)
            logger.debug("released the hold of job %s: %s in %s", self.job_id, self.file, self.store.root)


class _Queue:
    """A scheduler's queue, which is listed only if a hold depends on it, and then only once."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def has_ended(self, hold: _JobHold) -> bool:
        """Return whether the hold's job is known to have left this queue."""
        if not hold.is_own and not self._scheduler.shows_all_jobs():
            return False
        return self._job_ids is not None and hold.job_id not in self._job_ids

    @cached_property
    def _job_ids(self) -> set[str] | None:
        return self._scheduler.queued()


def hold_for_job(image: StoredImage, holder: str, scheduler: Scheduler, job_id: str) -> None:
    """Hold an image until a job has ended. This replaces the hold that `holder` had on it before the submission."""
    job = f"{scheduler.name} {scheduler.queue_name()} {job_id}"
    image.store.holds.add(image.record.digest, holder, f"job {job_id}", job)


def release_job(session: Session, scheduler: Scheduler, job_id: str) -> None:
    """Release the hold of one of the user's own jobs, which has just ended but may still be listed in the queue."""
    for hold in _job_holds(session):
        is_this_job = hold.is_own and hold.scheduler_name == scheduler.name and hold.job_id == job_id
        if is_this_job and hold.queue_name == scheduler.queue_name():
            hold.release()


def release_ended_jobs(session: Session) -> None:
    """Release the holds of all jobs that have left their queues.

    A hold stays if its job's fate cannot be found out, as on a cluster that shares the store but cannot be asked.
    """
    holds = _job_holds(session)
    schedulers = {name: scheduler_named(name, session.environ) for name in {hold.scheduler_name for hold in holds}}
    queues: dict[tuple[str, str], _Queue] = {}
    for hold in holds:
        key, scheduler = (hold.scheduler_name, hold.queue_name), schedulers[hold.scheduler_name]
        if scheduler and hold.queue_name and key not in queues:
            queues[key] = _Queue(scheduler.for_queue(hold.queue_name))
        if key in queues and queues[key].has_ended(hold):
            hold.release()
        else:
            logger.debug(
                "%s job %s on %s is not known to have ended, so its hold stays",
                hold.scheduler_name,
                hold.job_id,
                hold.queue_name,
            )


def _job_holds(session: Session) -> list[_JobHold]:
    """Return the holds of all users' jobs, in the stores that this user may change."""
    job_holds = []
    for store in session.stores.own:
        holds = {file: hold for holds_by_file in store.holds.all().values() for file, hold in holds_by_file.items()}
        for file, hold in holds.items():
            if not hold.job:
                continue
            scheduler_name, queue_name, job_id, *_ = [*hold.job.split(" "), "", ""]  # a damaged record may lack some
            job_holds.append(
                _JobHold(
                    store=store,
                    file=file,
                    is_own=hold.owner == user_name(),
                    scheduler_name=scheduler_name,
                    queue_name=queue_name,
                    job_id=job_id,
                )
            )
    return job_holds
