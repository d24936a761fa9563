"""What is known of the files in an image: `image` finds it out, and `launch` plans with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Generic, TypeVar

from sifman.base.links import follow

Handle = TypeVar("Handle")
START_BYTES = 128 << 10
_MOST_FOLDERS = 1000


class PathKind(Enum):
    NOTHING = auto()
    EMPTY_FOLDER = auto()
    FOLDER = auto()
    FILE = auto()


class ImageContents(ABC, Generic[Handle]):
    def find(self, path: str) -> PathKind:
        """What an absolute path leads to, with links followed inside the image."""
        with self._reading():
            item = self._follow(path)
            return PathKind.NOTHING if item is None else self._describe(item)

    def names_in(self, folder: str) -> list[str]:
        """Return the names in a folder, or none if there is no such folder."""
        with self._reading():
            item = self._follow(folder)
            return [] if item is None else self._names(item)

    def has_files(self, path: str) -> bool:
        """Return whether there is anything but folders at or below `path`. A very large tree is taken to have some."""
        with self._reading():
            pending = [self._follow(path)]
            for count, item in enumerate(pending):
                if item is None:
                    continue
                if count == _MOST_FOLDERS or self._link(item) or self._describe(item) is PathKind.FILE:
                    return True
                pending += (self._child(item, name) for name in self._names(item)[:_MOST_FOLDERS])
            return False

    def start_of(self, file: str) -> bytes:
        """Return a file's first START_BYTES, or as many as its first block has. Nothing if it is no file."""
        with self._reading():
            item = self._follow(file)
            return b"" if item is None else self._start(item)

    def _follow(self, path: str) -> Handle | None:
        return follow(self._root(), path, self._child, self._link)

    def _reading(self) -> AbstractContextManager[None]:
        """Return the context in which every look runs. A subclass may turn its faults into a SifmanError there."""
        return nullcontext()

    @abstractmethod
    def _names(self, folder: Handle) -> list[str]: ...

    @abstractmethod
    def _start(self, file: Handle) -> bytes: ...

    @abstractmethod
    def _root(self) -> Handle: ...

    @abstractmethod
    def _child(self, folder: Handle, name: str) -> Handle | None: ...

    @abstractmethod
    def _link(self, item: Handle) -> str | None: ...

    @abstractmethod
    def _describe(self, item: Handle) -> PathKind: ...
