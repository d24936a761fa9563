"""`sifman doctor`: whether containers run on this node, and what to do about each thing that is wrong."""

from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import ignoring, logger
from sifman.base.policy import Policy
from sifman.base.programs import find_program
from sifman.base.settings import load_policy, read_assignments, settings_from
from sifman.base.text import excerpt, format_count, format_list, format_size
from sifman.container.gpu_access import GpuAccess
from sifman.container.prepare import ExecOptions, Launch, prepare
from sifman.gpu.grant import NO_DRIVER, scheduler_of
from sifman.gpu.local import this_node
from sifman.gpu.vendor import Vendor
from sifman.images.paths import key_of
from sifman.images.session import Session
from sifman.launch import sandbox, trial
from sifman.launch.discovery import find_runtime, is_own_helper_faulty, module_command
from sifman.launch.host import Host
from sifman.launch.mount_method import MountMethod, find_mount_method, require_namespaces
from sifman.launch.request import ExecRequest
from sifman.launch.shared_mount import RunningKeeper
from sifman.launch.signal_shim import UNPROTECTED_HELPER_WARNING
from sifman.registry.key_check import verifier_for
from sifman.scheduler.slurm import Slurm
from sifman.sif.probe import write_probe_image
from sifman.store.store import Store

_LITTLE_SPACE_BYTES = 20e9
"""About what pulling one NGC framework image takes."""
_LONGEST_QUOTE = 300
_SCHEDULER_BY_PROGRAM = {"sbatch": "Slurm", "condor_submit": "HTCondor", "qsub": "PBS or Grid Engine", "bsub": "LSF"}
_NAMESPACE_COMPLAINTS = "namespace|mount propagation|setgroups|uid_map"
"""A pattern for the words with which the runtimes fail where user namespaces are forbidden."""


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. `doctor --json` prints these fields."""

    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None = None


def diagnose(environ: Mapping[str, str]) -> Iterator[Finding]:
    """Yield the outcome of each check.

    This makes its own session, because settings that cannot be read are a finding here, and not an error.
    """
    try:
        policy = load_policy(environ)
        assignments = read_assignments(environ, policy)
        session = Session.with_settings(settings_from(assignments, environ, policy), environ)
    except SifmanError as error:
        yield _failure("settings", error, "mend that line")
        return
    origins = sorted({assignment.origin for assignment in assignments.values()})
    yield Finding("settings", "ok", f"from {format_list(origins)}" if origins else "all defaults")
    if policy.files:
        yield _check_policy(policy)
    yield from _check_containers(session)
    yield _check_store(session.settings.store)
    yield from map(_check_site_store, session.settings.site_stores)
    yield _check_driver(session)
    yield _check_scheduler(session.environ)
    yield Finding("modules", "ok", module_command(session.environ) or "no module system found")


def _failure(check: str, error: SifmanError, default_remedy: str) -> Finding:
    logger.debug("the check '%s' has failed with the code %s", check, error.code)
    return Finding(check, "fail", str(error), remedy=error.hint or default_remedy)


def _check_policy(policy: Policy) -> Finding:
    """Check that each key can be used, which otherwise shows only when a signed image is pulled."""
    try:
        for key in (key for file in policy.files for rule in file.signatures for key in rule.keys):
            verifier_for(key)
    except SifmanError as error:
        return _failure("policy", error, "tell the site's administrator")
    return Finding("policy", "ok", f"from {format_list([str(file.path) for file in policy.files])}")


# Containers.


def _check_containers(session: Session) -> Iterator[Finding]:
    """Check each thing that a start needs, and stop at the first that is missing. Then start a container."""
    try:
        runtime = find_runtime(session.settings, session.environ)
    except SifmanError as error:
        yield _failure("runtime", error, "sifman runtime install")
        return
    description = f"{runtime}, setuid," if runtime.is_setuid else str(runtime)
    yield Finding("runtime", "ok", f"{description} at {runtime.program}")

    mount_method = find_mount_method(runtime)
    try:
        if mount_method.needs_namespace:
            require_namespaces()
    except SifmanError as error:
        yield _failure("namespaces", error, "")
        return
    yield Finding("namespaces", "ok", "user namespaces are on" if mount_method.needs_namespace else "not needed")

    try:
        outcome, sharing = _start_test_container(session)
    except SifmanError as error:
        yield _check_fuse(mount_method, session)
        yield _failure("container", error, "sifman --debug doctor, for the details")
        return
    yield _hanging_helper(mount_method, session) if outcome.helper_hangs else _check_fuse(mount_method, session)
    if outcome.failure:
        yield _failed_start(outcome.failure)
    else:
        yield Finding("container", "ok", "a test container started")
        yield _check_signals(outcome)
        yield sharing


def _start_test_container(session: Session) -> tuple[trial.Trial, Finding]:
    """Write a tiny image, start it by itself and on a shared mount, and remove it with all that was made of it."""
    with wrap_os_error("make a test image"), tempfile.TemporaryDirectory(prefix="sifman-doctor-") as folder:
        image = Path(folder, "probe.sif")
        write_probe_image(image)
        session = session.with_policy(session.policy.with_own_folder(image.parent))
        try:
            launch = prepare(image, ExecRequest(trial.COMMAND), ExecOptions(gpu=False), session)
            return trial.try_plan(launch.plan), _check_shared_mount(launch)
        finally:
            for place in sandbox.places(session.settings.stage_dir, session.environ):
                list(sandbox.remove_sandboxes(place, key_of(image)))  # it removes them as it is iterated


def _check_shared_mount(launch: Launch) -> Finding:
    shared = launch.mount.shared
    if not shared:
        return Finding("shared mount", "ok", f"not used, because {launch.mount.reason}")
    try:
        shared.ticket().close()
    except OSError as error:
        return Finding("shared mount", "ok", f"not used, because it cannot be made here: {error}")
    try:
        outcome = trial.try_plan(launch.plan_for(ExecRequest(trial.COMMAND_WITHOUT_STAT)), on_shared_mount=True)
    finally:
        RunningKeeper(address=shared.address, image=launch.image.path).end_if_idle()
    if outcome.failure:
        detail = f"a test container did not start on it: {excerpt(outcome.failure, _LONGEST_QUOTE)}"
        return Finding("shared mount", "fail", detail, remedy="sifman config set shared_mount false")
    return Finding("shared mount", "ok", launch.mount.reason)


def _check_fuse(mount_method: MountMethod, session: Session) -> Finding:
    if not mount_method.why_not_mountable:
        return Finding("fuse", "ok", mount_method.fuse_helper or "not needed: the kernel mounts images")
    detail = mount_method.why_not_mountable
    if place := sandbox.choose_place(session.settings.stage_dir, session.environ, Host(), asked=False):
        detail += f", so sifman unpacks each image once, in {place}"
    remedy = "set stage_dir to a local disk; or ask your administrator for Apptainer 1.1+ and /dev/fuse at mode 666"
    return Finding("fuse", "warn", detail, remedy=remedy)


def _hanging_helper(mount_method: MountMethod, session: Session) -> Finding:
    helper = mount_method.fuse_helper or "the FUSE helper"
    if is_own_helper_faulty(session.environ, helper):
        remedy = "sifman runtime install"
    else:
        remedy = "sifman run --stage; and ask for a squashfuse that is not built on conda-forge's libfuse 3.18"
    detail = f"{helper} hangs: stat of a file in the image got no answer in {trial.STAT_SECONDS} seconds"
    return Finding("fuse", "fail", detail, remedy=remedy)


def _failed_start(complaint: str) -> Finding:
    """Return the finding for a container that did not start. `complaint` is what the runtime has printed."""
    if re.search(_NAMESPACE_COMPLAINTS, complaint):
        remedy = 'ask your administrator: "Please allow user namespaces for Apptainer (sysctl, AppArmor or seccomp)."'
    else:
        remedy = "send the output of sifman doctor --json to your administrator"
    detail = f"a test container did not start: {excerpt(complaint, _LONGEST_QUOTE)}"
    return Finding("container", "fail", detail, remedy=remedy)


def _check_signals(outcome: trial.Trial) -> Finding:
    if outcome.helper_survives is False:
        remedy = "sifman run --stage, for programs that write a checkpoint on a signal"
        return Finding("signals", "warn", UNPROTECTED_HELPER_WARNING, remedy=remedy)
    return Finding("signals", "ok", "the image stays readable when a whole job is signalled")


# Stores.


def _check_store(root: Path) -> Finding:
    move_it = "sifman config set store FOLDER"
    try:
        image_count = len(Store(root).digests())
    except SifmanError as error:
        return _failure("store", error, move_it)

    # A pull writes into tmp first. If the store is not there yet, it is made in the nearest folder that is.
    folder = next(path for path in (root / "tmp", root, *root.parents) if os.path.isdir(path))
    free = shutil.disk_usage(folder).free
    detail = f"{root}: {format_count(image_count, 'image')}, {format_size(free)} free"
    if not os.access(folder, os.W_OK):
        detail += f", but {folder} is not writable"
        return Finding("store", "warn" if image_count else "fail", detail, remedy=move_it)
    if _is_world_writable(root):
        return Finding("store", "warn", f"{detail}, and anybody can write to it", remedy=f"chmod o-w {root}")
    if free < _LITTLE_SPACE_BYTES:
        return Finding("store", "warn", f"{detail}, which is little for GPU images", remedy=move_it)
    return Finding("store", "ok", detail)


def _is_world_writable(folder: Path) -> bool:
    with ignoring(OSError), suppress(FileNotFoundError):
        return bool(folder.stat().st_mode & stat.S_IWOTH)
    return False


def _check_site_store(root: Path) -> Finding:
    remedy = "tell your administrator, or mend the setting site_stores"
    if not os.path.isdir(root):
        return Finding("site store", "warn", f"{root} is not there on this node", remedy=remedy)
    try:
        image_count = len(Store(root).digests())
    except SifmanError as error:
        return Finding("site store", "warn", str(error), remedy=remedy)
    return Finding("site store", "ok", f"{root}: {format_count(image_count, 'image')}")


# The driver and the scheduler.


def _check_driver(session: Session) -> Finding:
    access, environ = GpuAccess.choose(None, session), session.environ
    vendor, choice = access.vendor, access.choice
    if vendor and choice.wanted and (error := vendor.find_shortfall(environ)):
        return Finding("driver", "warn", error.cause, remedy=error.hint)
    if choice.note:
        remedy = "ask the scheduler for GPUs, as in srun --gres=gpu:1" if vendor else "tell your administrator"
        return Finding("driver", "warn", choice.note, remedy=remedy)
    if not vendor:
        return Finding("driver", "ok", f"{NO_DRIVER} on this node, so containers get no GPU")
    return Finding("driver", "ok", _describe_driver(vendor, environ))


def _describe_driver(vendor: Vendor, environ: Mapping[str, str]) -> str:
    node = this_node(environ, quick=False)
    models = dict.fromkeys(gpu.name for gpu in node.cards)
    return ", ".join([f"{vendor.name} driver {node.driver}" if node.driver else f"an {vendor.name} driver", *models])


def _check_scheduler(environ: Mapping[str, str]) -> Finding:
    if scheduler := scheduler_of(environ):
        detail = f"inside a job of {scheduler}"
    else:
        detail = format_list(
            [name for program, name in _SCHEDULER_BY_PROGRAM.items() if find_program(program, environ)]
        )
    if Slurm(environ).lacks_gpu_resource():
        detail += "; Slurm has no GPU resource, so a job gets all the GPUs of its nodes"
    return Finding("scheduler", "ok", detail or "none found")
