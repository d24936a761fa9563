"""The node's files, looked at in such a way that a dead network mount cannot hang a launch."""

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
from pathlib import Path
from typing import NamedTuple

from sifman.base.links import follow
from sifman.base.log import ignoring

_NETWORK = {"lustre", "gpfs", "nfs", "nfs4", "beegfs", "panfs", "wekafs", "ceph", "fuse.ceph", "fuse.ceph-fuse"}
_NETWORK |= {"cvmfs", "cvmfs2", "fuse.cvmfs", "fuse.cvmfs2"}
_NETWORK |= {"dvs", "cifs", "smb3", "afs", "auristorfs", "pvfs2", "fuse.daos", "fuse.glusterfs", "fuse.quobyte"}
_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_PROBE_SECONDS = 2
_LOOKS_BEFORE_LISTING = 32
_LONGEST_LISTING = 200_000
_PROBE = 'n=0; for path do { [ -d "$path/." ] && echo "$n up" || echo "$n gone"; } & n=$((n + 1)); done; wait'


class FileSystem(NamedTuple):
    point: str
    kind: str

    @property
    def is_network(self) -> bool:
        return self.kind in _NETWORK

    @property
    def is_memory(self) -> bool:
        return self.kind in _MEMORY


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parse_mount_table(text: str) -> list[FileSystem]:
    """Read the format of /proc/self/mountinfo."""
    table = []
    for line in text.split("\n"):
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) > 4 and len(after) > 1:
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), before[4])
            table.append(FileSystem(point, "cvmfs" if after[1] == "cvmfs2" else after[0]))
    return table


class Host:
    def __init__(self, table: Sequence[FileSystem] | None = None) -> None:
        if table is None:
            table = parse_mount_table(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))
        self._table = table
        self._autofs = {item.point for item in table if item.kind == "autofs"}
        self._network = {item.point for item in table if item.is_network}
        self._answers: dict[str, bool] = {}
        self._present: set[str] = set()
        self._real: dict[str, str] = {}
        self._targets: dict[str, str | None] = {}
        self._looks: Counter[str] = Counter()
        self._links: dict[str, set[str]] = {}
        self.silent: list[str] = []
        """Mounts that were asked and did not answer in time."""

    def data_file_systems(self) -> list[str]:
        """The network mounts and autofs roots, without those inside another one."""
        points = self._autofs | self._network
        return sorted(point for point in points if not any(within(point, other) for other in points - {point, "/"}))

    def file_system_of(self, path: str) -> FileSystem:
        holders = (item for item in reversed(self._table) if within(path, item.point))
        return max(holders, key=lambda item: len(item.point), default=FileSystem("/", ""))

    def probe(self, paths: Iterable[str]) -> None:
        """Ask several mounts at once, so that dead ones cost one deadline together."""
        unknown = sorted({path for path in paths if self._is_risky(path)} - set(self._answers))
        if unknown:
            answers = _ask(unknown)
            self._answers |= {path: answers.get(number, False) for number, path in enumerate(unknown)}
            self.silent += [path for number, path in enumerate(unknown) if number not in answers]

    def resolve(self, path: str) -> str | None:
        """The real path, like realpath. None if it does not exist, or lies on a mount that does not answer."""
        if path not in self._real and (real := follow("/", path, self._child, self.link)):
            self._real[path] = real
        return self._real.get(path)

    def exists(self, path: str) -> bool:
        """For a path whose parent is real, and known to exist."""
        if path not in self._present:
            if self._is_risky(path):
                self.probe([path])
            if not (self._answers.get(path, True) and os.path.lexists(path)):
                return False
            self._present.add(path)
        return True

    def link(self, path: str) -> str | None:
        if path not in self._targets:
            try:
                self._targets[path] = os.readlink(path)
            except OSError:
                self._targets[path] = None
        return self._targets[path]

    def may_lead_elsewhere(self, folder: str, name: str) -> bool:
        """Return whether a name in a real folder is a link, or a mount that may not answer.

        A folder that is asked about many names is listed once, because each single look is a request to its server.
        """
        path = f"{folder}/{name}"
        if path in self._network or path in self._autofs or folder in self._autofs:
            return True
        self._looks[folder] += 1
        if self._looks[folder] == _LOOKS_BEFORE_LISTING:
            with ignoring(OSError), os.scandir(folder) as entries:
                links = {entry.name for entry in itertools.islice(entries, _LONGEST_LISTING) if entry.is_symlink()}
                if next(entries, None) is None:
                    self._links[folder] = links
        return name in self._links[folder] if folder in self._links else self.link(path) is not None

    def links_in(self, folder: str, most: int) -> list[str]:
        with ignoring(OSError), os.scandir(folder) as entries:
            return sorted(entry.name for entry in itertools.islice(entries, most) if entry.is_symlink())
        return []

    def _child(self, folder: str, name: str) -> str | None:
        return path if self.exists(path := f"{folder.rstrip('/')}/{name}") else None

    def _is_risky(self, path: str) -> bool:
        return path != "/" and (path in self._network or path in self._autofs or os.path.dirname(path) in self._autofs)


def _ask(paths: Sequence[str]) -> dict[int, bool]:
    """Other processes do the asking: a thread that hangs in the kernel would block our own exec."""

    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        ["/bin/sh", "-c", _PROBE, "probe", *paths],
        stdin=quiet,
        stdout=subprocess.PIPE,
        stderr=quiet,
        cwd="/",
        env={},
        start_new_session=True,
    )
    assert process.stdout
    output = b""
    deadline = time.monotonic() + _PROBE_SECONDS
    with process:
        while select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not (more := os.read(process.stdout.fileno(), 65536)):
                break
            output += more
        else:
            os.killpg(process.pid, signal.SIGKILL)
    return {int(number): word == b"up" for number, word in re.findall(rb"(\d+) (\w+)\n", output)}
