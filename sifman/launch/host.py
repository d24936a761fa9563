"""The node's files and file systems, looked at in such a way that a dead network mount cannot hang a launch."""

from __future__ import annotations

import itertools
import os
import re
import select
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sifman._launcher.files import link_target
from sifman._launcher.paths import is_within
from sifman.base.links import follow_path
from sifman.base.log import ignoring, logger

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_NETWORK = {"lustre", "gpfs", "nfs", "nfs4", "beegfs", "panfs", "wekafs", "ceph", "fuse.ceph", "fuse.ceph-fuse"}
_NETWORK |= {"cvmfs", "cvmfs2", "fuse.cvmfs", "fuse.cvmfs2"}
_NETWORK |= {"dvs", "cifs", "smb3", "afs", "auristorfs", "pvfs2", "fuse.daos", "fuse.glusterfs", "fuse.quobyte"}
_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_SECRET_OPTION = re.compile(r"[^=]*(pass|secret|token|key)[^=]*=", re.IGNORECASE)
_LOOKS_BEFORE_LISTING = 32
_LONGEST_LISTING = 200_000
_PROBE_SECONDS = 2
_PROBE_SCRIPT = 'n=0; for path do { [ -d "$path/." ] && echo "$n up" || echo "$n gone"; } & n=$((n + 1)); done; wait'
_READ_BYTES = 65536


class FileSystem(NamedTuple):
    """One entry of the mount table."""

    mount_point: str
    kind: str
    """Its type, such as "lustre" or "tmpfs"."""
    options: str = ""
    """The options of the mount and then those of the file system, joined by commas. They may hold a password."""

    @property
    def is_network(self) -> bool:
        """Whether its files are on a server, which may stop answering."""
        return self.kind in _NETWORK

    @property
    def is_memory(self) -> bool:
        """Whether its files take up memory, and no disk."""
        return self.kind in _MEMORY


def parse_mount_table(text: str) -> list[FileSystem]:
    """Return the file systems in a text that has the format of /proc/self/mountinfo."""
    table = []
    for line in text.split("\n"):
        before, _, after = line.partition(" - ")
        mount_fields, system_fields = before.split(" "), after.split(" ")
        if len(mount_fields) > 4 and len(system_fields) > 1:
            escaped_point, kind, source = mount_fields[4], system_fields[0], system_fields[1]
            file_system = FileSystem(
                mount_point=re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), escaped_point),
                kind="cvmfs" if source == "cvmfs2" else kind,  # CVMFS gives only "fuse" as its type
                options=",".join([*mount_fields[5:6], *system_fields[2:3]]),
            )
            table.append(file_system)
    return table


def describe_file_system(path: Path) -> str:
    """Return the type, the mount point and the mount options of the file system that holds a path, for the log.

    Only the mount table is read, so this cannot hang, and the path need not exist. For the same reason no link in the
    path is followed. Options that may hold a secret, such as `password=`, are left out.
    """
    with ignoring(OSError):
        file_system = Host().file_system_of(os.path.abspath(path))
        if file_system.kind:
            options = dict.fromkeys(file_system.options.split(","))
            shown = ",".join(option for option in options if not _SECRET_OPTION.match(option))
            return f"{file_system.kind} at {file_system.mount_point} ({shown})"
    return "an unknown file system"


