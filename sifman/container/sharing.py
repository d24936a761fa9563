"""Deciding whether a start uses a shared mount. A container must not be able to tell, and a site must not mind."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from sifman._launcher.attach import LIBC
from sifman.base.log import ignoring, logger
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch import literal
from sifman.launch.mount_method import MountMethod
from sifman.launch.runtime import Runtime
from sifman.launch.runtime_options import RuntimeOptions
from sifman.launch.shared_mount import SharedMount, describe_shared_mount
from sifman.sif import sif_format

_PERMISSIONS = ("allow container dir", "allow container sif", "allow container squashfs")
_LIMITS = ("limit container owners", "limit container groups", "limit container paths")
_OVERFLOW_UID = 65534
"""What the kernel shows for every user whom a namespace does not map."""


@dataclass(frozen=True)
class MountChoice:
    """The shared mount for a start, or None if it has none; and why."""

    shared: SharedMount | None
    reason: str


def choose_mount(
    image: LocalImage,
    runtime: Runtime,
    mount_method: MountMethod,
    runtime_options: RuntimeOptions,
    session: Session,
    *,
    is_unpacked: bool,
) -> MountChoice:
    """Return how a start gets its image. `is_unpacked` says that it runs from a sandbox."""
    helper, offset = mount_method.fuse_helper, image.squashfs_offset
    if is_unpacked:
        obstacle = "the image is unpacked"
    elif not helper:
        obstacle = "the kernel mounts the image"
    elif offset is None:
        obstacle = "the image is no squashfs"
    elif not session.settings.shared_mount:
        obstacle = "the setting shared_mount is off"
    else:
        obstacle = _obstacle_on_node(runtime, mount_method) or _obstacle_in_start(image, runtime, runtime_options)
    if obstacle or not helper or offset is None:
        logger.debug("the start uses no shared mount, because %s", obstacle)
        return MountChoice(shared=None, reason=obstacle)

    def mount_of(part: LocalImage) -> SharedMount:
        return describe_shared_mount(
            part.container.path,
            offset=part.squashfs_offset or 0,
            helper=helper,
            runtime=runtime,
            use_marker=part.stored.store.marker(part.stored.record.digest, "started") if part.stored else None,
            environ=session.environ,
            is_layer=part is image.layer,
        )

    shared = replace(mount_of(image), layer=mount_of(image.layer) if image.layer else None)
    return MountChoice(shared=shared, reason="your containers on this node use one mount, within a job step or a login")


def _obstacle_on_node(runtime: Runtime, mount_method: MountMethod) -> str:
    """Return why no container can use a shared mount with this runtime, or ""."""
    if not mount_method.needs_namespace:
        return f"{runtime} starts containers with root's privileges, which a shared mount would take from it"
    for directive in _PERMISSIONS:
        if runtime.directive(directive) == "no":
            return f"the site has set '{directive} = no'"
    for directive in _LIMITS:
        if runtime.directive(directive):
            return f"the site has set '{directive}'"
    if _has_execution_control_list(runtime):
        return "the site has an execution control list"
    if not runtime.session_folder:
        return f"{runtime} does not say where it mounts"
    if LIBC is None:
        return "this Python has no ctypes"
    if os.geteuid() == _OVERFLOW_UID:
        return "this account cannot be told from others in a user namespace"
    return ""


def _obstacle_in_start(image: LocalImage, runtime: Runtime, runtime_options: RuntimeOptions) -> str:
    """Return why this start needs the runtime to get the image's file, or ""."""
    if runtime_options.needs_own_mount:
        return f"the runtime's option --{runtime_options.needs_own_mount} needs a mount of its own"
    if not literal.survives(str(image.container.path), runtime):
        return f"{runtime} cannot pass the image's name on to the container"
    if _has_several_partitions(image.container.path):
        return "the image has an overlay or a data partition"
    return ""


def _has_execution_control_list(runtime: Runtime) -> bool:
    with ignoring(OSError):
        return bool(re.search(rb"(?m)^\s*activated\s*=\s*true", Path(runtime.control_list_file).read_bytes()))
    return False


def _has_several_partitions(image: Path) -> bool:
    with open(image, "rb") as file:
        descriptors = sif_format.read_header(file).descriptors if sif_format.is_sif(file) else ()
    return sum(descriptor.type == sif_format.PARTITION for descriptor in descriptors) > 1
