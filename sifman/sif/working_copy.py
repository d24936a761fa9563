"""A working copy: a folder that shows the files of a segment stack, and that tells what a program has changed in it.

Going from one stack to another touches only the files in which they differ. So one folder serves all the steps and
stages of a build, and the base is unpacked once.

The folder's owner can always read every file and write to every folder, whatever their modes in the stack are. A SIF
gives those rights anyway. Devices are left out, and every file belongs to the folder's owner.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from sifman.base.log import logger
from sifman.sif.folders import EntriesWithContent, read_paths, whiteouts
from sifman.sif.listing import ZERO_BLOCK, Entry, EntryType
from sifman.sif.stack import SegmentStack
from sifman.sif.tree import TreeNode

_FILES_IN_A_BATCH = 256
_BYTES_IN_A_BATCH = 16 << 20
_CLOCK_POLL_SECONDS = 0.005
_LONGEST_CLOCK_TICK = 2


class _Stamp(NamedTuple):
    """The part of a file's status that any change to the file moves."""

    mode: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> _Stamp:
        return cls(status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns)


class WorkingCopy:
    """A folder that the caller makes, empty, and removes. Its parent must be scratch too."""

    def __init__(self, root: Path, pool: Executor) -> None:
        root.chmod(0o755)
        self.root = root
        self._prefix = os.fsencode(root) + b"/"
        self._pool = pool
        self._stamps: dict[bytes, _Stamp] = {}
        """All that the folder holds, keyed by path."""
        self._entries: dict[bytes, Entry] = {}
        """The entry that each of those stands for, if there is one."""

    # From a stack to the folder.

    def missing_bytes(self, nodes: Mapping[bytes, TreeNode]) -> int:
        """Return about how many bytes `show` would write."""
        return sum({node: node.entry.size for path, node in nodes.items() if not self._shows(path, node)}.values())

    def show(self, stack: SegmentStack, nodes: Mapping[bytes, TreeNode]) -> None:
        """Make the folder hold these nodes of the stack, and nothing else. A folder comes before what it holds."""
        for path in sorted((path for path in self._stamps if not self._may_stay(path, nodes.get(path))), reverse=True):
            remove = os.rmdir if stat.S_ISDIR(self._stamps.pop(path).mode) else os.unlink
            remove(self._prefix + path)
            self._entries.pop(path, None)

        new = {path: node for path, node in nodes.items() if not self._shows(path, node)}
        new = {path: node for path, node in new.items() if node.entry.kind is not EntryType.DEVICE}
        logger.debug("writing %d of %d entries to %s", len(new), len(nodes), self.root)
        self._write(stack, new, first_names={node: path for path, node in nodes.items() if path not in new})
        for path, node in new.items():
            self._entries[path] = node.entry
            self._stamps[path] = _Stamp.of(os.lstat(self._prefix + path))

    def _shows(self, path: bytes, node: TreeNode) -> bool:
        # Equal entries of two segments may have different contents.
        return self._entries.get(path) is node.entry

    def _may_stay(self, path: bytes, node: TreeNode | None) -> bool:
        if node and node.children is not None:
            return stat.S_ISDIR(self._stamps[path].mode)
        return node is not None and self._shows(path, node)

    def _write(self, stack: SegmentStack, nodes: Mapping[bytes, TreeNode], first_names: dict[TreeNode, bytes]) -> None:
        """Make the nodes. `first_names` has a path for each node that is there already, for hard links to it."""
        folders, others, hard_links = [], [], []
        for path, node in nodes.items():
            if node.children is not None:
                folders.append((path, node.entry))
                if path not in self._stamps:
                    os.mkdir(self._prefix + path, 0o700)
            elif first_names.setdefault(node, path) == path:
                others.append((path, node))
            else:
                hard_links.append((first_names[node], path))

        others.sort(key=lambda file: (file[1].segment_number, file[1].entry_number))
        batches = [self._pool.submit(self._write_batch, stack, batch) for batch in _in_batches(others)]
        try:
            for batch in batches:
                batch.result()
        finally:
            for batch in batches:
                batch.cancel()
        for first_name, path in hard_links:
            os.link(self._prefix + first_name, self._prefix + path, follow_symlinks=False)
        for path, entry in folders:
            os.chmod(self._prefix + path, entry.mode | stat.S_IRWXU)
            os.utime(self._prefix + path, (entry.mtime, entry.mtime))

    def _write_batch(self, stack: SegmentStack, files: Sequence[tuple[bytes, TreeNode]]) -> None:
        with stack.reading() as reader:
            for path, node in files:
                file, entry = self._prefix + path, node.entry
                if entry.kind is EntryType.SYMLINK:
                    os.symlink(entry.target, file)
                else:
                    if entry.kind is EntryType.FIFO:
                        os.mkfifo(file)
                    else:
                        _write_file(file, reader.blocks_of(node), entry.size)
                    os.chmod(file, entry.mode | stat.S_IRUSR)
                os.utime(file, (entry.mtime, entry.mtime), follow_symlinks=False)

    # From the folder to a layer.

    def await_next_tick(self) -> None:
        """Wait until the file system's clock has moved on, so that no later change can keep a file's stamp.

        Some cluster file systems count whole seconds.
        """
        probe = self.root.with_suffix(".clock")
        probe.touch()
        before, deadline = probe.stat().st_ctime_ns, time.monotonic() + _LONGEST_CLOCK_TICK
        while probe.stat().st_ctime_ns == before and time.monotonic() < deadline:
            time.sleep(_CLOCK_POLL_SECONDS)
            probe.touch()

    def changes(self) -> EntriesWithContent:
        """Yield what has changed in the folder, as the entries of a layer. Call `adopt` once that is on the stack."""
        old, new = self._stamps, self._scan()
        self._stamps = new

        def is_folder(path: bytes) -> bool:
            return not path or (path in new and stat.S_ISDIR(new[path].mode))

        removed = [path for path in old if path not in new and is_folder(os.path.dirname(path))]
        changed = sorted(path for path, stamp in new.items() if old.get(path) != stamp)
        logger.debug(
            "of %d entries in %s, %d are changed and %d removed", len(new), self.root, len(changed), len(removed)
        )
        yield from whiteouts(sorted(removed))
        yield from read_paths((self._prefix + path, path) for path in changed)

    def adopt(self, stack: SegmentStack) -> None:
        """Note that the folder shows this stack, whose top segment has the folder's own changes."""
        self._entries = {path: node.entry for path, node in stack.nodes().items() if path in self._stamps}

    def _scan(self) -> dict[bytes, _Stamp]:
        stamps, owner = {}, os.geteuid()
        self.root.chmod(0o755)
        pending = [b""]
        while pending:
            prefix = pending.pop()
            for name in os.listdir(self._prefix + prefix):
                path = prefix + name
                status = os.lstat(self._prefix + path)
                rights = stat.S_IRWXU if stat.S_ISDIR(status.st_mode) else stat.S_IRUSR
                if status.st_uid != owner or status.st_mode & rights != rights:
                    status = _take_over(self._prefix + path, status, rights)
                stamps[path] = _Stamp.of(status)
                if stat.S_ISDIR(status.st_mode):
                    pending.append(path + b"/")
        return stamps


def _in_batches(files: Sequence[tuple[bytes, TreeNode]]) -> Iterator[Sequence[tuple[bytes, TreeNode]]]:
    start = size = 0
    for end, (_, node) in enumerate(files, 1):
        size += node.entry.size
        if size >= _BYTES_IN_A_BATCH or end - start == _FILES_IN_A_BATCH or end == len(files):
            yield files[start:end]
            start, size = end, 0


def _write_file(path: bytes, blocks: Iterator[bytes], size: int) -> None:
    with open(path, "xb") as file:
        for block in blocks:
            if block is ZERO_BLOCK:
                file.truncate(size)
                file.seek(len(block), os.SEEK_CUR)
            else:
                file.write(block)


def _take_over(path: bytes, status: os.stat_result, rights: int) -> os.stat_result:
    """Give a file to this user, with these rights, and return its new status. Only root meets other users' files."""
    if os.geteuid() == 0:
        os.lchown(path, 0, os.getegid())
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(path, stat.S_IMODE(status.st_mode) | rights)
    return os.lstat(path)