class Host:
    """This node's files, as one launch sees them. What it has looked at, it remembers.

    Before it touches a network mount or an automounted folder, it has another process try that under a deadline.
    """

    def __init__(self, table: Sequence[FileSystem] | None = None, *, like: Host | None = None) -> None:
        """Read the mount table, unless it is given. A host `like` an earlier one knows which mounts have answered."""
        if like:
            table = like._table
        elif table is None:
            table = parse_mount_table(os.fsdecode(_MOUNT_TABLE.read_bytes()))
        self._table: Sequence[FileSystem] = table
        self._autofs_roots = {entry.mount_point for entry in table if entry.kind == "autofs"}
        self._network_mounts = {entry.mount_point for entry in table if entry.is_network}
        self._is_up: dict[str, bool] = dict(like._is_up) if like else {}
        self._existing: set[str] = set()
        self._real_paths: dict[str, str] = {}
        self._link_targets: dict[str, str | None] = {}
        self._looks_by_folder: Counter[str] = Counter()
        self._links_by_folder: dict[str, set[str]] = {}
        self.unresponsive: list[str] = []
        """The mounts that were probed and did not answer in time."""

    def data_file_systems(self) -> list[str]:
        """Return the network mounts and the autofs roots, without those that lie inside another of them."""
        points = self._autofs_roots | self._network_mounts
        return sorted(point for point in points if not any(is_within(point, other) for other in points - {point, "/"}))

    def file_system_of(self, path: str) -> FileSystem:
        """Return the file system that holds a real path. Of two at one mount point, the later hides the earlier."""
        holders = (entry for entry in reversed(self._table) if is_within(path, entry.mount_point))
        return max(holders, key=lambda entry: len(entry.mount_point), default=FileSystem(mount_point="/", kind=""))

    def probe(self, paths: Iterable[str]) -> None:
        """Find out whether several mounts answer, all at once, so that the dead ones cost one deadline together."""
        unknown = sorted({path for path in paths if self._may_hang(path)} - set(self._is_up))
        if unknown:
            is_up = _probe_in_child(unknown)
            self._is_up |= {path: is_up.get(path, False) for path in unknown}
            self.unresponsive += [path for path in unknown if path not in is_up]

    def resolve(self, path: str) -> str | None:
        """Return the real path, as realpath does; or None if it does not exist, or its mount does not answer."""
        if path not in self._real_paths and (real_path := follow_path("/", path, self._child, self.link_target)):
            self._real_paths[path] = real_path
        return self._real_paths.get(path)

    def exists(self, path: str) -> bool:
        """Return whether a path exists and answers. Its parent must be a real path that is known to exist."""
        if path not in self._existing:
            if self._may_hang(path):
                self.probe([path])
            if not (self._is_up.get(path, True) and os.path.lexists(path)):
                return False
            self._existing.add(path)
        return True

    def link_target(self, path: str) -> str | None:
        """Return the text of a symbolic link, or None if the path is no link."""
        if path not in self._link_targets:
            self._link_targets[path] = link_target(path)
        return self._link_targets[path]

    def may_lead_elsewhere(self, folder: str, name: str) -> bool:
        """Return whether a name in a real folder is a link, or a mount that may not answer.

        A folder that is asked about many names is listed once, because each single look is a request to its server.
        """
        path = f"{folder}/{name}"
        if path in self._network_mounts or path in self._autofs_roots or folder in self._autofs_roots:
            return True
        self._looks_by_folder[folder] += 1
        if self._looks_by_folder[folder] == _LOOKS_BEFORE_LISTING:
            self._list_links(folder)
        if folder in self._links_by_folder:
            return name in self._links_by_folder[folder]
        return self.link_target(path) is not None

    def _list_links(self, folder: str) -> None:
        """Remember all the links in a folder, unless it is too large to be listed to its end."""
        # The folder may be part of an argument that only looks like a path, so a failure is not logged.
        with suppress(OSError), os.scandir(folder) as entries:
            links = {entry.name for entry in itertools.islice(entries, _LONGEST_LISTING) if entry.is_symlink()}
            if next(entries, None) is None:
                self._links_by_folder[folder] = links

    def _child(self, folder: str, name: str) -> str | None:
        path = f"{folder.rstrip('/')}/{name}"
        return path if self.exists(path) else None

    def _may_hang(self, path: str) -> bool:
        if path == "/":
            return False
        return path in self._network_mounts or path in self._autofs_roots or os.path.dirname(path) in self._autofs_roots


def _probe_in_child(paths: Sequence[str]) -> dict[str, bool]:
    """Return whether each path is a folder that can be entered. One that gives no answer in time is left out.

    Other processes do the asking, because a thread that hangs in the kernel would block this process's exec.
    """
    process = subprocess.Popen(
        ["/bin/sh", "-c", _PROBE_SCRIPT, "probe", *paths],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={},
        start_new_session=True,
    )
    assert process.stdout
    output = b""
    deadline = time.monotonic() + _PROBE_SECONDS
    with process:
        while select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            chunk = os.read(process.stdout.fileno(), _READ_BYTES)
            if not chunk:
                break
            output += chunk
        else:
            logger.debug("a mount gave no answer in %d seconds; killing the probe", _PROBE_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)
    return {paths[int(index)]: state == b"up" for index, state in re.findall(rb"(\d+) (\w+)\n", output)}
