"""What a batch job runs where the scheduler starts the container itself, and which files travel with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import replacing
from sifman.base.log import logger
from sifman.base.text import format_list, format_size
from sifman.cluster.payloads import JobLaunch
from sifman.cluster.what_ran import NamedImage
from sifman.container.presets.files import NO_DEFAULTS, split_names
from sifman.gpu.nvidia.check import capability_range
from sifman.gpu.requirements import Requirements
from sifman.gpu.tables import format_version, tables
from sifman.images.export import must_be_rewritten
from sifman.images.local import LocalImage
from sifman.launch.container_image import ContainerImage
from sifman.launch.host import Host
from sifman.launch.plan import runtime_verb_and_command
from sifman.scheduler.job import Job
from sifman.scheduler.payload import ContainerPayload, ContainerTask, GpuLimits
from sifman.scheduler.protocol import Scheduler
from sifman.scheduler.sweep import PLACEHOLDER, Sweep
from sifman.sif.assembly import export

CVMFS = "/cvmfs/"
"""The CernVM file system, which the execute nodes mount themselves. Nothing in it needs to be transferred."""
FEDERATION_SCHEMES = ("osdf://", "pelican://")
"""How the addresses start that an execute node fetches by itself, from a nearby cache."""

_LARGE_IMAGE_BYTES = 10**9
"""OSPool asks that larger files do not travel from the access point."""


@dataclass(frozen=True)
class _RememberingImage(ContainerImage):
    """An image in which each path is looked up only once, because thousands of tasks may ask for the same ones."""

    found: dict[str, PathKind | None] = field(default_factory=dict)

    def find(self, path: str) -> PathKind | None:
        if path not in self.found:
            self.found[path] = super().find(path)
        return self.found[path]


def container_payload(
    image: LocalImage,
    launch: JobLaunch,
    job: Job,
    scheduler: Scheduler,
    *,
    requirements: Requirements,
    named_image: NamedImage,
    sweep: Sweep | None,
) -> ContainerPayload:
    """Return the image, the command and the input files for a scheduler that starts the container itself."""
    _refuse_flags_of_sifman_run(launch, scheduler)
    values = sweep.values().values() if sweep else [PLACEHOLDER]
    container = _RememberingImage(**vars(image.container))
    tasks = [_task(container, launch, job, named_image, value) for value in values]
    has_shell = image.container.find("/bin/sh") is not PathKind.NOTHING
    env_program = _env_program(image)
    location, transfer = _location(image, job)
    return ContainerPayload(
        image=location,
        transfer=transfer,
        env_program=env_program,
        tasks=tasks,
        passed_variables=launch.passed_variables,
        gpu_limits=_gpu_limits(requirements),
        header=named_image.header(launch.request.command) if has_shell else None,
    )


def _task(container: ContainerImage, launch: JobLaunch, job: Job, named_image: NamedImage, value: str) -> ContainerTask:
    """Return what the task runs in which `value` stands for each placeholder."""

    def filled(text: str) -> str:
        return text.replace(PLACEHOLDER, value)

    request = replace(launch.request, command=list(map(filled, launch.request.command)))
    verb, words = runtime_verb_and_command(request, container, Host())
    inputs = [_existing_input(filled(path)) for path in job.inputs]
    words, named_files = _with_files_sent_along(words, request.command, container)

    variables = named_image.variables | {
        name: filled(text) if f"--env={name}={text}" in launch.run_flags else text
        for name, text in request.env.items()
        if name not in launch.passed_variables
    }
    arguments = [f"{name}={text}" for name, text in variables.items()]
    if verb == "run":
        arguments.append("/.singularity.d/runscript")
    return ContainerTask(
        arguments=arguments + words,
        inputs=list(dict.fromkeys(inputs + named_files)),
        outputs=list(map(filled, job.outputs)),
        line="" if job.each_line is None else value,
    )


def _location(image: LocalImage, job: Job) -> tuple[str, bool]:
    """Return the path or the address at which the scheduler finds the image, and whether it must be transferred."""
    path = image.container.path
    if image.name.startswith(FEDERATION_SCHEMES):
        if job.transfer is False:
            raise SifmanError(f"{image.name} must be fetched, which --no-transfer forbids", code="conflicting-options")
        return image.name, True
    if job.transfer is False or not path.is_file() or str(path).startswith(CVMFS):
        return str(path), False
    copy = _without_hidden_files(image)
    if (size := copy.stat().st_size) > _LARGE_IMAGE_BYTES:
        logger.warning(
            "the image's %s travel with every task; on OSPool, copy %s into your OSDF folder and give its osdf:// "
            "address as the image; if the nodes can read that file, give --no-transfer",
            *(format_size(size), copy),
        )
    return str(copy), True


def _refuse_flags_of_sifman_run(launch: JobLaunch, scheduler: Scheduler) -> None:
    values = {
        "--bind": launch.request.binds,
        "--with": set(split_names(launch.request.presets)) - {NO_DEFAULTS},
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
    if path.startswith(FEDERATION_SCHEMES):
        return path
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
