"""Attaching a shared mount to this process, so that the runtime which it becomes finds the image as a folder.

A keeper (`launch/mount_keeper.py`) has mounted the image in a private user namespace, and listens on an abstract
socket. It hands out that namespace and a copy of the mount. The copy goes into a new copy of the caller's own mount
namespace, so the runtime sees all other files just as the caller does.
"""

from __future__ import annotations

import _socket  # `socket` takes longer to load than all the rest of a start's modules together
import os
import struct

try:
    import ctypes

    LIBC: ctypes.CDLL | None = ctypes.CDLL(None, use_errno=True)
except ImportError:  # a site's Python may have been built without libffi, or the node may lack that library
    LIBC = None

ATTACH = b"attach"
"""Asks a keeper for the mount. It answers with two descriptors, or with the reason why it has none."""
HOLD = b"hold"
"""Asks a keeper to keep the descriptor that comes with the request open for as long as the sender lives."""

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
AT_FDCWD = -100
_SYS_MOVE_MOUNT = 429  # the same on every processor. Only the newest C libraries have a function for it
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_DESCRIPTORS = struct.Struct("2i")
_CREDENTIALS = struct.Struct("iII")
_MOUNT_SECONDS = 30
_LONGEST_ANSWER = 8192


def call_libc(function: str, *arguments: int | bytes | None) -> int:
    """Return the result of a function of the C library, or raise OSError with the function's name."""
    result: int = getattr(LIBC, function)(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def enter_user_namespace(uid: int, gid: int) -> None:
    """Move to a new mount namespace, and to a new user namespace in which the user and the group have these ids."""
    maps = {"setgroups": "deny", "uid_map": f"{uid} {os.geteuid()} 1", "gid_map": f"{gid} {os.getegid()} 1"}
    call_libc("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
            file.write(text)


def peer_of(connection: _socket.socket) -> tuple[int, int]:
    """Return the process ID and the user ID at the other end of a connection."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid


def ask_keeper(address: str, request: bytes, seconds: float, *descriptors: int) -> tuple[str, tuple[int, ...]]:
    """Return a keeper's answer, and the descriptors that came with it. ConnectionError says that none is there."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(seconds)
        connection.connect(f"\0{address}")
        if peer_of(connection)[1] != os.geteuid():
            raise PermissionError("another user has taken its socket's name")
        rights = struct.pack(f"{len(descriptors)}i", *descriptors)
        connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
        room = _socket.CMSG_SPACE(_DESCRIPTORS.size)
        answer, attachments, _, _ = connection.recvmsg(_LONGEST_ANSWER, room, _socket.MSG_CMSG_CLOEXEC)
    finally:
        connection.close()
    if not answer:
        raise ConnectionResetError("its keeper has ended")
    return os.fsdecode(answer), tuple(memoryview(attachments[0][2]).cast("i")) if attachments else ()


class MountTicket:
    """The descriptors with which one process can attach a shared mount. The mount lives at least as long as they do."""

    def __init__(self, address: str) -> None:
        """Get them from the keeper at `address`, or raise OSError with the reason why it has none."""
        self.layer: MountTicket | None = None
        """The ticket for a package layer's mount, which is attached and closed together with this one."""
        answer, descriptors = ask_keeper(address, ATTACH, _MOUNT_SECONDS)
        if len(descriptors) != 2:
            for descriptor in descriptors:
                os.close(descriptor)
            raise OSError(answer)
        self._address = address
        self._user_namespace, self._mount = descriptors

    def attach(self, mount_point: str) -> None:
        """Move this process, which must have one thread, to where the image lies at `mount_point`."""
        call_libc("setns", self._user_namespace, CLONE_NEWUSER)
        call_libc("unshare", CLONE_NEWNS)
        self._keep_namespace_alive()
        mounts = {mount_point: self._mount}
        if self.layer:
            mounts[layer_mount_point(mount_point)] = self.layer._mount
        make_mount_points(*mounts)
        for target, mount in mounts.items():
            call_libc("syscall", _SYS_MOVE_MOUNT, mount, b"", AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)

    def close(self) -> None:
        """Close the descriptors. A process that has attached the mount keeps it."""
        os.close(self._user_namespace)
        os.close(self._mount)
        if self.layer:
            self.layer.close()

    def _keep_namespace_alive(self) -> None:
        """Make this process's mount namespace outlast the runtime's move to one of its own.

        Apptainer finds its files through /proc/self/exe, which loses the path of its mount when the namespace ends.
        """
        namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        try:
            ask_keeper(self._address, HOLD, _MOUNT_SECONDS, namespace)
        except OSError:  # the keeper has just been killed, so the runtime must hold it
            os.set_inheritable(namespace, True)
        else:
            os.close(namespace)


def layer_mount_point(mount_point: str) -> str:
    """Return where a package layer is attached, beside its base's mount point."""
    return f"{mount_point}-layer"


def make_mount_points(*mount_points: str) -> None:
    """Make folders in this mount namespace alone, by covering their parent with a tmpfs that has the same folders."""
    parent = os.path.dirname(mount_points[0])
    names = {*os.listdir(parent), *map(os.path.basename, mount_points)}
    call_libc("mount", b"tmpfs", os.fsencode(parent), b"tmpfs", 0, b"mode=755")
    for name in names:
        os.mkdir(os.path.join(parent, name))
        os.chmod(os.path.join(parent, name), 0o755)
