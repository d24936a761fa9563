"""The keeper: a small process that mounts one image, and hands that mount to a user's containers on this node.

It mounts in a private user and mount namespace, which takes no root and no fusermount3, and leaves nothing behind.
The FUSE helper runs in a namespace without the mount. So the kernel does the counting: the helper serves until the
keeper and the last container have gone, and then ends by itself. The keeper may thus end at any moment, and for any
reason, without harm to a container. The next start makes a new one.

Its standard input is the socket on which it listens, and its arguments are the fields of `KeeperOrder`. It runs without
site-packages, and imports little because the first start waits for it.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from sifman._launcher.attach import (
    AT_FDCWD,
    ATTACH,
    CLONE_NEWNS,
    HOLD,
    call_libc,
    enter_user_namespace,
    make_mount_points,
    peer_of,
)
from sifman.launch.read_ahead import read_ahead

DESCRIBE = b"describe"
"""Asks a keeper for the path of its image. One that has failed to mount it does not answer."""
END_IF_IDLE = b"end if idle"
"""Asks a keeper to end, unless a container is using its mount. It answers ENDED or IN_USE."""
ENDED = "ended"
IN_USE = "in use"

_HELPER_SECONDS = 10
_CLIENT_SECONDS = 2
_LONGEST_REQUEST = 64
_MOST_HELD = 500
_SYS_OPEN_TREE = 428  # the same on every processor
_OPEN_TREE_CLONE = 0x1
_MS_RDONLY_NOSUID_NODEV = 0x1 | 0x2 | 0x4
_MNT_DETACH = 0x2


class KeeperOrder(NamedTuple):
    """What a keeper is to mount, and for how long. The fields are text, because they are its command line."""

    image: str
    offset: str
    """Where the squashfs starts in the image."""
    helper: str
    mount_point: str
    idle_seconds: str
    use_marker: str
    """A file whose time tells a clean-up on any node that the image is in use, or "" if there is none."""
    access: str = "allow_other"
    """FUSE's option for who may read the mount, or "" for the user alone, in whichever user namespace."""


class _Mount:
    """An image that this process has mounted, with the helper that serves it."""

    def __init__(self, order: KeeperOrder) -> None:
        self._mount_point = os.fsencode(order.mount_point)
        with open(order.image, "rb") as image:
            enter_user_namespace(os.geteuid(), os.getegid())
            make_mount_points(order.mount_point)
            with open("/dev/fuse", "r+b", buffering=0) as device:
                self._mount(device.fileno(), os.path.basename(order.helper), order.access)
                self._helper = self._start_helper(order, image.fileno(), device.fileno())
        if not self.answers():
            self._helper.kill()
            raise OSError(f"{order.helper} does not serve a mount that is handed to it")
        device_number = os.stat(self._mount_point).st_dev
        self._mark = f" {os.major(device_number)}:{os.minor(device_number)} ".encode()
        self._user_namespace = os.open("/proc/self/ns/user", os.O_RDONLY)
        os.close(self._copy())  # a kernel that cannot do this should fail now

    def answers(self) -> bool:
        """Return whether the helper serves the mount. The kernel passes each statfs on to it."""
        answered = threading.Event()

        def ask() -> None:
            with suppress(OSError):
                os.statvfs(self._mount_point)
                answered.set()

        asker = threading.Thread(target=ask, daemon=True)
        asker.start()
        asker.join(_HELPER_SECONDS)
        return answered.is_set()

    def hand_to(self, connection: socket.socket) -> None:
        """Send the descriptors of a MountTicket, and let the helper work on that client's CPUs too."""
        copy = self._copy()
        try:
            with suppress(OSError):
                self._add_cpus(os.sched_getaffinity(peer_of(connection)[0]))
            socket.send_fds(connection, [b"mounted"], [self._user_namespace, copy])
        finally:
            os.close(copy)

    def is_in_use(self) -> bool:
        """Return whether any other process has the mount in its namespace."""
        for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(os.getpid())}:
            with suppress(OSError), open(f"/proc/{pid}/mountinfo", "rb") as table:  # it may be hidden, or gone
                if self._mark in table.read():
                    return True
        return False

    def _mount(self, device: int, helper_name: str, access: str) -> None:
        options = f"fd={device},rootmode=40000,user_id={os.geteuid()},group_id={os.getegid()},{access}".rstrip(",")
        source = os.fsencode(helper_name)
        call_libc("mount", source, self._mount_point, b"fuse." + source, _MS_RDONLY_NOSUID_NODEV, options.encode())

    def _start_helper(self, order: KeeperOrder, image: int, device: int) -> subprocess.Popen[bytes]:
        def leave_mount_and_ignore_signals() -> None:
            call_libc("unshare", CLONE_NEWNS)
            call_libc("umount2", self._mount_point, _MNT_DETACH)
            # A scheduler signals every process of a job, and the program may need its image to write a checkpoint.
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                signal.signal(number, signal.SIG_IGN)

        # As with the runtime's own mount, the image's files belong to the user.
        options = f"uid={os.geteuid()},gid={os.getegid()},offset={order.offset}"
        return subprocess.Popen(
            [order.helper, "-f", "-o", options, f"/proc/self/fd/{image}", f"/dev/fd/{device}"],
            stdin=subprocess.DEVNULL,
            pass_fds=(image, device),
            preexec_fn=leave_mount_and_ignore_signals,
        )

    def _copy(self) -> int:
        """Return the descriptor of a copy of the mount, which is attached nowhere yet."""
        return call_libc("syscall", _SYS_OPEN_TREE, AT_FDCWD, self._mount_point, _OPEN_TREE_CLONE | os.O_CLOEXEC)

    def _add_cpus(self, cpus: set[int]) -> None:
        """Let the helper run on more CPUs. It would otherwise serve all ranks from the core of the first."""
        allowed = os.sched_getaffinity(0)
        if not cpus <= allowed:
            for thread in (0, *map(int, os.listdir(f"/proc/{self._helper.pid}/task"))):
                os.sched_setaffinity(thread, allowed | cpus)


