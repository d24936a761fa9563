"""Submitting a command in an image as a batch job: pull, pin, check, hold, submit, record."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.folders import current_folder
from sifman.base.log import ignoring, logger
from sifman.base.process_id import owner_token
from sifman.base.text import excerpt, format_list, printable
from sifman.cluster.container_payload import CVMFS, FEDERATION_SCHEMES, container_payload
from sifman.cluster.frozen_packages import with_frozen_packages
from sifman.cluster.job_check import JobCheck, check_for, for_platform_of
from sifman.cluster.job_command import read_job_command
from sifman.cluster.job_records import JobRecord, JobRecords, failed_tasks_of
from sifman.cluster.payloads import JobLaunch, environment_flags, sifman_payload
from sifman.cluster.what_ran import NamedImage, repeat_command, without_password
from sifman.container.presets.applying import require_presets_fit
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import TOOLKIT_OF
from sifman.images.admission import admit_file, admit_unchecked
from sifman.images.facts import ImageFacts
from sifman.images.holds import release_all
from sifman.images.job_holds import hold_for_job, release_ended_jobs, release_job
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.images.user_packages import installed_by_pip
from sifman.launch.container_image import ContainerImage
from sifman.launch.discovery import find_runtime
from sifman.launch.mount_method import find_mount_method
from sifman.launch.runtime_options import read_runtime_options
from sifman.launch.signal_shim import UNPROTECTED_HELPER_WARNING, fuse_signal_shim
from sifman.launch.variables import is_registry_login
from sifman.scheduler.job import Job, Submitted
from sifman.scheduler.job_state import JobState
from sifman.scheduler.payload import Payload
from sifman.scheduler.protocol import Scheduler
from sifman.scheduler.table import outside_any_job, require_known_options


@dataclass(frozen=True)
class JobScript:
    """A job's script or submit file, with all that is needed to submit it and to record it."""

    text: str
    scheduler: Scheduler
    job: Job
    """The job as the scheduler gets it."""
    asked: Job
    """The job as the user's options have it."""
    launch: JobLaunch
    """The launch as the user has asked for it."""
    lines: Sequence[str]
    """The lines of `--each-line`."""
    image: LocalImage
    named_image: NamedImage
    session: Session
    """The command's session, for the platform of the job's nodes."""


def prepare_job(
    image_name: str,
    job: Job,
    launch: JobLaunch,
    scheduler: Scheduler,
    session: Session,
    options: PullOptions,
    named_image: NamedImage | None = None,
) -> JobScript:
    """Return the script for a job, after pulling its image and checking that against the nodes that it may get.

    The `named_image` is the image's own, unless the image was made for this job out of another.
    """
    require_known_options(job, scheduler)
    asked, command = job, read_job_command(job, launch)
    job = command.with_directives(job, scheduler)
    check = check_for(job, launch, scheduler, session)
    session = for_platform_of(check.nodes, session)
    logger.debug("preparing a job for %s on %s; wants GPUs: %s", scheduler.title, session.platform, check.wants_gpus)

    pull_options = replace(options, on_manifest=check.require_compatible, on_contents=None)
    image = _open_image(image_name, scheduler, session, pull_options)
    named_image = named_image or NamedImage.of(image)
    requirements = _checked_requirements(image, job, check, scheduler, session)
    started = command.launch_in(image, job, session, is_checked=check.is_enabled)
    if check.has_whole_nodes and job.gpu_count:
        logger.info(
            "%s has no GPU resource, so --gpus is left out: the job has all those of its nodes", scheduler.title
        )
        job = replace(job, gpus="0")
    job = replace(job, name=job.name or image.name_and_version()[0])

    payload: Payload
    if scheduler.starts_container:
        _require_one_file(image, scheduler, session)
        payload = container_payload(
            image, started, job, scheduler, requirements=requirements, named_image=named_image, sweep=command.sweep
        )
    else:
        require_presets_fit(launch.request.presets, image, session.environ, check=check.is_enabled)
        is_frozen = _can_mount_packages(launch, session)
        image = with_frozen_packages(image, session, options) if is_frozen else image
        payload = sifman_payload(
            image,
            started,
            job,
            session,
            named_image=named_image,
            sweep=command.sweep,
            is_frozen=is_frozen,
            has_whole_nodes=check.has_whole_nodes,
        )
    text = scheduler.render(job, printable(f"Written by sifman for {image.name}"), payload)
    if not scheduler.starts_container and _loses_image_on_signal(image, launch, session):
        logger.warning(
            "with this runtime, %s; --stage protects a program that writes a checkpoint then",
            UNPROTECTED_HELPER_WARNING,
        )
    return JobScript(
        text=text,
        scheduler=scheduler,
        job=job,
        asked=asked,
        launch=launch,
        lines=command.sweep.lines if command.sweep else (),
        image=image,
        named_image=named_image,
        session=session,
    )


def submit_job(script: JobScript, options: PullOptions) -> Submitted:
    """Submit a job, record it, and return it. Its image is held from before the submission until the job has ended."""
    session, holder = script.session, f"job {owner_token()}"
    release_ended_jobs(session)
    held = script.image.hold(session, options, holder, "a new job")
    try:
        submitted = script.scheduler.submit(script.job, script.text, _job_environ(script))
    except SifmanError:
        release_all(session, holder)
        raise
    logger.debug("%s has accepted job %s", script.scheduler.title, submitted.id)
    submitted = replace(submitted, cluster=submitted.cluster or script.scheduler.queue_name())
    # The job is in the queue, so whatever fails from here on, its id must still be told.
    try:
        for stored in held:
            if stored.store not in session.stores.sites:
                hold_for_job(stored, holder, script.scheduler.for_queue(submitted.cluster), submitted.id)
    except SifmanError as error:
        logger.warning("the image of job %s stays held until sifman hold --release: %s", submitted.id, error)
    try:
        _record(script, submitted)
    except SifmanError as error:
        logger.warning("sifman jobs will not list job %s: %s", submitted.id, error)
    return submitted


