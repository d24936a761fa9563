"""How a runtime gets at an image on this node, with this process's privileges."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.launch.runtime import Runtime

# In the kernel's order. Later ones are unknown to old runtimes, which therefore never ask for them.
_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
    NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT
    SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP
    MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ
""".split()  # noqa: SIM905
_NEWER_CAPABILITIES = ["PERFMON", "BPF", "CHECKPOINT_RESTORE"]
_NAMESPACE_SWITCHES = ("user.max_user_namespaces", "kernel.unprivileged_userns_clone")
_FUSE_HELPERS = ("squashfuse_ll", "squashfuse")
_BINARY_PATH = "$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class MountMethod:
    flags: tuple[str, ...] = ()
    needs_namespace: bool = False
    fuse_helper: str | None = None
    """The program that will serve the image, if the kernel does not."""
    why_not_mountable: str | None = None
    """Why the runtime cannot mount a SIF here."""


def find_mount_method(runtime: Runtime, *, user_namespace: bool = False) -> MountMethod:
    """Return how the runtime mounts an image here. A `user_namespace` that the user asks for replaces any privilege."""
    flags: tuple[str, ...] = ()
    if os.geteuid() == 0:
        lacking = _lacking_capabilities(runtime)
        if "SYS_ADMIN" in lacking or user_namespace:
            flags = ("--userns",)
        else:
            # The runtime asks for every capability on root's behalf, and gives up if one is withheld.
            flags = ("--drop-caps", ",".join(f"CAP_{name}" for name in lacking)) if lacking else ()
            if _in_first_namespace():
                has_loops = os.access("/dev/loop-control", os.W_OK)
                return MountMethod(flags, why_not_mountable=None if has_loops else "this node offers no loop devices")
    elif runtime.is_setuid and not user_namespace:
        uses_fuse = runtime.product == "apptainer" and runtime.version >= (1, 3)
        return MountMethod(fuse_helper=_fuse_helper(runtime) if uses_fuse else None)

    needs_namespace = os.geteuid() != 0 or "--userns" in flags
    helper = _fuse_helper(runtime)
    if not runtime.mounts_with_fuse:
        obstacle = f"{runtime} unpacks a SIF on every start unless it is setuid"
    elif not _opens("/dev/fuse"):
        obstacle = "/dev/fuse is missing or closed to this user"
    elif not helper:
        obstacle = "squashfuse is not installed"
    else:
        return MountMethod(flags, needs_namespace, helper)
    return MountMethod(flags, needs_namespace, why_not_mountable=obstacle)


def require_namespaces() -> None:
    for switch in _NAMESPACE_SWITCHES:
        with ignoring(OSError):
            if Path("/proc/sys", *switch.split(".")).read_text().strip() == "0":
                raise SifmanError(
                    f"containers cannot start on this node: user namespaces are blocked ({switch} = 0)",
                    f'ask your administrator: "Please raise the sysctl {switch}, or install apptainer-suid."',
                    code="no-user-namespaces",
                )


def helper_folders(runtime: Runtime) -> tuple[list[str], list[str]]:
    """Return the folders in which the runtime looks for its helpers before the user's PATH, and those after it."""
    before, has_path, after = (runtime.directive("binary path") or _BINARY_PATH).partition("$PATH:")
    ahead = [*before.split(":"), runtime.libexec] if has_path else [runtime.libexec, *before.split(":")]
    return [os.path.normpath(folder) for folder in ahead if folder], list(filter(None, after.split(":")))


def find_helper(runtime: Runtime, *names: str) -> str | None:
    """A program, looked for as the runtime looks for it."""
    ahead, behind = helper_folders(runtime)

    folders = os.pathsep.join(filter(None, (*ahead, runtime.search_path, *behind)))
    return next(filter(None, (shutil.which(name, path=folders) for name in names)), None)


def _fuse_helper(runtime: Runtime) -> str | None:
    return find_helper(runtime, *_FUSE_HELPERS)


def _opens(device: str) -> bool:
    with ignoring(OSError):  # a device cgroup can refuse what the mode allows
        os.close(os.open(device, os.O_RDWR))
        return True
    return False


def _lacking_capabilities(runtime: Runtime) -> list[str]:
    found = re.search(r"(?m)^CapPrm:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    held = int(found[1], 16) if found else -1
    names = _CAPABILITIES + (_NEWER_CAPABILITIES if runtime.since(singularity=(3, 10), apptainer=(1, 1)) else [])
    return [name for number, name in enumerate(names) if not held >> number & 1]


def _in_first_namespace() -> bool:
    with ignoring(OSError):
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    return True
