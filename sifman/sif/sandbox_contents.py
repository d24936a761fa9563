"""Reading the files of an image that is unpacked into a folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO

from sifman.base.contents import START_BYTES, ImageContents, PathKind
from sifman.base.log import ignoring


class SandboxContents(ImageContents[str]):
    """The files of an unpacked image. The handle of each is its path on this node."""

    def __init__(self, root: Path) -> None:
        self._path = os.path.realpath(root)

    def _root(self) -> str:
        return self._path

    def _child(self, folder: str, name: str) -> str | None:
        path = os.path.join(folder, name)
        return path if os.path.lexists(path) else None

    def _link(self, path: str) -> str | None:
        return os.readlink(path) if os.path.islink(path) else None

    def _describe(self, path: str) -> PathKind:
        if not os.path.isdir(path):
            return PathKind.FILE
        with ignoring(OSError), os.scandir(path) as entries:
            if not any(entries):
                return PathKind.EMPTY_FOLDER
        return PathKind.FOLDER

    def _names(self, folder: str) -> list[str]:
        with ignoring(OSError):
            return os.listdir(folder)
        return []

    def _start(self, file: str) -> bytes:
        if stream := self._open(file):
            with ignoring(OSError), stream:
                return stream.read(START_BYTES)
        return b""

    def _open(self, file: str) -> IO[bytes] | None:
        if os.path.isfile(file):
            with ignoring(OSError):
                return open(file, "rb")
        return None

    def _list(self, folder: str) -> tuple[list[str], dict[str, str]]:
        with ignoring(OSError), os.scandir(folder) as scan:
            entries = list(scan)
            subfolders = {entry.name: entry.path for entry in entries if entry.is_dir(follow_symlinks=False)}
            return [entry.name for entry in entries], subfolders
        return [], {}
