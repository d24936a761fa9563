"""The table of schedulers, and choosing one from it. A new scheduler needs one module, and one entry here."""

from __future__ import annotations

from collections.abc import Mapping

from sifman.base.errors import SifmanError
from sifman.base.programs import find_program
from sifman.base.text import excerpt, format_list
from sifman.scheduler.htcondor import HTCondor
from sifman.scheduler.job import Job, option_of
from sifman.scheduler.protocol import Scheduler
from sifman.scheduler.slurm import Slurm

SCHEDULERS: tuple[type[Scheduler], ...] = (
    Slurm,
    HTCondor,
)
"""Where a machine has the commands of several schedulers, the first of them is used."""


def scheduler_named(name: str, environ: Mapping[str, str]) -> Scheduler | None:
    """Return the scheduler of this name, or None. A record from a newer sifman may name one that is not known here."""
    return next((kind(environ) for kind in SCHEDULERS if kind.name == name), None)


def scheduler_for_jobs(name: str | None, environ: Mapping[str, str]) -> Scheduler:
    """Return the scheduler that the user has named, or else the one that takes jobs on this machine.

    If there is none, the first in the table is returned, so that `--dry-run` works anywhere.
    """
    for kind in SCHEDULERS:
        if kind.name == name or (not name and find_program(kind.submit_program, environ)):
            return kind(environ)
    if name:
        known = format_list([kind.name for kind in SCHEDULERS])
        raise SifmanError(f"there is no scheduler '{excerpt(name)}'; sifman knows {known}", code="invalid-argument")
    return SCHEDULERS[0](environ)


def scheduler_for_survey(name: str | None, environ: Mapping[str, str]) -> Scheduler:
    """Return the scheduler that the user has named, or else the one whose nodes can be surveyed from this machine."""
    for kind in SCHEDULERS:
        if kind.name == name or (not name and find_program(kind.survey_program, environ)):
            return kind(environ)
    programs = " nor ".join(f"{kind.title}'s {kind.survey_program}" for kind in SCHEDULERS)
    raise SifmanError(f"found neither {programs}", "--driver and --gpu describe a node by hand", code="no-scheduler")


def require_known_options(job: Job, scheduler: Scheduler) -> None:
    """Refuse a job with an option that only another scheduler understands."""
    for other in SCHEDULERS:
        for field in other.special_options:
            if field not in scheduler.special_options and job.is_given(field):
                raise SifmanError(
                    f"{option_of(field)} is for {other.title}, and this job is for {scheduler.title}",
                    "--log, for the job's log; or --scheduler" if field == "outputs" else "--scheduler",
                    code="conflicting-options",
                )


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without what belongs to the job in which sifman runs, whichever scheduler's that is."""
    remaining = dict(environ)
    for kind in SCHEDULERS:
        remaining = kind.outside_job(remaining)
    return remaining
