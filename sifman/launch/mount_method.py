"""How a runtime mounts an image on this node with this process's privileges: by the kernel, by FUSE, or not at all."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring, logger
from sifman.launch.runtime import Runtime

# In the kernel's order. Later ones are unknown to old runtimes, which therefore never ask for them.
_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
    NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT
    SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP
    MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ
""".split()  # noqa: SIM905
_NEWER_CAPABILITIES = ("PERFMON", "BPF", "CHECKPOINT_RESTORE")
_NAMESPACE_SYSCTLS = ("user.max_user_namespaces", "kernel.unprivileged_userns_clone")
_IDENTITY_UID_MAP = ("0", "0", "4294967295")
_FUSE_HELPERS = ("squashfuse_ll", "squashfuse")
_DEFAULT_BINARY_PATH = "$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class MountMethod:
    """The way in which the runtime will mount an image, or the reason why it cannot."""

    flags: tuple[str, ...] = ()
    """The flags that the runtime needs for it."""
    needs_namespace: bool = False
    """Whether the runtime must be able to make a user namespace."""
    fuse_helper: str | None = None
    """The program that will serve the image, if the kernel does not."""
    why_not_mountable: str | None = None
    """Why the runtime cannot mount a SIF here, so that it needs a sandbox."""

    def __str__(self) -> str:
        if self.why_not_mountable:
            return f"a sandbox ({self.why_not_mountable})"
        return f"FUSE ({self.fuse_helper})" if self.fuse_helper else "the kernel"


def find_mount_method(runtime: Runtime, *, user_namespace: bool = False) -> MountMethod:
    """Return how the runtime mounts an image here. A `user_namespace` that the user asks for replaces any privilege."""
    is_root = os.geteuid() == 0
    if user_namespace:
        method = _unprivileged_method(runtime, flags=("--userns",) if is_root else (), needs_namespace=True)
        reason = "a user namespace was asked for"
    elif is_root:
        method, reason = _method_for_root(runtime)
    elif runtime.is_setuid:
        uses_fuse = runtime.product == "apptainer" and runtime.version >= (1, 3)
        method = MountMethod(fuse_helper=find_helper(runtime, *_FUSE_HELPERS) if uses_fuse else None)
        reason = f"{runtime} is setuid"
    else:
        method = _unprivileged_method(runtime, flags=(), needs_namespace=True)
        reason = f"{runtime} is not setuid, and works in a user namespace"
    logger.debug("the mount method is %s, because %s", method, reason)
    return method


def require_namespaces() -> None:
    """Raise an error, with a request to send to the administrator, if this node has switched user namespaces off."""
    for sysctl in _NAMESPACE_SYSCTLS:
        with suppress(OSError):  # few kernels have both
            if Path("/proc/sys", *sysctl.split(".")).read_text().strip() == "0":
                raise SifmanError(
                    f"containers cannot start on this node: user namespaces are blocked ({sysctl} = 0)",
                    f'ask your administrator: "Please raise the sysctl {sysctl}, or install apptainer-suid."',
                    code="no-user-namespaces",
                )


def helper_folders(runtime: Runtime) -> tuple[list[str], list[str]]:
    """Return the folders in which the runtime looks for its helpers before the user's PATH, and those after it."""
    before, has_path, after = (runtime.directive("binary path") or _DEFAULT_BINARY_PATH).partition("$PATH:")
    ahead = [*before.split(":"), runtime.libexec] if has_path else [runtime.libexec, *before.split(":")]
    return [os.path.normpath(folder) for folder in ahead if folder], list(filter(None, after.split(":")))


def find_helper(runtime: Runtime, *names: str) -> str | None:
    """Return the path of the first of these programs that the runtime would find, or None."""
    ahead, behind = helper_folders(runtime)
    search_path = os.pathsep.join(filter(None, (*ahead, runtime.search_path, *behind)))
    return next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)


def _method_for_root(runtime: Runtime) -> tuple[MountMethod, str]:
    """Return the method for root, who lacks some privileges inside another container, and the reason for it."""
    lacking = _lacking_capabilities(runtime)
    if "SYS_ADMIN" in lacking:
        return _unprivileged_method(runtime, flags=("--userns",), needs_namespace=True), "root lacks CAP_SYS_ADMIN"

    # The runtime asks for every capability on root's behalf, and gives up if one is withheld.
    flags = ("--drop-caps", ",".join(f"CAP_{name}" for name in lacking)) if lacking else ()
    if not _is_in_initial_namespace():
        method = _unprivileged_method(runtime, flags=flags, needs_namespace=False)
        return method, "this is root in a user namespace"
    why_not_mountable = None if os.access("/dev/loop-control", os.W_OK) else "this node offers no loop devices"
    return MountMethod(flags=flags, why_not_mountable=why_not_mountable), "this is root"


def _unprivileged_method(runtime: Runtime, *, flags: tuple[str, ...], needs_namespace: bool) -> MountMethod:
    """Return the method for a runtime that may not ask the kernel to mount a squashfs, and so needs FUSE."""
    helper = find_helper(runtime, *_FUSE_HELPERS)
    if not runtime.mounts_with_fuse:
        why_not_mountable = f"{runtime} unpacks a SIF on every start unless it is setuid"
    elif not _can_open("/dev/fuse"):
        why_not_mountable = "/dev/fuse is missing or closed to this user"
    elif not helper:
        why_not_mountable = "squashfuse is not installed"
    else:
        return MountMethod(flags=flags, needs_namespace=needs_namespace, fuse_helper=helper)
    return MountMethod(flags=flags, needs_namespace=needs_namespace, why_not_mountable=why_not_mountable)


def _can_open(device: str) -> bool:
    with ignoring(OSError):  # a device cgroup can refuse what the mode allows
        os.close(os.open(device, os.O_RDWR))
        return True
    return False


def _lacking_capabilities(runtime: Runtime) -> list[str]:
    """Return the capabilities that the runtime knows and this process does not have."""
    match = re.search(rb"(?m)^CapPrm:\s*(\w+)", Path("/proc/self/status").read_bytes())
    if not match:
        return []
    permitted = int(match[1], 16)
    names = list(_CAPABILITIES)
    if runtime.since(singularity=(3, 10), apptainer=(1, 1)):
        names += _NEWER_CAPABILITIES
    return [name for bit, name in enumerate(names) if not permitted & (1 << bit)]


def _is_in_initial_namespace() -> bool:
    """Return whether this process is in the machine's own user namespace, which maps every user ID to itself."""
    with ignoring(OSError):
        return tuple(Path("/proc/self/uid_map").read_text().split()) == _IDENTITY_UID_MAP
    return True
