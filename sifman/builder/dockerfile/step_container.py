"""The program that runs one RUN in namespaces of its own, as any user of the image, with one real user id.

The runtime cannot do that: without a range of ids it offers only root and the caller. Here the caller's id is mapped
to the one that the step wants, so the step owns every file. This keeps a recipe's mistakes away from the user's own
files. It is no defence against a hostile recipe, and neither is the runtime.

`main` takes the path of a `StepOrder` in JSON. Without one it only tries whether this node allows the namespaces.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sifman._launcher.attach import call_libc, enter_user_namespace
from sifman.builder.dockerfile.root_emulation import emulate_root

_CLONE_NEWPID, _CLONE_NEWNET = 0x20000000, 0x40000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_MOVE, _MS_REC, _MS_PRIVATE = 0x1, 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
"""A remount must repeat these. statvfs and mount give them the same bits."""
_PR_SET_PDEATHSIG = 1
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_INTERFACE_REQUEST = struct.Struct("16sH22x")

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "fd/0",
    "stdout": "fd/1",
    "stderr": "fd/2",
    "ptmx": "pts/ptmx",
}
_CANNOT_START = 127


class StepOrder(NamedTuple):
    """All that the program is to do."""

    root: str
    """The folder with the stage's files."""
    binds: list[tuple[str, str, bool]]
    """For each, a path on the host, its path in the container, which passes no link, and whether it is writable."""
    uid: int
    gid: int
    has_network: bool
    command: list[str]
    env: dict[str, str]
    workdir: str


def main() -> None:
    """Run the step that the command line names, and exit with its status."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if sys.argv[1:]:
            sys.exit(_run(StepOrder(*json.loads(Path(sys.argv[1]).read_bytes()))))
        _enter_namespaces(0, 0, has_network=True)
        emulate_root()
    except (OSError, ValueError) as error:  # the second is for a base's variable that no environment can hold
        if isinstance(error, OSError) and error.filename:
            sys.stderr.write(f"{error.filename}: {error.strerror}\n")
        else:
            sys.stderr.write(f"{error}\n")
        sys.exit(_CANNOT_START)


def _run(order: StepOrder) -> int:
    """Return the step's status. It is the first process of its namespace, so all that it has started ends with it."""
    _enter_namespaces(order.uid, order.gid, has_network=order.has_network)
    call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    if not (child := os.fork()):
        call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        _enter_root(order)
        _become(order)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


def _enter_namespaces(uid: int, gid: int, *, has_network: bool) -> None:
    enter_user_namespace(uid, gid)
    _mount(None, "/", None, _MS_REC | _MS_PRIVATE)
    call_libc("unshare", _CLONE_NEWPID if has_network else _CLONE_NEWPID | _CLONE_NEWNET)
    if not has_network:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _INTERFACE_REQUEST.pack(b"lo", _IFF_UP))


def _enter_root(order: StepOrder) -> None:
    root = order.root
    _bind(root, root)
    _bind("/sys", f"{root}/sys")
    try:
        _mount("proc", f"{root}/proc", "proc", 0)
    except PermissionError:  # inside another container, which hides parts of its /proc
        _bind("/proc", f"{root}/proc")
    _make_devices(f"{root}/dev")
    for source, target, is_writable in order.binds:
        _bind(source, root + target)
        if not is_writable:
            kept_flags = os.statvfs(source).f_flag & _LOCKED_FLAGS
            _mount(None, root + target, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept_flags)
    # pivot_root fails on a node that runs from memory, and after a bare chroot a step could make no user namespace.
    os.chdir(root)
    _mount(root, "/", None, _MS_MOVE)
    os.chroot(".")


def _make_devices(folder: str) -> None:
    """Make a /dev with only the devices that any program expects. Its /dev/shm is not the node's."""
    _mount("tmpfs", folder, "tmpfs", 0, "mode=755")
    for name in _DEVICES:
        _bind(f"/dev/{name}", f"{folder}/{name}")
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"{folder}/{name}")
    for name in ("shm", "pts"):
        os.mkdir(f"{folder}/{name}")
    with suppress(OSError):  # few steps need a terminal
        _mount("devpts", f"{folder}/pts", "devpts", 0, "newinstance,ptmxmode=0666")


def _become(order: StepOrder) -> None:
    os.chdir(order.workdir)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    emulate_root()
    program = shutil.which(order.command[0], path=order.env.get("PATH", "")) or order.command[0]
    os.execve(program, order.command, order.env)


def _bind(source: str, target: str) -> None:
    if not os.path.lexists(target):  # it lies in /dev
        os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
        Path(target).touch()
    _mount(source, target, None, _MS_BIND | _MS_REC)


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    def encoded(text: str | None) -> bytes | None:
        return None if text is None else os.fsencode(text)

    try:
        call_libc("mount", encoded(source), encoded(target), encoded(kind), flags, encoded(options))
    except OSError as error:
        error.filename = target
        raise
