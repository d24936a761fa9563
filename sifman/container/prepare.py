"""From IMAGE and a request to a launch plan: find the runtime, get the image, stage it if need be."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sifman.base.cpus import usable_cpus
from sifman.base.errors import SifmanError
from sifman.base.folders import current_folder, user_packages_of
from sifman.base.log import ignoring, logger
from sifman.base.oci import Progress, no_progress
from sifman.base.platform import host_platform
from sifman.base.settings import Settings
from sifman.container.compatibility import Gate
from sifman.gpu.grant import VISIBLE, GpuChoice, choose_gpus, has_driver, is_granted, require_within_grant, scheduler_of
from sifman.gpu.local import shortfall
from sifman.gpu.node_info import listed_devices
from sifman.gpu.requirements import COMPAT_FOLDERS, compat_folder
from sifman.gpu.verdict import CheckResult
from sifman.images.facts import ImageFacts
from sifman.images.local import LocalImage, open_local
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch import sandbox
from sifman.launch.container_image import ContainerImage
from sifman.launch.discovery import find_runtime, is_own_helper_faulty
from sifman.launch.host import Host
from sifman.launch.mount_method import MountMethod, find_helper, find_mount_method, require_namespaces
from sifman.launch.plan import ExecRequest, HostSetup, Plan, plan_launch
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import read_runtime_options
from sifman.launch.sandbox import choose_place
from sifman.launch.signal_shim import fuse_signal_shim
from sifman.store.store import Use

_GPU_VARIABLES = ("APPTAINER_NV", "SINGULARITY_NV")


@dataclass(frozen=True)
class ExecOptions:
    """How to start, beside the request itself. None leaves it to sifman and the settings."""

    gpu: bool | None = None
    compat: bool | None = None
    check: bool | None = None
    stage: bool = False
    spare_runtime: str | None = None


@dataclass(frozen=True)
class Launch:
    plan: Plan
    gpus: GpuChoice
    verdict: CheckResult
    target: ContainerImage
    plan_for: Callable[[ExecRequest], Plan]
    """Another start of the same image on this node."""


def prepare(
    image: str | os.PathLike[str],
    request: ExecRequest,
    options: ExecOptions,
    session: Session,
    *,
    use: Use = "started",
    progress: Progress = no_progress,
) -> Launch:

    settings = session.settings
    environ = session.environ
    # All that can fail quickly comes before a download of minutes.
    current_folder()
    runtime = find_runtime(settings, environ, options.spare_runtime)
    told = read_runtime_options(runtime, request.runtime_args, {**environ, **runtime.environment})
    access = find_mount_method(runtime, user_namespace=told.wants_user_namespace)
    if access.needs_namespace:
        require_namespaces()
    if VISIBLE in request.env:
        require_within_grant(request.env[VISIBLE], environ)
    gpus = _gpus(options.gpu, settings, environ)
    # With the variable empty, the job uses the CPU on purpose.
    uses_gpus = gpus.wanted and has_driver(environ) and listed_devices({**environ, **request.env}.get(VISIBLE, "0"))
    gate = Gate(bool(uses_gpus), settings.check if options.check is None else options.check, options.compat)

    located = open_local(image, session, PullOptions(on_manifest=gate.admit, progress=progress), use=use)
    built_for, here = located.facts.architecture, host_platform().architecture
    if built_for not in (None, here) and not _emulates_other_processors():
        raise SifmanError(
            f"{os.fspath(image)} is built for {built_for}, and this node is {here}", code="wrong-platform"
        )
    verdict = gate.admit(located.facts, session)
    libraries = _compat_libraries(located.facts, verdict, options.compat)
    host = Host()
    target = _usable(located, runtime, access, session, host, asked=options.stage)
    runtime_environ = dict(runtime.environment)
    if access.fuse_helper:
        runtime_environ |= fuse_signal_shim(runtime, access.fuse_helper, {**environ, **runtime_environ}) or {}
        if not target.path.is_dir() and is_own_helper_faulty(environ, access.fuse_helper):
            logger.warning("this runtime's FUSE helper hangs on new kernels; sifman runtime install replaces it")
    user_packages = user_packages_of(target.key, environ)
    with ignoring(OSError):  # it must exist to be mounted
        user_packages.parent.mkdir(parents=True, exist_ok=True)
    flags = list(access.flags)
    if not gpus.wanted and has_driver(environ):  # a site may have set "always use nv", or its variable
        flags.append("--no-nv")
        runtime_environ |= {name: "0" for name in _GPU_VARIABLES if name in {**environ, **runtime_environ}}
    if runtime.has_oci_mode and not told.wants_oci_mode:
        flags.append("--no-oci")
    node = HostSetup(runtime, flags, environ, runtime_environ, host, gpus.wanted, user_packages, libraries)
    plan_for = partial(plan_launch, target=target, node=node, settings=settings)
    plan = plan_for(request)
    doubts = [item.text for item in verdict.reasons if item.level == "warn" and item.doubt and not item.compat]
    for note in filter(None, (gpus.note, *doubts[:1] * gate.check, *plan.notes)):
        logger.warning("%s", note)
    return Launch(plan, gpus, verdict, target, plan_for)


def ensure_sandbox(located: LocalImage, runtime: Runtime, session: Session, place: Path | None, why: str = "") -> Path:

    target = located.container
    if target.path.is_dir():
        return target.path
    if located.squashfs_offset is None:
        raise SifmanError(f"cannot stage {target.path}: only squashfs images can be unpacked", code="cannot-unpack")
    if place is None:
        raise SifmanError(
            "found no local folder for a stage", "sifman config set stage_dir FOLDER", code="no-local-disk"
        )
    unsquashfs = find_helper(runtime, "unsquashfs")
    if not unsquashfs:
        raise SifmanError(
            "staging needs unsquashfs, which is not installed",
            "sifman runtime install, which brings it",
            code="missing-program",
        )
    return sandbox.unpack_sandbox(
        target.path,
        located.squashfs_offset,
        target.key,
        place,
        unsquashfs,
        why,
        cpus=usable_cpus(None, session.environ),
    )


def _gpus(flag: bool | None, settings: Settings, environ: Mapping[str, str]) -> GpuChoice:
    gpus = choose_gpus(flag, settings.gpu, has_driver(environ), environ)
    if not (gpus.wanted and scheduler_of(environ) and is_granted(environ)):
        return gpus

    fault = shortfall(environ)
    if fault and flag:
        raise fault
    return replace(gpus, note=f"{fault}; try: {fault.hint}") if fault else gpus


def _compat_libraries(facts: ImageFacts, verdict: CheckResult, flag: bool | None) -> str | None:
    """NGC's images switch them on by making a link at start-up, which a read-only SIF does not allow."""
    if flag is False or not (flag or verdict.needs_compat):
        return None
    folders = compat_folder(facts.contents) if facts.contents else ":".join(COMPAT_FOLDERS)
    if not folders:
        raise SifmanError(
            f"{facts.name} has no forward-compatibility libraries", "leave out --cuda-compat", code="missing-in-image"
        )
    if not flag:
        logger.warning("switched on %s: %s", folders, next(item.text for item in verdict.reasons if item.compat))
    return folders


def _usable(
    located: LocalImage, runtime: Runtime, access: MountMethod, session: Session, host: Host, *, asked: bool
) -> ContainerImage:
    if not asked and (not access.why_not_mountable or located.squashfs_offset is None):
        return located.container

    place = choose_place(session.settings.stage_dir, session.environ, host, asked=asked)
    if place is None and not asked:
        raise SifmanError(
            f"the image must be unpacked, because {access.why_not_mountable}; "
            "but the temporary folders here are in memory",
            "sifman config set stage_dir FOLDER, on a disk; or --stage, to use memory all the same",
            code="no-local-disk",
        )
    return replace(
        located.container,
        path=ensure_sandbox(located, runtime, session, place, "" if asked else access.why_not_mountable or ""),
    )


def _emulates_other_processors() -> bool:
    with ignoring(OSError):
        return any(name.startswith("qemu") for name in os.listdir("/proc/sys/fs/binfmt_misc"))
    return False
