"""What is known of the files in an image: `image` finds it out, and `launch` plans with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Generic, TypeVar

Handle = TypeVar("Handle")


class Found(Enum):
    NOTHING = auto()
    EMPTY_FOLDER = auto()
    FOLDER = auto()
    FILE = auto()


class Contents(ABC, Generic[Handle]):
    def find(self, path: str) -> Found:
        """What an absolute path leads to, with links followed inside the image."""
        trail = [self._root()]
        pending = path.split("/")[::-1]
        links = 0
        while pending:
            name = pending.pop()
            if name == "..":
                del trail[max(len(trail) - 1, 1) :]
            elif name not in ("", "."):
                child = self._child(trail[-1], name)
                if child is None or links > 40:
                    return Found.NOTHING
                target = self._link(child)
                if target is None:
                    trail.append(child)
                    continue
                links += 1
                if target.startswith("/"):
                    del trail[1:]
                pending += target.split("/")[::-1]
        return self._describe(trail[-1])

    @abstractmethod
    def _root(self) -> Handle: ...

    @abstractmethod
    def _child(self, folder: Handle, name: str) -> Handle | None: ...

    @abstractmethod
    def _link(self, item: Handle) -> str | None: ...

    @abstractmethod
    def _describe(self, item: Handle) -> Found: ...
