"""The merged tree of an image's files: its layers, applied lowest first by the rules of the OCI image specification.

A layer deletes a lower file NAME with a whiteout, which is an entry called `.wh.NAME`. It empties a lower folder with
an opaque marker, which is an entry called `.wh..wh..opq` in that folder.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.links import MOST_LINKS
from sifman.base.text import excerpt
from sifman.sif.listing import Entry, EntryType

WHITEOUT_PREFIX = b".wh."
_OPAQUE_MARKER = b".wh..wh..opq"
_LONGEST_NAME = 255
_IMPLIED_FOLDER_MODE = 0o755


class TreeNode:
    """An inode: a file, a folder or a symbolic link. The names of a hard-linked file share one."""

    __slots__ = ("children", "entry", "entry_number", "segment_number")

    def __init__(self, entry: Entry, segment_number: int = 0, entry_number: int = 0) -> None:
        self.entry = entry
        self.segment_number = segment_number
        self.entry_number = entry_number
        """The entry's number in its segment's listing."""
        self.children: dict[bytes, TreeNode] | None = {} if entry.kind is EntryType.FOLDER else None
        """What a folder holds, keyed by name. It is None for anything else."""


class Tree:
    """The files that show once some layers are applied. It starts as an empty root folder."""

    def __init__(self) -> None:
        self.root = _implied_folder(mtime=0)
        self._implied_folders = 0
        self._last_folder: tuple[bytes, TreeNode] | None = None  # its path, and its node

    def apply(self, entries: Sequence[Entry], segment_number: int) -> None:
        """Lay one layer over the tree. Its nodes remember the number of the segment that has their content."""
        # A hard link may name a file that this same layer whites out: that is how some builders rename.
        link_targets: dict[bytes, TreeNode | None] = {
            _normalised(entry.target): self.find(entry.target) for entry in entries if entry.kind is EntryType.HARD_LINK
        }
        self._apply_whiteouts(entries)
        self._last_folder = None
        for entry_number, entry in enumerate(entries):
            path = _normalised(entry.path)
            if _has_marker(path):  # AUFS keeps the targets of hard links in .wh..wh.plnk
                link_targets[path] = TreeNode(entry, segment_number, entry_number)
            elif entry.kind is not EntryType.HARD_LINK:
                self._put(path, TreeNode(entry, segment_number, entry_number))
            else:
                node = self.find(entry.target) or link_targets[_normalised(entry.target)]
                if node is None or node.entry.kind in (EntryType.FOLDER, EntryType.HARD_LINK):
                    raise SifmanError(
                        f"'{excerpt(path)}' is a hard link to '{excerpt(entry.target)}', "
                        "which is not a file in the image",
                        code="invalid-layer",
                    )
                self._put(path, node)

    def find(self, path: bytes) -> TreeNode | None:
        """Return the node at `path`, if there is one. Links on the way are followed, but not one at the end."""
        parent, _, name = _normalised(path).rpartition(b"/")
        _, folder = self._walk(parent)[-1]
        return folder.children.get(name) if folder and folder.children else None

    def files(self) -> Iterator[TreeNode]:
        """Yield every regular file, once for each of its names."""
        pending = [self.root]
        while pending:
            node = pending.pop()
            if node.children:
                pending += node.children.values()
            elif node.entry.kind is EntryType.FILE:
                yield node

    def _apply_whiteouts(self, entries: Sequence[Entry]) -> None:
        """Apply a layer's markers, the shallowest first. They act on lower layers alone, so they precede its files."""
        candidates = (_normalised(entry.path) for entry in entries if WHITEOUT_PREFIX in entry.path)
        markers = [path for path in candidates if _has_marker(path)]
        if not markers:
            return
        replaced = {_normalised(entry.path) for entry in entries}
        for path in sorted(markers, key=lambda path: path.count(b"/")):
            parent, _, name = path.rpartition(b"/")
            if name == WHITEOUT_PREFIX:
                raise SifmanError(f"the whiteout '{excerpt(path)}' names no file", code="invalid-layer")
            _, folder = self._walk(parent, stop_at=replaced)[-1]
            if not folder or not folder.children:
                continue
            if name == _OPAQUE_MARKER:
                folder.children.clear()
            else:
                folder.children.pop(name[len(WHITEOUT_PREFIX) :], None)

    def _put(self, path: bytes, node: TreeNode) -> None:
        parent, _, name = path.rpartition(b"/")
        if not name:
            if node.children is None:
                raise SifmanError(
                    f"'{excerpt(node.entry.path)}' would replace the root folder with a file",
                    code="invalid-layer",
                )
            self.root.entry = node.entry
            return
        # Files come folder by folder, so the way to the last one usually holds.
        if self._last_folder and self._last_folder[0] == parent:
            folder = self._last_folder[1]
        else:
            folder = self._make_folder(parent, node.entry.mtime)
        may_redirect_paths = node.entry.kind is EntryType.SYMLINK or name in (folder.children or ())
        self._last_folder = None if may_redirect_paths else (parent, folder)
        _attach(folder, name, node)

    def _make_folder(self, path: bytes, mtime: int) -> TreeNode:
        """Return the folder at `path`. Each step on the way that is missing, or is a file, becomes a folder."""
        folder = self.root
        for name, node in self._walk(path)[1:]:
            if node is None or node.children is None:
                self._count_implied_folder()
                node = _implied_folder(mtime)
                _attach(folder, name, node)
            folder = node
        return folder

    def _count_implied_folder(self) -> None:
        self._implied_folders += 1
        limit = limits.ENTRIES // 4
        if self._implied_folders > limit:
            raise SifmanError(f"it is over the limit of {limit:,} folders that have no entry", code="over-limit")

    def _walk(self, path: bytes, stop_at: Container[bytes] = ()) -> list[tuple[bytes, TreeNode | None]]:
        """Return the name and the node of each step from the root to a folder. A missing step has no node.

        Links are resolved inside the tree. A link whose own path is in `stop_at` is about to be replaced, and so
        leads nowhere.
        """
        trail: list[tuple[bytes, TreeNode | None]] = [(b"", self.root)]
        pending = path.split(b"/")[::-1]
        links_followed = 0
        while pending:
            name = pending.pop()
            if name == b"..":
                if len(trail) > 1:
                    trail.pop()
            elif name not in (b"", b"."):
                _, folder = trail[-1]
                node = folder.children.get(name) if folder and folder.children else None
                if node is None or node.entry.kind is not EntryType.SYMLINK:
                    trail.append((name, node))
                    continue
                if stop_at and b"/".join([*(step for step, _ in trail[1:]), name]) in stop_at:
                    return [(name, None)]
                links_followed += 1
                if links_followed > MOST_LINKS:
                    raise SifmanError(f"'{excerpt(path)}' leads into a loop of symbolic links", code="symlink-loop")
                if node.entry.target.startswith(b"/"):
                    del trail[1:]
                pending += node.entry.target.split(b"/")[::-1]
        if len(trail) > limits.PATH_DEPTH:
            raise SifmanError(
                f"'{excerpt(path)}' is over the limit of {limits.PATH_DEPTH} nested folders",
                code="over-limit",
            )
        return trail


