"""From IMAGE and a request to a launch plan: examine the node, get the image, unpack it if need be, and plan."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.cpus import usable_cpus
from sifman.base.errors import SifmanError
from sifman.base.folders import current_folder
from sifman.base.gpu_setup import GpuSetup
from sifman.base.log import logger
from sifman.base.oci import Progress, no_progress
from sifman.base.platform import host_platform
from sifman.base.settings import Settings
from sifman.container.compatibility import LaunchCheck
from sifman.container.driver_libraries import fit_driver_libraries
from sifman.container.gpu_access import GpuAccess
from sifman.container.presets.applying import Presets
from sifman.container.sharing import MountChoice, choose_mount
from sifman.container.user_packages import notes_on_other_checkouts, prepare_user_packages
from sifman.gpu.grant import GpuChoice
from sifman.gpu.reasons import CheckResult
from sifman.gpu.requirements import COMPAT_FOLDERS, compat_folder
from sifman.images.facts import ImageFacts
from sifman.images.local import LocalImage, open_local
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch import sandbox
from sifman.launch.container_image import ContainerImage
from sifman.launch.discovery import find_runtime, is_own_helper_faulty
from sifman.launch.explanation import log_plan
from sifman.launch.host import Host
from sifman.launch.mount_method import MountMethod, find_helper, find_mount_method, require_namespaces
from sifman.launch.node_libraries import LibraryMounts
from sifman.launch.plan import HostSetup, Plan, plan_launch
from sifman.launch.request import ExecRequest
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import RuntimeOptions, read_runtime_options
from sifman.launch.signal_shim import fuse_signal_shim
from sifman.launch.variables import identity_variables
from sifman.store.store import Use


@dataclass(frozen=True)
class ExecOptions:
    """How to start a container, beside the request itself. None leaves a choice to sifman and the settings."""

    gpu: bool | None = None
    """Whether the container gets the GPUs."""
    compat: bool | None = None
    """Whether to switch on the image's CUDA forward-compatibility libraries."""
    check: bool | None = None
    """Whether to refuse an image that is certain to fail on this node."""
    stage: bool = False
    """Whether to run from a sandbox although the image could be mounted."""
    spare_runtime: str | None = None
    """A runtime to use if there is no other: the one that the author of a module had."""
    is_build_step: bool = False
    """Whether the start makes an image, into which no default preset and no name of its base may find its way."""

    def under(self, settings: Settings) -> ExecOptions:
        """Return a user's options without those whose settings the site's policy fixes."""
        gpu, check = settings.unless_fixed("gpu", self.gpu), settings.unless_fixed("check", self.check)
        return replace(self, gpu=gpu, check=check)


@dataclass(frozen=True)
class Launch:
    """A start that is ready to be carried out, with what was found out on the way."""

    plan: Plan
    gpus: GpuChoice
    verdict: CheckResult
    """Whether the image suits this node."""
    image: ContainerImage
    """The image as the runtime gets it: a file, or a sandbox."""
    source: LocalImage
    """The image as it was found, before any sandbox was made of it."""
    mount: MountChoice
    setup: HostSetup
    presets: Presets
    settings: Settings = field(repr=False)

    def plan_for(self, request: ExecRequest) -> Plan:
        """Return the plan for another start of the same image on this node."""
        request = self.presets.under(self.source.defaults.under(request))
        runtime_options = read_runtime_options(self.setup.runtime, request.runtime_args, self.setup.environ)
        return plan_launch(request, runtime_options, self.image, self.setup, self.settings)


