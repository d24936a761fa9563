"""The interface to the files in an image. The package `sif` implements it, and `launch` plans with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import IO, Any, Generic, NamedTuple, TypeVar

from sifman.base.links import follow_path

Handle = TypeVar("Handle")
"""How a subclass refers to one file, folder or link: by its path, for example, or by its inode."""

START_BYTES = 128 << 10
"""How much of a file `ImageContents.start_of` returns at most."""
_MOST_FOLDERS = 1000
_LONGEST_PATH = 4096


class PathKind(Enum):
    """What a path in an image leads to."""

    NOTHING = auto()
    EMPTY_FOLDER = auto()
    FOLDER = auto()
    FILE = auto()


class WalkedFolder(NamedTuple):
    """One folder of a walk through an image."""

    path: str
    """The folder's path, which ends with a slash."""
    names: list[str]
    """The names of all that it holds."""
    subfolders: list[str]
    """Those of the names that are folders, and not links to one. The walk skips any that the caller removes."""


class ImageContents(ABC, Generic[Handle]):
    """A read-only view of an image's files. Paths are absolute, and links are followed inside the image."""

    def find(self, path: str) -> PathKind:
        """Return the kind of thing that a path leads to."""
        with self.reading():
            entry = self._follow(path)
            return PathKind.NOTHING if entry is None else self._describe(entry)

    def real_path(self, path: str) -> str | None:
        """Return the path with every link in it followed, or None if it leads to nothing."""

        def child(folder: tuple[str, Handle], name: str) -> tuple[str, Handle] | None:
            entry = self._child(folder[1], name)
            return None if entry is None else (f"{folder[0]}/{name}", entry)

        with self.reading():
            found = follow_path(("", self._root()), path, child, lambda entry: self._link(entry[1]))
            return None if found is None else found[0] or "/"

    def names_in(self, folder: str) -> list[str]:
        """Return the names in a folder, or an empty list if there is no such folder."""
        with self.reading():
            entry = self._follow(folder)
            return [] if entry is None else self._names(entry)

    def has_files(self, path: str) -> bool:
        """Return whether there is anything but folders at or below `path`. A very large tree is taken to have some."""
        with self.reading():
            pending = [self._follow(path)]
            for count, entry in enumerate(pending):  # the list grows as the tree is walked
                if entry is None:
                    continue
                if count == _MOST_FOLDERS or self._link(entry) or self._describe(entry) is PathKind.FILE:
                    return True
                pending.extend(self._child(entry, name) for name in self._names(entry)[:_MOST_FOLDERS])
            return False

    def start_of(self, file: str) -> bytes:
        """Return a file's first START_BYTES, or as many as its first block has. Anything but a file gives no bytes."""
        with self.reading():
            entry = self._follow(file)
            return b"" if entry is None else self._start(entry)

    def open(self, file: str) -> IO[bytes] | None:
        """Return a regular file, opened for reading and seeking, or None if the path leads to no such file."""
        with self.reading():
            entry = self._follow(file)
            return None if entry is None else self._open(entry)

    def read_text(self, file: str, most_bytes: int = START_BYTES) -> str:
        """Return the text at the start of a file. Anything but a file gives an empty text."""
        stream = self.open(file)
        if not stream:
            return ""
        with stream:
            return stream.read(most_bytes).decode("utf-8", "replace")

    def walk(self) -> Iterator[WalkedFolder]:
        """Yield every folder, each before those that it holds. No link is followed."""
        with self.reading():
            root = self._root()
            pending, seen = [("/", root)], {root}
            while pending:
                path, handle = pending.pop()
                names, subfolders = self._list(handle)
                folder = WalkedFolder(path=path, names=names, subfolders=sorted(subfolders))
                yield folder
                for name in reversed(folder.subfolders):
                    # The folders of a damaged file system may form a loop.
                    if subfolders[name] not in seen and len(path) < _LONGEST_PATH:
                        seen.add(subfolders[name])
                        pending.append((f"{path}{name}/", subfolders[name]))

    def reading(self) -> AbstractContextManager[None]:
        """Return the context in which every lookup runs. Many lookups within one such context share the open image."""
        return nullcontext()

    def _follow(self, path: str) -> Handle | None:
        return follow_path(self._root(), path, self._child, self._link)

    @abstractmethod
    def _root(self) -> Handle:
        """Return the image's root folder."""

    @abstractmethod
    def _child(self, folder: Handle, name: str, /) -> Handle | None:
        """Return a folder's entry of this name, if it has one. A link is not followed."""

    @abstractmethod
    def _link(self, entry: Handle, /) -> str | None:
        """Return the target of a symbolic link, or None for any other entry."""

    @abstractmethod
    def _describe(self, entry: Handle, /) -> PathKind:
        """Return the kind of an entry that is not a link."""

    @abstractmethod
    def _names(self, folder: Handle, /) -> list[str]:
        """Return the names in a folder, or an empty list for any other entry."""

    @abstractmethod
    def _start(self, file: Handle, /) -> bytes:
        """Return the first bytes of a regular file, or no bytes for any other entry."""

    @abstractmethod
    def _open(self, file: Handle, /) -> IO[bytes] | None:
        """Return a stream of a regular file, or None for any other entry."""

    @abstractmethod
    def _list(self, folder: Handle, /) -> tuple[list[str], dict[str, Handle]]:
        """Return the names in a folder, and those of its entries that are folders themselves, keyed by name."""


_OwnedHandle = tuple[ImageContents[Any], Any]
"""A handle, after the contents to which it belongs."""


class LayeredContents(ImageContents[_OwnedHandle]):
    """The files of a base with those of a package layer, whose top folder the base does not have."""

    def __init__(self, base: ImageContents[Any], layer: ImageContents[Any]) -> None:
        self._base = base
        self._layer = layer
        self._base_root = (base, base._root())

    def reading(self) -> AbstractContextManager[None]:
        """Return the base's context."""
        return self._base.reading()

    def _root(self) -> _OwnedHandle:
        return self._base_root

    def _child(self, folder: _OwnedHandle, name: str, /) -> _OwnedHandle | None:
        owner, handle = folder
        child = owner._child(handle, name)
        if child is None and folder is self._base_root:
            owner = self._layer
            child = owner._child(owner._root(), name)
        return None if child is None else (owner, child)

    def _link(self, entry: _OwnedHandle, /) -> str | None:
        return entry[0]._link(entry[1])

    def _describe(self, entry: _OwnedHandle, /) -> PathKind:
        return entry[0]._describe(entry[1])

    def _names(self, folder: _OwnedHandle, /) -> list[str]:
        return folder[0]._names(folder[1])

    def _start(self, file: _OwnedHandle, /) -> bytes:
        return file[0]._start(file[1])

    def _open(self, file: _OwnedHandle, /) -> IO[bytes] | None:
        return file[0]._open(file[1])

    def _list(self, folder: _OwnedHandle, /) -> tuple[list[str], dict[str, _OwnedHandle]]:
        owner, handle = folder
        names, subfolders = owner._list(handle)
        owned = {name: (owner, subfolder) for name, subfolder in subfolders.items()}
        if folder is self._base_root:
            layers_names, layers_subfolders = self._list((self._layer, self._layer._root()))
            return list(dict.fromkeys([*names, *layers_names])), {**layers_subfolders, **owned}
        return names, owned
