"""Submitting a command in an image as a batch job: pull, pin, check, hold, submit."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sifman.base.contents import PathKind
from sifman.base.errors import IncompatibleError, SifmanError, wrap_os_error
from sifman.base.files import replacing
from sifman.base.log import logger
from sifman.base.oci import Progress
from sifman.base.platform import Platform
from sifman.base.process_id import owner_token
from sifman.base.programs import find_program
from sifman.base.text import excerpt, format_list, printable
from sifman.cluster.interpreter import interpreter
from sifman.container.compatibility import requirements_of, warn_if_incompatible
from sifman.container.partitions import surveyed
from sifman.container.prepare import ExecOptions
from sifman.gpu.node_info import NodeInfo, parse_capability
from sifman.gpu.requirements import Requirements
from sifman.gpu.tables import dotted, tables, version
from sifman.gpu.verdict import capability_range, check_compatibility
from sifman.images.facts import ImageFacts
from sifman.images.holds import release_all
from sifman.images.job_holds import hold_for_job, release_ended_jobs
from sifman.images.local import LocalImage, open_pinned
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.container_image import ContainerImage
from sifman.launch.discovery import find_runtime
from sifman.launch.host import Host
from sifman.launch.mount_method import find_mount_method
from sifman.launch.plan import ExecRequest, command_of
from sifman.launch.signal_shim import EXPOSED, fuse_signal_shim
from sifman.launch.variables import is_registry_login
from sifman.scheduler import htcondor, slurm
from sifman.scheduler.job import Job, Submitted
from sifman.sif.assembly import export

_ONLY = {"slurm": ("partition", "nodes", "tasks", "mpi"), "htcondor": ("inputs", "outputs", "transfer")}
_TITLES = {"slurm": "Slurm", "htcondor": "HTCondor"}


@dataclass(frozen=True)
class JobLaunch:
    """How the container is to start."""

    request: ExecRequest
    options: ExecOptions
    flags: Sequence[str]
    """The same as words for `sifman run`."""
    passed: Sequence[str]
    """The variables that the user passes on by name. Their values are written nowhere."""


@dataclass(frozen=True)
class JobScript:
    scheduler: str
    job: Job
    text: str
    pinned: LocalImage
    session: Session
    passed: Sequence[str]


def draft(image: str, job: Job, launching: JobLaunch, scheduler: str | None, progress: Progress) -> JobScript:
    scheduler = scheduler or (
        "htcondor" if find_program("condor_submit", os.environ) and not find_program("sbatch", os.environ) else "slurm"
    )
    (other,) = set(_ONLY) - {scheduler}
    if foreign := [name for name in _ONLY[other] if getattr(job, name) not in (None, ())]:
        option = "--" + {"inputs": "input", "outputs": "output"}.get(foreign[0], foreign[0])
        raise SifmanError(
            f"{option} is for {_TITLES[other]}, and this job is for {_TITLES[scheduler]}",
            "--scheduler",
            code="conflicting-options",
        )
    least = job.min_capability and parse_capability(job.min_capability)
    if job.min_capability and not least:
        raise SifmanError(
            f"--min-capability: '{excerpt(job.min_capability)}' is not a capability such as 8.0",
            code="invalid-argument",
        )
    session = Session.open(os.environ)
    gpus = slurm.wants_gpus(job) if scheduler == "slurm" else htcondor.wants_gpus(job)
    nodes = _nodes(job, scheduler, session, gpus=gpus)
    if len(architectures := {machine.architecture for machines in nodes.values() for machine in machines}) == 1:
        session = replace(session, platform=Platform(architectures.pop()))

    def needs(facts: ImageFacts) -> Requirements:
        found = requirements_of(facts, session.settings)
        found = replace(found, min_capability=max(found.min_capability, version(least or "")))
        no_compat = scheduler == "htcondor" or launching.options.compat is False
        return replace(found, has_compat=False) if no_compat else found

    def vet(facts: ImageFacts, session: Session) -> None:
        if session.settings.check if launching.options.check is None else launching.options.check:
            _require_fit(facts, needs(facts) if gpus else replace(needs(facts), cuda=(), min_capability=()), nodes)

    is_remote = scheduler == "htcondor" and image.startswith("/cvmfs/") and not os.path.exists(image)
    pinned = (
        LocalImage(ContainerImage(Path(image), ""), ImageFacts(image))
        if is_remote
        else open_pinned(image, session, PullOptions(vet, progress))
    )
    vet(pinned.facts, session)
    if not gpus and needs(pinned.facts).cuda:
        logger.warning("%s is built for CUDA, and this job asks for no GPU; --gpus 1 asks for one", pinned.name)
    if least and scheduler == "slurm" and not nodes:
        logger.warning("Slurm cannot choose by capability, and no survey says what the partition has")
    job = replace(job, name=job.name or pinned.name_and_version()[0])
    about = printable(f"Written by sifman for {pinned.name}")
    if scheduler == "htcondor":
        text = htcondor.submit_file(job, about, _payload(job, pinned, launching, needs(pinned.facts)))
    else:
        run = [
            *interpreter().command_line(),
            "run",
            *launching.flags,
            pinned.pinned_reference,
            "--",
            *launching.request.command,
        ]
        stores = {"SIFMAN_STORE": str(session.stores.writable.root)}
        if pinned.stored and pinned.stored.store in session.stores.sites:
            stores["SIFMAN_SITE_STORES"] = str(pinned.stored.store.root)
        text = slurm.script(job, about, run, stores)
        if not launching.options.stage and not pinned.container.path.is_dir() and _loses_image_on_signal(session):
            logger.warning("with this runtime, %s; --stage protects a program that writes a checkpoint then", EXPOSED)
    return JobScript(scheduler, job, text, pinned, session, launching.passed)


def submit(drafted: JobScript, progress: Progress) -> Submitted:
    session, holder = drafted.session, f"job {owner_token()}"
    release_ended_jobs(session)
    stored = drafted.pinned.hold(session, PullOptions(warn_if_incompatible, progress), holder, "a new job")
    environ = slurm.outside_job(os.environ) | {name: os.environ[name] for name in drafted.passed}
    # The scheduler keeps a job's environment in its own files.
    environ = {name: value for name, value in environ.items() if not is_registry_login(name)}
    try:
        job = (slurm.submit if drafted.scheduler == "slurm" else htcondor.submit)(drafted.text, drafted.job, environ)
    except SifmanError:
        release_all(session, holder)
        raise
    if stored and stored.store not in session.stores.sites:
        hold_for_job(stored, holder, job.scheduler, job.id)
    return job


def wait(drafted: JobScript, job: Submitted) -> int:
    status = slurm.wait(job) if job.scheduler == "slurm" else htcondor.wait(job, drafted.text)
    release_ended_jobs(drafted.session, ended=job.id)
    return status


def _loses_image_on_signal(session: Session) -> bool:
    """Return whether a signal would end the FUSE helper. The job's nodes are taken to have this node's runtime."""
    try:
        runtime = find_runtime(session.settings, os.environ)
    except SifmanError:
        return False
    helper = find_mount_method(runtime).fuse_helper
    return bool(helper and fuse_signal_shim(runtime, helper, os.environ) is None)


def _nodes(job: Job, scheduler: str, session: Session, *, gpus: bool) -> dict[str, list[NodeInfo]]:
    """The kinds of node in each place that the job may go to, as far as they are surveyed."""
    known = [item for item in surveyed(session) if item.scheduler == scheduler and (item.machine.driver or not gpus)]
    if scheduler == "htcondor":
        return {"this pool": [item.machine for item in known]} if known else {}
    names = slurm.partitions_of(job)
    gpu_type = re.sub(r"^gpu:|:?[0-9]+$", "", (job.gpus or "").strip())
    nodes: dict[str, list[NodeInfo]] = {}
    for item in known:
        if (item.name in names or (item.is_default and not names)) and gpu_type in ("", item.gpu_type):
            nodes.setdefault(f"the partition {item.name}", []).append(item.machine)
    return nodes


def _require_fit(facts: ImageFacts, needs: Requirements, nodes: dict[str, list[NodeInfo]]) -> None:
    for place, machines in nodes.items():
        verdicts = [check_compatibility(needs, machine) for machine in machines]
        if all(verdict.level == "fail" for verdict in verdicts):
            raise IncompatibleError(
                f"{facts.name} cannot run in {place}: {verdicts[0].reasons[0].text}",
                f"sifman check {facts.name}, for all partitions; --no-check submits it all the same",
            )


def _payload(job: Job, pinned: LocalImage, launching: JobLaunch, needs: Requirements) -> htcondor.Payload:
    request, options, target = launching.request, launching.options, pinned.container
    given = {"--bind": request.binds, "--runtime-arg": request.runtime_args, "--stage": options.stage}
    if unusable := [flag for flag, value in {**given, "--cuda-compat": options.compat}.items() if value]:
        raise SifmanError(
            f"HTCondor starts the container itself, so {format_list(unusable)} cannot apply",
            "--input FILE",
            code="conflicting-options",
        )
    env = next((path for path in ("/usr/bin/env", "/bin/env") if target.find(path) in (PathKind.FILE, None)), None)
    if not env:
        raise SifmanError(f"{pinned.name} has no /usr/bin/env to start the command with", code="missing-in-image")
    verb, command = command_of(request, target, Host())
    inputs = [os.path.normpath(file) + "/" * file.endswith("/") for file in job.inputs]
    if missing := [file for file in inputs if not os.path.exists(file)]:
        raise SifmanError(f"--input: {missing[0]} does not exist", code="no-such-file")
    for number, word in enumerate(command):
        start, equals, file = word.partition("=") if word.startswith("-") else ("", "", word)
        is_own = word in request.command and os.path.isfile(file) and not (number == 0 and target.which(file))
        if is_own and target.find(file) is not PathKind.FILE and not file.startswith(("/cvmfs/", "/usr/", "/bin/")):
            # The job's folder gets a relative path as it is, and any other file under its last name.
            inside = not os.path.isabs(file) and not os.path.normpath(file).startswith("..")
            inputs.append(os.path.normpath(file) if inside else os.path.abspath(file))
            command[number] = word if inside else f"{start}{equals}./{os.path.basename(file)}"
    values = [f"{name}={value}" for name, value in request.env.items() if name not in launching.passed]
    command = [env, *values, *["/.singularity.d/runscript"] * (verb == "run"), *command]
    transfer = job.transfer is not False and target.path.is_file() and not str(target.path).startswith("/cvmfs/")
    image = _without_hidden_files(pinned) if transfer else target.path
    return htcondor.Payload(image, transfer, command, launching.passed, list(dict.fromkeys(inputs)), _gpu_limits(needs))


def _gpu_limits(needs: Requirements) -> htcondor.GpuLimits:
    """There is no sifman on the node to switch on forward compatibility, so the driver itself must serve."""
    least, beyond = capability_range(needs)
    min_cuda = None
    if needs.cuda and not needs.hint:
        major, minor = needs.cuda
        min_cuda = (major, minor if major < min(tables().minor) else 0)
    return htcondor.GpuLimits(dotted(least or ()), dotted(beyond or ()), min_cuda)


def _without_hidden_files(pinned: LocalImage) -> Path:
    target = pinned.container
    if not pinned.has_hidden_files:
        return target.path
    copy = Path(f"sifman-{target.key}.sif").absolute()
    if not copy.exists():
        logger.info("writing %s for the transfer; remove it once the job has ended", copy)
        with wrap_os_error(f"write {copy}"), replacing(copy, mode=0o600) as file:
            export(target.path, file)
    return copy