def prepare(
    image: str | os.PathLike[str],
    request: ExecRequest,
    options: ExecOptions,
    session: Session,
    *,
    use: Use = "started",
    progress: Progress = no_progress,
) -> Launch:
    """Return the launch of a request in IMAGE, which is pulled and unpacked if need be. Nothing is started yet.

    `use` is what the store records about the image. `progress` is told how a pull is getting on.
    """
    # 1. Examine the node. All that can fail quickly comes before a download of minutes.
    current_folder()
    runtime = find_runtime(session.settings, session.environ, options.spare_runtime)
    chosen_presets = Presets.choose(request.presets, session.environ, with_defaults=not options.is_build_step)
    runtime_options = _runtime_options(runtime, chosen_presets.under(request), session.environ)
    mount_method = _usable_mount_method(runtime, runtime_options)
    gpus = GpuAccess.choose(options.gpu, session).checked_against_grant(session.environ, must_succeed=bool(options.gpu))
    gpus.require_within_grant(request.env, session.environ)

    # 2. Get the image, and check it against the node: once before its layers are downloaded, and once on disk.
    launch_check = _launch_check(gpus, request, options, session)
    local_image = open_local(
        image, session, PullOptions(on_manifest=launch_check.require_compatible, progress=progress), use=use
    )
    _require_runnable_architecture(local_image, os.fspath(image))
    presets, libraries = chosen_presets.fitted_to(local_image, session.environ, check=launch_check.check)
    request = presets.under(_with_environment(request, local_image, runtime_options))
    if presets != chosen_presets:  # a default one is left out, and its runtime arguments with it
        runtime_options = _runtime_options(runtime, request, session.environ)
    _require_binds_for(libraries, runtime_options)
    gpus.require_within_grant(request.env, session.environ)
    facts = local_image.facts.with_recorded_software(session) if gpus.choice.wanted else local_image.facts
    verdict = launch_check.require_compatible(facts, session)
    compat_libraries = _compat_libraries(facts, verdict, options.compat)
    gpu_setup = gpus.setup(facts.software, runtime_options, session.environ)
    if "nv" in gpu_setup.switched_on and runtime_options.allows_binds:
        must_compute = launch_check.check and launch_check.gpus and not compat_libraries
        libraries = libraries.before(
            fit_driver_libraries(local_image, runtime, session.environ, must_compute=must_compute)
        )

    # 3. Prepare the node: a sandbox or a shared mount, the signal shims, and the folder for the user's packages.
    host = Host()
    container_image = _file_or_sandbox(local_image, runtime, mount_method, host, session, asked=options.stage)
    mount = choose_mount(
        local_image, runtime, mount_method, runtime_options, session, is_unpacked=container_image.path.is_dir()
    )
    setup = HostSetup(
        runtime=runtime,
        host=host,
        flags=_runtime_flags(runtime, runtime_options, mount_method),
        caller_environ=session.environ,
        runtime_variables=presets.module_variables
        | _runtime_variables(runtime, mount_method, gpu_setup, session.environ),
        gpus=gpu_setup,
        user_packages=prepare_user_packages(container_image, session, host),
        compat_libraries=compat_libraries,
        shared_mount=mount.shared,
        libraries=libraries,
        has_user_namespace=mount_method.needs_namespace,
        identity={} if options.is_build_step else identity_variables(local_image.name, local_image.top_digest),
    )
    _warn_of_faulty_helper(mount_method, container_image, session.environ)

    # 4. Plan the start, and tell the user what may go wrong.
    plan = plan_launch(request, runtime_options, container_image, setup, session.settings)
    log_plan(plan)
    doubt = _first_doubt(verdict) if launch_check.check else None
    for note in filter(None, (gpus.choice.note, doubt, *notes_on_other_checkouts(setup.user_packages), *plan.notes)):
        logger.warning("%s", note)
    return Launch(
        plan=plan,
        gpus=gpus.choice,
        verdict=verdict,
        image=container_image,
        source=local_image,
        mount=mount,
        setup=setup,
        presets=presets,
        settings=session.settings,
    )


# 1. Examine the node.


def _runtime_options(runtime: Runtime, request: ExecRequest, environ: Mapping[str, str]) -> RuntimeOptions:
    options = read_runtime_options(runtime, request.runtime_args, {**environ, **runtime.environment})
    logger.debug("with %d --runtime-arg, the runtime works with %s", len(request.runtime_args), options)
    return options


def _usable_mount_method(runtime: Runtime, runtime_options: RuntimeOptions) -> MountMethod:
    """Return the mount method, or raise an error if it needs a user namespace and the node allows none."""
    mount_method = find_mount_method(runtime, user_namespace=runtime_options.wants_user_namespace)
    if mount_method.needs_namespace:
        require_namespaces()
    return mount_method


# 2. Get the image, and check it.


def _launch_check(gpus: GpuAccess, request: ExecRequest, options: ExecOptions, session: Session) -> LaunchCheck:
    return LaunchCheck(
        gpus=gpus.will_use_gpus(request.env, session.environ),
        check=session.settings.check if options.check is None else options.check,
        compat=options.compat,
    )


def _with_environment(request: ExecRequest, image: LocalImage, runtime_options: RuntimeOptions) -> ExecRequest:
    """Return the request with the binds and variables of the project's environment, if IMAGE is one."""
    if image.layer and not runtime_options.allows_binds:
        raise SifmanError(
            "an environment's packages must be mounted, and this site lets users mount nothing",
            "sifman pull -o project.sif . and run that file",
            code="unusable-path",
        )
    return image.defaults.under(request)


def _require_binds_for(libraries: LibraryMounts, runtime_options: RuntimeOptions) -> None:
    if libraries.binds and not runtime_options.allows_binds:
        raise SifmanError(
            "a preset's libraries must be mounted, and this site lets users mount nothing",
            "--with none",
            code="preset-unusable",
        )


def _require_runnable_architecture(image: LocalImage, name: str) -> None:
    """Raise an error if the image is for another processor, unless this node has an emulator."""
    built_for, node_has = image.facts.architecture, host_platform().architecture
    if built_for in (None, node_has):
        return
    if not _emulates_other_processors():
        raise SifmanError(f"{name} is built for {built_for}, and this node is {node_has}", code="wrong-platform")
    logger.debug("the image is built for %s, and this %s node has QEMU to run it", built_for, node_has)


def _emulates_other_processors() -> bool:
    with suppress(OSError):  # a kernel without binfmt_misc
        return any(name.startswith("qemu") for name in os.listdir("/proc/sys/fs/binfmt_misc"))
    return False