def wait_for_job(script: JobScript, submitted: Submitted) -> int:
    """Wait until a job has ended, release its image, record its outcome, and return its exit status."""
    scheduler = script.scheduler.for_queue(submitted.cluster)
    status = scheduler.wait(submitted)
    logger.debug("job %s has ended with status %d", submitted.id, status)
    release_job(script.session, scheduler, submitted.id)
    release_ended_jobs(script.session)

    state = scheduler.states([submitted]).get(submitted.id) if status else JobState.COMPLETED
    outcome = state if state and state.is_final else JobState.FAILED
    failed_tasks = failed_tasks_of(submitted, outcome, scheduler)
    with ignoring(SifmanError):
        JobRecords(script.session.environ).save_outcome(submitted, outcome, failed_tasks)
    if status:
        tasks = f"; these tasks have not completed: {excerpt(failed_tasks)}" if failed_tasks else ""
        logger.warning("job %s has ended with status %d (%s)%s", submitted.id, status, outcome.value, tasks)
    return status


def _record(script: JobScript, submitted: Submitted) -> None:
    records, now = JobRecords(script.session.environ), int(time.time())
    records.remove_old()
    image, launch, folder = script.image, script.launch, str(current_folder())
    pinned = image.name if image.name.startswith(FEDERATION_SCHEMES) else image.pinned_reference
    again = replace(script.asked, name=script.job.name)
    if script.lines:
        again = replace(again, each_line=str(records.save_lines(submitted, now, script.lines)))
    flags = [f"--scheduler={submitted.scheduler}", *again.as_flags(), *environment_flags(image, launch)]
    command = launch.request.command
    records.save(
        JobRecord(
            job=submitted,
            name=script.job.name or "",
            submitted=now,
            image=script.named_image.image,
            pinned=pinned,
            digest=script.named_image.digest,
            lock=script.named_image.lock,
            command=list(map(without_password, command)),
            folder=folder,
            repeat=repeat_command(folder, flags=flags, run_flags=launch.run_flags, image=pinned, command=command),
        )
    )


def _open_image(name: str, scheduler: Scheduler, session: Session, options: PullOptions) -> LocalImage:
    is_address = name.startswith(FEDERATION_SCHEMES)
    if is_address and not scheduler.starts_container:
        raise SifmanError(
            f"{scheduler.title}'s nodes cannot fetch {excerpt(name)}",
            "--scheduler htcondor",
            code="conflicting-options",
        )
    if is_address or (scheduler.starts_container and name.startswith(CVMFS) and not os.path.exists(name)):
        logger.debug("%s is not on this machine, and is left to the job's node", name)
        if is_address:
            admit_unchecked(None, name, session)
        else:
            admit_file(Path(name), name, session)
        return LocalImage(container=ContainerImage(path=Path(name), key=""), facts=ImageFacts(name))
    return open_pinned(name, session, options)


def _checked_requirements(
    image: LocalImage, job: Job, check: JobCheck, scheduler: Scheduler, session: Session
) -> Requirements:
    """Return what the job asks of a node, after checking the image's contents and warning of what may go wrong."""
    facts = image.facts.with_software(session)
    for warning in check.require_compatible(facts, session):
        logger.warning("%s", warning)
    requirements = check.requirements(facts, session)
    if requirements.vendors and not check.wants_gpus:
        toolkit = TOOLKIT_OF[requirements.vendors[0]]
        logger.warning("%s is built for %s, and this job asks for no GPU; --gpus 1 asks for one", image.name, toolkit)
    if job.min_capability and not scheduler.chooses_by_capability and not check.nodes:
        logger.warning("%s cannot choose by capability, and no survey says what the partition has", scheduler.title)
    return requirements


def _require_one_file(image: LocalImage, scheduler: Scheduler, session: Session) -> None:
    """Refuse a package layer, and warn of pip packages: a scheduler that starts the container mounts neither."""
    image.require_one_file(image.name)
    if packages := installed_by_pip(image.container.key, session.environ):
        logger.warning(
            "%s's job will not have your pip packages (%s); a project's environment travels with a job",
            scheduler.title,
            format_list(packages, 3),
        )


def _can_mount_packages(launch: JobLaunch, session: Session) -> bool:
    """Return whether the site lets users mount a package layer. The job's nodes are taken to be like this one."""
    with ignoring(SifmanError):  # a login node may have no runtime
        runtime = find_runtime(session.settings, session.environ)
        return read_runtime_options(runtime, launch.request.runtime_args, session.environ).allows_binds
    return True


def _loses_image_on_signal(image: LocalImage, launch: JobLaunch, session: Session) -> bool:
    """Return whether a signal would end the FUSE helper. The job's nodes are taken to have this node's runtime."""
    if launch.options.stage or image.container.path.is_dir():
        return False
    try:
        runtime = find_runtime(session.settings, session.environ)
    except SifmanError as error:
        logger.debug("cannot tell how the job's image will be mounted: %s", error)
        return False
    helper = find_mount_method(runtime).fuse_helper
    if not helper:
        return False
    return fuse_signal_shim(runtime, helper, session.environ) is None


def _job_environ(script: JobScript) -> dict[str, str]:
    """Return the environment from which the job is submitted."""
    own = script.session.environ
    environ = outside_any_job(own) | {name: own[name] for name in script.launch.passed_variables}
    # The scheduler keeps a job's environment in its own files, where no password belongs.
    return {name: value for name, value in environ.items() if not is_registry_login(name)}
