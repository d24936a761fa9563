"""Preparing a batch job whose IMAGE may be a project's environment."""

from __future__ import annotations

from dataclasses import replace

from sifman.cluster.payloads import JobLaunch
from sifman.cluster.submit import JobScript, prepare_job
from sifman.cluster.what_ran import NamedImage
from sifman.environments.sync import SyncOptions, sync_if_out_of_date
from sifman.environments.whole import store_environment
from sifman.images.environments import find_environment, why_out_of_date
from sifman.images.local import open_local
from sifman.images.session import Session
from sifman.scheduler.job import Job
from sifman.scheduler.protocol import Scheduler


def sync_and_prepare_job(
    image: str, job: Job, launch: JobLaunch, scheduler: Scheduler, session: Session, options: SyncOptions
) -> JobScript:
    """Return the script for a job. For a scheduler that starts the container itself, an environment becomes one SIF."""
    spec = find_environment(image, session)
    named_image = None
    if spec and scheduler.starts_container:
        whole = store_environment(spec, session, options)
        environment = open_local(image, session, options.pull)
        job = replace(job, name=job.name or environment.name_and_version()[0])
        named_image = NamedImage.of(environment)
        image = whole.record.digest
    elif spec and why_out_of_date(spec, session):
        sync_if_out_of_date(spec, session, options)
    return prepare_job(image, job, launch, scheduler, session, options.pull, named_image)
