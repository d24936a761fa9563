"""Submitting a command in an image as a batch job: pull, pin, check, hold, submit."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.errors import IncompatibleError, SifmanError
from sifman.base.log import ignoring, logger
from sifman.base.platform import Platform
from sifman.base.process_id import owner_token
from sifman.base.text import excerpt, format_list, printable
from sifman.cluster.frozen_packages import with_frozen_packages
from sifman.cluster.payloads import CVMFS, JobLaunch, container_payload, sifman_payload
from sifman.container.compatibility import requirements_of
from sifman.container.partitions import Partition, surveyed
from sifman.gpu.node_info import NodeInfo, parse_capability
from sifman.gpu.requirements import Requirements
from sifman.gpu.software import TOOLKIT_OF
from sifman.gpu.tables import Version, parse_version
from sifman.gpu.verdict import check_compatibility, find_refusal
from sifman.images.admission import admit_file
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
from sifman.scheduler.payload import Payload
from sifman.scheduler.protocol import Placement, Scheduler
from sifman.scheduler.table import outside_any_job, require_known_options


@dataclass(frozen=True)
class JobScript:
    """A job's script or submit file, with all that is needed to submit it."""

    text: str
    scheduler: Scheduler
    job: Job
    image: LocalImage
    session: Session
    """The command's session, for the platform of the job's nodes."""
    passed_variables: Sequence[str]


@dataclass(frozen=True)
class _JobCheck:
    """The check of an image against the nodes that a job may get."""

    nodes: Mapping[str, Sequence[NodeInfo]]
    """The surveyed kinds of node, keyed by what a message calls their place, such as "the partition gpu"."""
    wants_gpus: bool
    has_whole_nodes: bool
    """Whether the scheduler has no GPU resource, so that the job gets its nodes' GPUs without asking."""
    min_capability: Version
    allows_compat: bool
    """Whether the image's forward-compatibility libraries can be switched on."""
    is_enabled: bool

    def requirements(self, facts: ImageFacts, session: Session) -> Requirements:
        """Return what the image and the job's options together ask of a node."""
        requirements = requirements_of(facts, session.settings)
        requirements = replace(requirements, min_capability=max(requirements.min_capability, self.min_capability))
        return requirements if self.allows_compat else replace(requirements, has_compat=False)

    def require_compatible(self, facts: ImageFacts, session: Session) -> list[str]:
        """Refuse the image if the job may go to a place where it fails on every kind of node.

        Return a warning for each place where it fails in a way that is no ground for a refusal.
        """
        if not self.is_enabled:
            return []
        requirements = self.requirements(facts, session)
        described = self.requirements(replace(facts, software=None), session)
        if not self.wants_gpus:
            requirements, described = requirements.without_gpus(), described.without_gpus()
        warnings = []
        for place, nodes in self.nodes.items():
            results = [check_compatibility(requirements, node) for node in nodes]
            logger.debug("the verdicts on %s in %s: %s", facts.name, place, [result.level for result in results])
            if not all(result.level == "fail" for result in results):
                continue
            refusals = [
                find_refusal(result, check_compatibility(described, node)) for result, node in zip(results, nodes)
            ]
            if refusals[0] and all(refusals):
                raise IncompatibleError(
                    f"{facts.name} cannot run in {place}: {refusals[0].text}",
                    f"sifman check {facts.name}, for all partitions; --no-check submits it all the same",
                )
            warnings.append(f"{facts.name} may not run in {place}: {results[0].reasons[0].text}")
        return warnings


def prepare_job(
    image_name: str, job: Job, launch: JobLaunch, scheduler: Scheduler, session: Session, options: PullOptions
) -> JobScript:
    """Return the script for a job, after pulling its image and checking that against the nodes that it may get."""
    require_known_options(job, scheduler)
    check = _check_for(job, launch, scheduler, session)
    session = _for_platform_of(check.nodes, session)
    logger.debug("preparing a job for %s on %s; wants GPUs: %s", scheduler.title, session.platform, check.wants_gpus)

    pull_options = replace(options, on_manifest=check.require_compatible, on_contents=None)
    image = _open_image(image_name, scheduler, session, pull_options)
    facts = image.facts.with_software(session)
    for warning in check.require_compatible(facts, session):
        logger.warning("%s", warning)
    requirements = check.requirements(facts, session)
    if requirements.vendors and not check.wants_gpus:
        toolkit = TOOLKIT_OF[requirements.vendors[0]]
        logger.warning("%s is built for %s, and this job asks for no GPU; --gpus 1 asks for one", image.name, toolkit)
    if check.has_whole_nodes and job.gpu_count:
        logger.info(
            "%s has no GPU resource, so --gpus is left out: the job has all those of its nodes", scheduler.title
        )
        job = replace(job, gpus=None)
    if job.min_capability and not scheduler.chooses_by_capability and not check.nodes:
        logger.warning("%s cannot choose by capability, and no survey says what the partition has", scheduler.title)

    job = replace(job, name=job.name or image.name_and_version()[0])
    payload: Payload
    if scheduler.starts_container:
        _require_one_file(image, scheduler, session)
        payload = container_payload(image, launch, job, requirements, scheduler)
    else:
        is_frozen = _can_mount_packages(launch, session)
        image = with_frozen_packages(image, session, options) if is_frozen else image
        payload = sifman_payload(image, launch, session, is_frozen=is_frozen)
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
        image=image,
        session=session,
        passed_variables=launch.passed_variables,
    )


