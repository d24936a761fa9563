"""The shared libraries of an image: the one that its loader would find for a name, and every copy of one."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from sifman.base.contents import ImageContents
from sifman.libraries.library import Library, read_library

_LOADER_SETTINGS = "/etc/ld.so.conf"
_STANDARD_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


def list_library_files(contents: ImageContents[Any]) -> list[str]:
    """Return the path of every file or link that is named like a library. This walks through the whole image."""
    return [
        folder.path + name for folder in contents.walk() for name in folder.names if name[:3] == "lib" and ".so" in name
    ]


class ImageLibraries:
    """The libraries of one image for the processor `machine`. Each file is read once.

    `env` is the image's variables. `list_files` returns what `list_library_files` does, perhaps from a cache.
    """

    def __init__(
        self,
        contents: ImageContents[Any],
        env: Mapping[str, str],
        machine: str,
        list_files: Callable[[], Sequence[str]],
    ) -> None:
        self.contents = contents
        self._env = env
        self._machine = machine
        self._list_files = list_files
        self._by_real_path: dict[str, Library | None] = {}

    def on_library_path(self, soname: str) -> Library | None:
        """Return the library that the image's loader finds for a program without an RPATH, if it finds one."""
        return next(self._read_all(f"{folder}/{soname}" for folder in self._library_path), None)

    def copies(self, is_wanted: Callable[[str], object]) -> list[Library]:
        """Return every library of the image that a file or a link with a wanted name leads to."""
        paths = (path for path in self._files if is_wanted(posixpath.basename(path)))
        return list({library.path: library for library in self._read_all(paths)}.values())

    def _read_all(self, paths: Iterator[str]) -> Iterator[Library]:
        for real_path in filter(None, map(self.contents.real_path, paths)):
            if real_path not in self._by_real_path:
                self._by_real_path[real_path] = self._read(real_path)
            library = self._by_real_path[real_path]
            if library and library.machine == self._machine:
                yield library

    def _read(self, path: str) -> Library | None:
        file = self.contents.open(path)
        if not file:
            return None
        with file:
            return read_library(file, path)

    @cached_property
    def _files(self) -> Sequence[str]:
        return self._list_files()

    @cached_property
    def _library_path(self) -> list[str]:
        """The folders in which the loader looks: the image's variable, those from its settings, and the usual ones."""
        included = [f"{_LOADER_SETTINGS}.d/{name}" for name in self.contents.names_in(f"{_LOADER_SETTINGS}.d")]
        settings = "\n".join(map(self.contents.read_text, [*sorted(included), _LOADER_SETTINGS]))
        by_processor = [
            f"{folder}/{name}"
            for folder in _STANDARD_FOLDERS
            for name in self.contents.names_in(folder)
            if "-linux-" in name
        ]
        folders = [*self._env.get("LD_LIBRARY_PATH", "").split(":"), *settings.splitlines()]
        folders += [*by_processor, *_STANDARD_FOLDERS]
        return list(dict.fromkeys(folder.strip() for folder in folders if folder.startswith("/")))
