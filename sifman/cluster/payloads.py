"""What a batch job runs: `sifman run` on its node, or a container that the scheduler starts itself."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import replacing
from sifman.base.log import logger
from sifman.base.text import format_list
from sifman.cluster.interpreter import find_interpreter
from sifman.container.prepare import ExecOptions
from sifman.container.user_packages import FROZEN_VARIABLE
from sifman.gpu.nvidia.check import capability_range
from sifman.gpu.requirements import Requirements
from sifman.gpu.tables import format_version, tables
from sifman.images.export import must_be_rewritten
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.binds import Bind
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.plan import runtime_verb_and_command
from sifman.launch.request import ExecRequest
from sifman.scheduler.job import Job
from sifman.scheduler.payload import ContainerPayload, GpuLimits, SifmanPayload
from sifman.scheduler.protocol import Scheduler
from sifman.sif.assembly import export

CVMFS = "/cvmfs/"
"""The CernVM file system, which the execute nodes mount themselves. Nothing in it needs to be transferred."""


@dataclass(frozen=True)
class JobLaunch:
    """How a job's container is to start."""

    request: ExecRequest
    options: ExecOptions
    run_flags: Sequence[str]
    """The request and the options, spelt as flags of `sifman run`."""
    passed_variables: Sequence[str]
    """The variables that the user passes on by name. Their values are written nowhere."""

    @classmethod
    def spelt_out(cls, request: ExecRequest, options: ExecOptions) -> JobLaunch:
        """Return the launch for a request that was not typed as flags."""
        flags = _flags_for(request.binds, request.env)
        flags += [f"--runtime-arg={argument}" for argument in request.runtime_args]
        switches = {"entrypoint": request.entrypoint, "clean-env": request.clean_env, "stage": options.stage}
        flags += [f"--{name}" for name, is_on in switches.items() if is_on]
        choices = {"gpu": options.gpu, "cuda-compat": options.compat, "check": options.check}
        flags += [f"--{name}" if is_on else f"--no-{name}" for name, is_on in choices.items() if is_on is not None]
        return cls(request=request, options=options, run_flags=flags, passed_variables=())


def sifman_payload(image: LocalImage, launch: JobLaunch, session: Session, *, is_frozen: bool) -> SifmanPayload:
    """Return a call of this copy of sifman that runs the pinned image from the store in which it is now.

    If the job `is_frozen`, it sees no pip packages but those in the image's package layer.
    """
    sifman = find_interpreter(session.environ).command_line()
    env = {"SIFMAN_STORE": str(session.stores.writable.root)}
    if is_frozen:
        env[FROZEN_VARIABLE] = "1"
    site_stores = [str(stored.store.root) for stored in image.stored_files if stored.store in session.stores.sites]
    if site_stores:
        env["SIFMAN_SITE_STORES"] = ":".join(dict.fromkeys(site_stores))
    # An environment's binds and variables are written out, so that the job does not depend on its project file.
    default_env = {name: value for name, value in image.defaults.env.items() if name not in launch.request.env}
    flags = [*_flags_for(image.defaults.binds, default_env), *launch.run_flags]
    return SifmanPayload(
        command=[*sifman, "run", *flags, image.pinned_reference, "--", *launch.request.command],
        env=env,
    )


def _flags_for(binds: Sequence[Bind], env: Mapping[str, str]) -> list[str]:
    """Return binds and variables as flags of `sifman run`."""
    flags = [f"--bind={bind.source}:{bind.destination}:{','.join(bind.options) or 'rw'}" for bind in binds]
    return flags + [f"--env={name}={value}" for name, value in env.items()]


def container_payload(
    image: LocalImage, launch: JobLaunch, job: Job, requirements: Requirements, scheduler: Scheduler
) -> ContainerPayload:
    """Return the image, the command and the input files for a scheduler that starts the container itself."""
    _refuse_flags_of_sifman_run(launch, scheduler)
    request, container = launch.request, image.container
    env_program = _env_program(image)
    verb, words = runtime_verb_and_command(request, container, Host())
    inputs = [_existing_input(path) for path in job.inputs]
    words, named_files = _with_files_sent_along(words, request.command, container)

    command = [env_program]
    command += [f"{name}={value}" for name, value in request.env.items() if name not in launch.passed_variables]
    if verb == "run":
        command.append("/.singularity.d/runscript")
    transfer = job.transfer is not False and container.path.is_file() and not str(container.path).startswith(CVMFS)
    return ContainerPayload(
        image=_without_hidden_files(image) if transfer else container.path,
        transfer=transfer,
        command=command + words,
        passed_variables=launch.passed_variables,
        inputs=list(dict.fromkeys(inputs + named_files)),
        gpu_limits=_gpu_limits(requirements),
    )