def _compat_libraries(facts: ImageFacts, verdict: CheckResult, flag: bool | None) -> str | None:
    """Return the image's folders of forward-compatibility libraries, if `--cuda-compat` or the driver calls for them.

    NGC's images switch them on by making a link at start-up, which a read-only SIF does not allow.
    """
    is_wanted = verdict.needs_compat if flag is None else flag
    if not is_wanted:
        return None
    folders = compat_folder(facts.contents) if facts.contents else ":".join(COMPAT_FOLDERS)
    if not folders:
        raise SifmanError(
            f"{facts.name} has no forward-compatibility libraries",
            "leave out --cuda-compat",
            code="missing-in-image",
        )
    if flag:
        logger.debug("switched on %s, because --cuda-compat was given", folders)
    else:
        logger.warning("switched on %s: %s", folders, next(reason.text for reason in verdict.reasons if reason.compat))
    return folders


def _first_doubt(verdict: CheckResult) -> str | None:
    """Return the first reason why the image may not run. Forward compatibility has had a warning of its own."""
    for reason in verdict.reasons:
        if reason.level in ("warn", "fail") and reason.doubt and not reason.compat:
            return reason.text
    return None


# 3. Prepare the node.


def _file_or_sandbox(
    image: LocalImage,
    runtime: Runtime,
    mount_method: MountMethod,
    host: Host,
    session: Session,
    *,
    asked: bool,
) -> ContainerImage:
    """Return the image as it is; or its sandbox, if the user has `asked` for one or the runtime cannot mount it."""
    if not asked and not mount_method.why_not_mountable:
        return image.container
    if not asked and image.squashfs_offset is None:
        logger.debug("%s is no squashfs that could be unpacked, so the runtime gets it as it is", image.container.path)
        return image.container

    reason = None if asked else mount_method.why_not_mountable
    logger.debug("the container runs from a sandbox, because %s", reason or "--stage was given")
    place = sandbox.choose_place(session.settings.stage_dir, session.environ, host, asked=asked)
    if place is None and not asked:
        raise SifmanError(
            f"the image must be unpacked, because {reason}; but the temporary folders here are in memory",
            "sifman config set stage_dir FOLDER, on a disk; or --stage, to use memory all the same",
            code="no-local-disk",
        )
    container = replace(image.container, path=ensure_sandbox(image, runtime, session, place, reason))
    if image.layer and container.layer:
        layer_sandbox = ensure_sandbox(image.layer, runtime, session, place, reason)
        container = replace(container, layer=replace(container.layer, path=layer_sandbox))
    return container


def ensure_sandbox(
    image: LocalImage,
    runtime: Runtime,
    session: Session,
    place: Path | None,
    reason: str | None = None,
) -> Path:
    """Return the root of the image's sandbox in `place`, after unpacking it if need be. A folder is its own sandbox.

    `reason` tells a user who did not ask for a sandbox why one is made.
    """
    path = image.container.path
    if path.is_dir():
        return path
    if image.squashfs_offset is None:
        raise SifmanError(f"cannot stage {path}: only squashfs images can be unpacked", code="cannot-unpack")
    if place is None:
        raise SifmanError(
            "found no local folder for a stage",
            "sifman config set stage_dir FOLDER",
            code="no-local-disk",
        )
    unsquashfs = find_helper(runtime, "unsquashfs")
    if not unsquashfs:
        raise SifmanError(
            "staging needs unsquashfs, which is not installed",
            "sifman runtime install, which brings it",
            code="missing-program",
        )
    return sandbox.unpack_sandbox(
        path,
        offset=image.squashfs_offset,
        key=image.container.key,
        place=place,
        unsquashfs=unsquashfs,
        reason=reason,
        cpus=usable_cpus(None, session.environ),
    )


def _runtime_flags(runtime: Runtime, runtime_options: RuntimeOptions, mount_method: MountMethod) -> list[str]:
    """Return the flags that the runtime needs on this node, whatever the request."""
    flags = list(mount_method.flags)
    if runtime.has_oci_mode and not runtime_options.wants_oci_mode:
        flags.append("--no-oci")
    return flags


def _runtime_variables(
    runtime: Runtime,
    mount_method: MountMethod,
    gpus: GpuSetup,
    environ: Mapping[str, str],
) -> dict[str, str]:
    """Return the variables that the runtime itself needs, after writing the signal shims to which they lead."""
    variables = dict(runtime.environment)
    if mount_method.fuse_helper:
        variables |= fuse_signal_shim(runtime, mount_method.fuse_helper, {**environ, **variables}) or {}
    return variables | gpus.runtime_variables({**environ, **variables})


def _warn_of_faulty_helper(mount_method: MountMethod, image: ContainerImage, environ: Mapping[str, str]) -> None:
    helper = mount_method.fuse_helper
    if helper and not image.path.is_dir() and is_own_helper_faulty(environ, helper):
        logger.warning("this runtime's FUSE helper hangs on new kernels; sifman runtime install replaces it")