def _implied_folder(mtime: int) -> TreeNode:
    """Return a folder for which no layer has an entry."""
    return TreeNode(Entry(b"", EntryType.FOLDER, _IMPLIED_FOLDER_MODE, mtime))


def _attach(folder: TreeNode, name: bytes, node: TreeNode) -> None:
    """Give a node a name in a folder. A folder that replaces a folder takes over what that one holds."""
    assert folder.children is not None
    if len(name) > _LONGEST_NAME:
        raise SifmanError(
            f"the file name '{excerpt(name)}' is over Linux's limit of {_LONGEST_NAME} bytes",
            code="over-limit",
        )
    replaced = folder.children.get(name)
    if replaced and replaced.children is not None and node.children is not None:
        node.children = replaced.children
    folder.children[name] = node


def _has_marker(path: bytes) -> bool:
    """Return whether any name in the path is that of a whiteout or another marker."""
    return path.startswith(WHITEOUT_PREFIX) or b"/" + WHITEOUT_PREFIX in path


def _normalised(path: bytes) -> bytes:
    """Return the path from the root, without ".", ".." or empty names. No path leads out of the root."""
    path = path.removeprefix(b"./").strip(b"/")
    if not path.startswith(b".") and b"/." not in path and b"//" not in path:
        return path
    names: list[bytes] = []
    for name in path.split(b"/"):
        if name == b"..":
            del names[-1:]
        elif name not in (b"", b"."):
            names.append(name)
    return b"/".join(names)