def _refuse_flags_of_sifman_run(launch: JobLaunch, scheduler: Scheduler) -> None:
    values = {
        "--bind": launch.request.binds,
        "--runtime-arg": launch.request.runtime_args,
        "--stage": launch.options.stage,
        "--cuda-compat": launch.options.compat,
    }
    if unusable := [flag for flag, value in values.items() if value]:
        raise SifmanError(
            f"{scheduler.title} starts the container itself, so {format_list(unusable)} cannot apply",
            "--input FILE",
            code="conflicting-options",
        )


def _env_program(image: LocalImage) -> str:
    """Return the path of env in the image. An image whose contents are unknown is taken to have the usual one."""
    for path in ("/usr/bin/env", "/bin/env"):
        if image.container.find(path) in (PathKind.FILE, None):
            return path
    raise SifmanError(f"{image.name} has no /usr/bin/env to start the command with", code="missing-in-image")


def _existing_input(path: str) -> str:
    """Return a value of `--input`, tidied. A slash at its end stays, because it asks for a folder's contents."""
    tidied = os.path.normpath(path)
    if path.endswith("/"):
        tidied += "/"
    if not os.path.exists(tidied):
        raise SifmanError(f"--input: {tidied} does not exist", code="no-such-file")
    return tidied


def _with_files_sent_along(
    words: Sequence[str], typed_words: Sequence[str], container: ContainerImage
) -> tuple[list[str], list[str]]:
    """Return the command as it must read on the node, and the user's files that it names.

    The job's folder gets a file below the working directory under the same relative path, and any other file under
    its last name.
    """
    command, files = list(words), []
    for position, word in enumerate(words):
        prefix, path = _split_option(word)
        if word not in typed_words or not _must_be_sent(path, container, is_program=position == 0):
            continue
        if os.path.isabs(path) or os.path.normpath(path).startswith(".."):
            files.append(os.path.abspath(path))
            command[position] = f"{prefix}./{os.path.basename(path)}"
        else:
            files.append(os.path.normpath(path))
    return command, files


def _split_option(word: str) -> tuple[str, str]:
    """Return the `--option=` at the start of a word, if there is one, and the rest, which may be a path."""
    if not word.startswith("-"):
        return "", word
    option, equals, value = word.partition("=")
    return option + equals, value


def _must_be_sent(path: str, container: ContainerImage, *, is_program: bool) -> bool:
    """Return whether a path is a file on this machine that the job would not find on its node or in its image."""
    if not os.path.isfile(path) or path.startswith((CVMFS, "/usr/", "/bin/")):
        return False
    if is_program and container.which(path):
        return False
    return container.find(path) is not PathKind.FILE


def _gpu_limits(requirements: Requirements) -> GpuLimits:
    """Return which GPUs will do. No sifman on the node switches on forward compatibility, so the driver must serve."""
    oldest, too_new = capability_range(requirements)
    min_cuda = None
    if requirements.certain_cuda:
        major, minor = requirements.certain_cuda
        # With minor-version compatibility, any driver of the same major version runs the image.
        has_minor_compatibility = major >= min(tables().minor)
        min_cuda = (major, 0 if has_minor_compatibility else minor)
    return GpuLimits(min_capability=format_version(oldest), capability_below=format_version(too_new), min_cuda=min_cuda)


def _without_hidden_files(image: LocalImage) -> Path:
    """Return a SIF that may leave the store. If the stored one holds deleted files, that is a copy in the workdir."""
    if not must_be_rewritten(image):
        return image.container.path
    copy = Path(f"sifman-{image.container.key}.sif").absolute()
    if not copy.exists():
        logger.info("writing %s for the transfer; remove it once the job has ended", copy)
        with wrap_os_error(f"write {copy}"), replacing(copy, mode=0o600) as file:
            export(image.container.path, file)
    return copy