def submit_job(script: JobScript, options: PullOptions) -> Submitted:
    """Submit a job, and return it. Its image is held from before the submission until the job has ended."""
    session, holder = script.session, f"job {owner_token()}"
    release_ended_jobs(session)
    held = script.image.hold(session, options, holder, "a new job")
    try:
        submitted = script.scheduler.submit(script.job, script.text, _job_environ(script))
    except SifmanError:
        release_all(session, holder)
        raise
    logger.debug("%s has accepted job %s", script.scheduler.title, submitted.id)
    for stored in held:
        if stored.store not in session.stores.sites:
            hold_for_job(stored, holder, script.scheduler, submitted.id)
    return submitted


def wait_for_job(script: JobScript, submitted: Submitted) -> int:
    """Wait until a job has ended, release its image, and return its exit status."""
    status = script.scheduler.wait(submitted, script.text)
    logger.debug("job %s has ended with status %d", submitted.id, status)
    release_job(script.session, script.scheduler, submitted.id)
    release_ended_jobs(script.session)
    return status


def _check_for(job: Job, launch: JobLaunch, scheduler: Scheduler, session: Session) -> _JobCheck:
    min_capability = _min_capability(job)
    placement = scheduler.placement(job)
    places = [
        (place, partition)
        for partition in surveyed(session)
        if partition.scheduler == scheduler.name and (place := _place_of(partition, placement))
    ]
    has_untyped_gpus = any(partition.machine.has_gpu_driver and not partition.gpu_type for _, partition in places)
    has_whole_nodes = has_untyped_gpus and bool(scheduler.lacks_gpu_resource())
    wants_gpus = has_whole_nodes or scheduler.wants_gpus(job)
    nodes: dict[str, list[NodeInfo]] = {}
    for place, partition in places:
        if partition.machine.has_gpu_driver or not wants_gpus:
            nodes.setdefault(place, []).append(partition.machine)
    return _JobCheck(
        nodes=nodes,
        wants_gpus=wants_gpus,
        has_whole_nodes=has_whole_nodes,
        min_capability=min_capability,
        # Only `sifman run` switches forward compatibility on.
        allows_compat=not scheduler.starts_container and launch.options.compat is not False,
        is_enabled=session.settings.with_flags(check=launch.options.check).check,
    )


def _min_capability(job: Job) -> Version:
    if not job.min_capability:
        return ()
    capability = parse_capability(job.min_capability)
    if not capability:
        raise SifmanError(
            f"--min-capability: '{excerpt(job.min_capability)}' is not a capability such as 8.0",
            code="invalid-argument",
        )
    return parse_version(capability)


def _place_of(partition: Partition, placement: Placement) -> str | None:
    """Return what a message calls the place of these nodes, or None if the job cannot go to them."""
    if placement.is_whole_pool:
        return "this pool"
    is_chosen = partition.name in placement.partitions if placement.partitions else partition.is_default
    if is_chosen and placement.gpu_type in ("", partition.gpu_type):
        return f"the partition {partition.name}"
    return None


def _for_platform_of(nodes: Mapping[str, Sequence[NodeInfo]], session: Session) -> Session:
    """Return the session for the nodes' platform if they all have the same one, which need not be this machine's."""
    architectures = {node.architecture for nodes_of_place in nodes.values() for node in nodes_of_place}
    if len(architectures) != 1:
        return session
    return session.for_platform(Platform(architectures.pop()))


def _open_image(name: str, scheduler: Scheduler, session: Session, options: PullOptions) -> LocalImage:
    if scheduler.starts_container and name.startswith(CVMFS) and not os.path.exists(name):
        logger.debug("%s is not on this machine, and is taken to be on the job's node", name)
        admit_file(Path(name), name, session)
        return LocalImage(container=ContainerImage(path=Path(name), key=""), facts=ImageFacts(name))
    return open_pinned(name, session, options)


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
    environ = outside_any_job(own) | {name: own[name] for name in script.passed_variables}
    # The scheduler keeps a job's environment in its own files, where no password belongs.
    return {name: value for name, value in environ.items() if not is_registry_login(name)}
