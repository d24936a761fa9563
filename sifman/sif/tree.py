"""The merged tree: layers applied lowest first, by the rules of the OCI image specification."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from sifman.base import limits
from sifman.base.errors import SifmanError
from sifman.base.links import MOST_LINKS
from sifman.base.text import excerpt
from sifman.sif.listing import Entry, EntryType

_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"
_LONGEST_NAME = 255


class TreeNode:
    """An inode. The names of a hard-linked file share one."""

    __slots__ = ("children", "entry", "number", "run")

    def __init__(self, entry: Entry, run: int = 0, number: int = 0) -> None:
        self.entry = entry
        self.run = run
        self.number = number
        """The entry's place in its run's listing."""
        self.children: dict[bytes, TreeNode] | None = {} if entry.kind is EntryType.FOLDER else None


class Tree:
    def __init__(self) -> None:
        self.root = TreeNode(Entry(b"", EntryType.FOLDER, 0o755, 0))
        self._implied = 0
        self._last: tuple[bytes, TreeNode] | None = None

    def apply(self, entries: Sequence[Entry], run: int) -> None:
        """Lay one layer over the tree."""
        # A hard link may name a file that this same layer whites out: that is how some builders rename.
        reachable: dict[bytes, TreeNode | None] = {
            _clean(entry.target): self.find(entry.target) for entry in entries if entry.kind is EntryType.HARD_LINK
        }
        self._white_out(entries)
        self._last = None
        for number, entry in enumerate(entries):
            path = _clean(entry.path)
            if _is_marked(path):
                reachable[path] = TreeNode(entry, run, number)  # AUFS keeps hard links' targets in .wh..wh.plnk
            elif entry.kind is not EntryType.HARD_LINK:
                self._put(path, TreeNode(entry, run, number))
            else:
                node = self.find(entry.target) or reachable[_clean(entry.target)]
                if node is None or node.entry.kind in (EntryType.FOLDER, EntryType.HARD_LINK):
                    raise SifmanError(
                        f"'{excerpt(path)}' is a hard link to '{excerpt(entry.target)}', "
                        "which is not a file in the image",
                        code="invalid-layer",
                    )
                self._put(path, node)

    def find(self, path: bytes) -> TreeNode | None:
        """What is at `path`. Links on the way are followed, but not one at the end."""
        parent, _, name = _clean(path).rpartition(b"/")
        folder = self._walk(parent)[-1][1]
        return folder.children.get(name) if folder and folder.children else None

    def files(self) -> Iterator[TreeNode]:
        """Every regular file, once for each of its names."""
        pending = [self.root]
        while pending:
            node = pending.pop()
            if node.children:
                pending += node.children.values()
            elif node.entry.kind is EntryType.FILE:
                yield node

    def _white_out(self, entries: Sequence[Entry]) -> None:
        """Markers act on the lower layers alone, so they all go first, the shallowest leading."""
        markers = [path for entry in entries if _WHITEOUT in entry.path and _is_marked(path := _clean(entry.path))]
        if not markers:
            return
        replaced = {_clean(entry.path) for entry in entries}
        for path in sorted(markers, key=lambda path: path.count(b"/")):
            parent, _, name = path.rpartition(b"/")
            if name == _WHITEOUT:
                raise SifmanError(f"the whiteout '{excerpt(path)}' names no file", code="invalid-layer")
            folder = self._walk(parent, stop_at=replaced)[-1][1]
            if folder and folder.children and name == _OPAQUE:
                folder.children.clear()
            elif folder and folder.children:
                folder.children.pop(name[len(_WHITEOUT) :], None)

    def _put(self, path: bytes, node: TreeNode) -> None:
        parent, _, name = path.rpartition(b"/")
        if not name:
            if node.children is None:
                raise SifmanError(
                    f"'{excerpt(node.entry.path)}' would replace the root folder with a file", code="invalid-layer"
                )
            self.root.entry = node.entry
            return
        # Files come folder by folder, so the way to the last one usually holds.
        folder = (
            self._last[1] if self._last and self._last[0] == parent else self._make_folder(parent, node.entry.mtime)
        )
        moves_ways = node.entry.kind is EntryType.SYMLINK or name in (folder.children or ())
        self._last = None if moves_ways else (parent, folder)
        _attach(folder, name, node)

    def _make_folder(self, path: bytes, mtime: int) -> TreeNode:
        folder = self.root
        for step, existing in self._walk(path)[1:]:
            if existing is None or existing.children is None:
                self._implied += 1
                if self._implied > limits.ENTRIES // 4:
                    raise SifmanError(
                        f"it is over the limit of {limits.ENTRIES // 4:,} folders that have no entry", code="over-limit"
                    )
                existing = _attach(folder, step, TreeNode(Entry(b"", EntryType.FOLDER, 0o755, mtime)))
            folder = existing
        return folder

    def _walk(self, path: bytes, stop_at: Container[bytes] = ()) -> list[tuple[bytes, TreeNode | None]]:
        """The steps from the root to a folder, with links resolved inside the tree. None is a missing step.

        A link whose own path is in `stop_at` is about to be replaced, and so leads nowhere.
        """
        trail: list[tuple[bytes, TreeNode | None]] = [(b"", self.root)]
        pending = path.split(b"/")[::-1]
        links = 0
        while pending:
            name = pending.pop()
            if name == b"..":
                del trail[max(len(trail) - 1, 1) :]
            elif name not in (b"", b"."):
                folder = trail[-1][1]
                node = folder.children.get(name) if folder and folder.children else None
                if node is None or node.entry.kind is not EntryType.SYMLINK:
                    trail.append((name, node))
                    continue
                if stop_at and b"/".join([*(step for step, _ in trail[1:]), name]) in stop_at:
                    return [(name, None)]
                links += 1
                if links > MOST_LINKS:
                    raise SifmanError(f"'{excerpt(path)}' leads into a loop of symbolic links", code="symlink-loop")
                if node.entry.target.startswith(b"/"):
                    del trail[1:]
                pending += node.entry.target.split(b"/")[::-1]
        if len(trail) > limits.PATH_DEPTH:
            raise SifmanError(
                f"'{excerpt(path)}' is over the limit of {limits.PATH_DEPTH} nested folders", code="over-limit"
            )
        return trail


def _attach(folder: TreeNode, name: bytes, node: TreeNode) -> TreeNode:
    assert folder.children is not None
    if len(name) > _LONGEST_NAME:
        raise SifmanError(
            f"the file name '{excerpt(name)}' is over Linux's limit of {_LONGEST_NAME} bytes", code="over-limit"
        )
    old = folder.children.get(name)
    if old and old.children is not None and node.children is not None:
        node.children = old.children
    folder.children[name] = node
    return node


def _is_marked(path: bytes) -> bool:
    return path.startswith(_WHITEOUT) or b"/" + _WHITEOUT in path


def _clean(path: bytes) -> bytes:
    """A path from the root, with no way out of it."""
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