class _Keeper:
    """Answers the requests on a socket, until the mount is idle or dead.

    If mounting has failed, it answers with the reason for as long, so that not every start tries again.
    """

    def __init__(self, listener: socket.socket, order: KeeperOrder) -> None:
        self._listener = listener
        self._order = order
        self._mount: _Mount | None = None
        self._failure = ""
        self._held: list[tuple[int, int]] = []
        """The descriptors that it holds, each after the ID of the process that sent it. The oldest comes first."""
        try:
            self._mount = _Mount(order)
        except (OSError, subprocess.SubprocessError) as error:
            self._failure = str(error)
        else:
            threading.Thread(target=read_ahead, args=[order.mount_point], daemon=True).start()
        self._next_check = time.monotonic() + float(order.idle_seconds)
        self._was_used = False

    def serve(self) -> None:
        """Return when the keeper should end."""
        while self._listener.fileno() >= 0:
            if select.select([self._listener], [], [], max(self._next_check - time.monotonic(), 0))[0]:
                with suppress(ConnectionError, socket.timeout), self._listener.accept()[0] as connection:
                    self._answer(connection)
            if time.monotonic() >= self._next_check:
                self._end_if_unused()
            self._release_held()

    def _answer(self, connection: socket.socket) -> None:
        pid, uid = peer_of(connection)
        if uid != os.geteuid():  # an abstract socket has no mode that would keep others out
            return
        connection.settimeout(_CLIENT_SECONDS)
        request, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_REQUEST, 1)
        self._held += [(pid, descriptor) for descriptor in descriptors]
        if request == HOLD:
            connection.send(b"held")
        elif request == DESCRIBE and self._mount:
            connection.send(os.fsencode(self._order.image))
        elif request == END_IF_IDLE:
            is_in_use = self._mount is not None and self._mount.is_in_use()
            if not is_in_use:
                self._listener.close()
            connection.send((IN_USE if is_in_use else ENDED).encode())
        elif request == ATTACH and not self._mount:
            connection.send(os.fsencode(self._failure))
        elif request == ATTACH and self._mount and self._mount.answers():
            self._mount.hand_to(connection)
            self._was_used = True
        elif request == ATTACH:
            self._listener.close()  # the client then starts a new keeper

    def _release_held(self) -> None:
        """Close the descriptors of processes that have ended. Past a limit, those of the oldest go too."""
        kept = [(pid, descriptor) for pid, descriptor in self._held[-_MOST_HELD:] if os.path.exists(f"/proc/{pid}")]
        for _, descriptor in set(self._held) - set(kept):
            os.close(descriptor)
        self._held = kept

    def _end_if_unused(self) -> None:
        """End, unless a container has started since the last check, or is running."""
        is_in_use = self._mount is not None and self._mount.is_in_use()
        if not (is_in_use or self._was_used):
            self._listener.close()
        elif is_in_use and self._order.use_marker:
            with suppress(OSError):  # the store may be read-only
                os.utime(self._order.use_marker)
        self._was_used = is_in_use
        self._next_check = time.monotonic() + float(self._order.idle_seconds)


def main() -> None:
    """Be the keeper that the command line describes."""
    if os.fork():  # the caller becomes the runtime, which must not have a child that it does not know
        os._exit(0)
    # Ending on SIGTERM harms no container, and spares the scheduler its wait before SIGKILL.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # these only warn a job
        signal.signal(number, signal.SIG_IGN)
    _Keeper(socket.socket(fileno=sys.stdin.fileno()), KeeperOrder(*sys.argv[1:])).serve()
