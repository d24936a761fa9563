"""`sifman doctor`: whether containers run on this node, and what to do about each thing that is wrong."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import ignoring
from sifman.base.programs import find_program
from sifman.base.settings import Settings, load_settings, read_assignments
from sifman.base.text import excerpt, format_count, format_list, format_size
from sifman.container.prepare import ExecOptions, prepare
from sifman.gpu.grant import SHORTFALL, choose_gpus, has_driver, scheduler_of
from sifman.gpu.local import shortfall, this_node
from sifman.images.local import key_of
from sifman.images.session import Session
from sifman.launch import sandbox, trial
from sifman.launch.discovery import find_runtime, is_own_helper_faulty, module_command
from sifman.launch.host import Host
from sifman.launch.mount_method import MountMethod, find_mount_method, require_namespaces
from sifman.launch.plan import ExecRequest
from sifman.launch.signal_shim import EXPOSED
from sifman.sif.probe import write_probe_image
from sifman.store.store import Store

_LITTLE_SPACE = 20e9
"""About what pulling one NGC framework image takes."""
_ANOTHER_HELPER = "sifman run --stage; and ask for a squashfuse that is not built on conda-forge's libfuse 3.18"
_SCHEDULERS = {"sbatch": "Slurm", "condor_submit": "HTCondor", "qsub": "PBS or Grid Engine", "bsub": "LSF"}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None = None


def diagnose() -> Iterator[Finding]:
    try:
        settings = load_settings(os.environ)
    except SifmanError as error:
        yield _failure("settings", error, "mend that line")
        return
    origins = sorted({item.origin for item in read_assignments(os.environ).values()})
    yield Finding("settings", "ok", f"from {format_list(origins)}" if origins else "all defaults")
    yield from _containers(settings)
    yield _store(settings.store)
    yield from map(_site_store, settings.site_stores)
    yield _driver(settings)
    schedulers = [name for program, name in _SCHEDULERS.items() if find_program(program, os.environ)]
    job = scheduler_of(os.environ)
    yield Finding("scheduler", "ok", f"inside a job of {job}" if job else format_list(schedulers) or "none found")
    yield Finding("modules", "ok", module_command(os.environ) or "no module system found")


def _failure(check: str, error: SifmanError, remedy: str) -> Finding:
    return Finding(check, "fail", str(error), error.hint or remedy)


def _containers(settings: Settings) -> Iterator[Finding]:
    try:
        runtime = find_runtime(settings, os.environ)
    except SifmanError as error:
        yield _failure("runtime", error, "sifman runtime install")
        return
    yield Finding("runtime", "ok", f"{runtime}{', setuid,' if runtime.is_setuid else ''} at {runtime.program}")
    access = find_mount_method(runtime)
    try:
        if access.needs_namespace:
            require_namespaces()
    except SifmanError as error:
        yield _failure("namespaces", error, "")
        return
    yield Finding("namespaces", "ok", "user namespaces are on" if access.needs_namespace else "not needed")
    try:
        outcome = _try_container(settings)
    except SifmanError as error:
        yield _fuse(access, settings)
        yield _failure("container", error, "sifman --debug doctor, for the details")
        return
    yield _hanging_helper(access) if outcome.helper_hangs else _fuse(access, settings)
    yield from _container(outcome)


def _hanging_helper(access: MountMethod) -> Finding:
    helper = access.fuse_helper or "the FUSE helper"
    remedy = "sifman runtime install" if is_own_helper_faulty(os.environ, helper) else _ANOTHER_HELPER
    detail = f"{helper} hangs: stat of a file in the image got no answer in {trial.STAT_SECONDS} seconds"
    return Finding("fuse", "fail", detail, remedy)


def _fuse(access: MountMethod, settings: Settings) -> Finding:
    if not access.why_not_mountable:
        return Finding("fuse", "ok", access.fuse_helper or "not needed: the kernel mounts images")
    place = sandbox.choose_place(settings.stage_dir, os.environ, Host(), asked=False)
    return Finding(
        "fuse",
        "warn",
        access.why_not_mountable + (f", so sifman unpacks each image once, in {place}" if place else ""),
        "set stage_dir to a local disk; or ask your administrator for Apptainer 1.1+ and /dev/fuse at mode 666",
    )


def _try_container(settings: Settings) -> trial.Trial:
    with wrap_os_error("make a test image"), tempfile.TemporaryDirectory(prefix="sifman-doctor-") as folder:
        image = Path(folder, "probe.sif")
        write_probe_image(image)
        try:
            return trial.try_plan(
                prepare(
                    image,
                    ExecRequest(trial.COMMAND),
                    ExecOptions(gpu=False),
                    Session.with_settings(settings, os.environ),
                ).plan
            )
        finally:
            for place in sandbox.places(settings.stage_dir, os.environ):
                list(sandbox.remove_sandboxes(place, key_of(image)))


def _container(outcome: trial.Trial) -> Iterator[Finding]:
    if outcome.failure:
        about_namespaces = re.search("namespace|mount propagation|setgroups|uid_map", outcome.failure)
        remedy = (
            'ask your administrator: "Please allow user namespaces for Apptainer (sysctl, AppArmor or seccomp)."'
            if about_namespaces
            else "send the output of sifman doctor --json to your administrator"
        )
        yield Finding("container", "fail", f"a test container did not start: {excerpt(outcome.failure, 300)}", remedy)
        return
    yield Finding("container", "ok", "a test container started")
    if outcome.helper_survives is False:
        yield Finding(
            "signals", "warn", EXPOSED, "sifman run --stage, for programs that write a checkpoint on a signal"
        )
    else:
        yield Finding("signals", "ok", "the image stays readable when a whole job is signalled")


def _store(root: Path) -> Finding:
    elsewhere = "sifman config set store FOLDER"
    try:
        count = len(Store(root).digests())
    except SifmanError as error:
        return _failure("store", error, elsewhere)
    existing = next(folder for folder in (root / "tmp", root, *root.parents) if os.path.isdir(folder))
    free = shutil.disk_usage(existing).free
    detail = f"{root}: {format_count(count, 'image')}, {format_size(free)} free"
    if not os.access(existing, os.W_OK):
        return Finding("store", "warn" if count else "fail", f"{detail}, but {existing} is not writable", elsewhere)
    with ignoring(OSError):
        if root.stat().st_mode & 0o002:
            return Finding("store", "warn", f"{detail}, and anybody can write to it", f"chmod o-w {root}")
    if free < _LITTLE_SPACE:
        return Finding("store", "warn", f"{detail}, which is little for GPU images", elsewhere)
    return Finding("store", "ok", detail)


def _site_store(root: Path) -> Finding:
    remedy = "tell your administrator, or mend the setting site_stores"
    if not os.path.isdir(root):
        return Finding("site store", "warn", f"{root} is not there on this node", remedy)
    try:
        return Finding("site store", "ok", f"{root}: {format_count(len(Store(root).digests()), 'image')}")
    except SifmanError as error:
        return Finding("site store", "warn", str(error), remedy)


def _driver(settings: Settings) -> Finding:
    driver = has_driver(os.environ)
    choice = choose_gpus(None, settings.gpu, driver, os.environ)
    detail = "an NVIDIA driver" if driver else "no NVIDIA driver on this node, so containers get no GPU"
    if driver and (machine := this_node(os.environ, quick=False)).driver:
        detail = ", ".join([f"NVIDIA driver {machine.driver}", *dict.fromkeys(card.name for card in machine.cards)])
    if choice.wanted and (fault := shortfall(os.environ)):
        return Finding("driver", "warn", str(fault).removeprefix(f"{SHORTFALL}: "), fault.hint)
    if choice.note:
        remedy = "ask the scheduler for GPUs, as in srun --gres=gpu:1" if driver else "tell your administrator"
        return Finding("driver", "warn", choice.note, remedy)
    return Finding("driver", "ok", detail)
