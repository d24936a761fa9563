"""The mount points and other files that a step needs, and that must not stay in the image."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sifman.builder.context import BuildContext
from sifman.launch.binds import Bind


class Scaffold:
    """All that has been added for one step."""

    def __init__(self, files: BuildContext) -> None:
        self._files = files
        self._added: list[tuple[BuildContext, str, int]] = []
        """The tree and the path of each, with its size if it is a file."""

    def add_folder(self, path: str, files: BuildContext | None = None) -> None:
        """Make a folder and its parents, as far as they are missing. It lies in the stage unless `files` is given."""
        files = files or self._files
        real_path = files.resolve(path)
        if not files.look_at(real_path):
            self.add_folder(os.path.dirname(real_path), files)
            (files.root / real_path).mkdir()
            (files.root / real_path).chmod(0o1777 if real_path in ("tmp", "var/tmp") else 0o755)
            self._added.append((files, real_path, 0))

    def add_file(self, path: str, text: str = "", *, mode: int = 0o644, files: BuildContext | None = None) -> None:
        """Make a file, unless there is one. It lies in the stage unless `files` is given."""
        files = files or self._files
        real_path = files.resolve(path)
        if not files.look_at(real_path):
            self.add_folder(os.path.dirname(real_path), files)
            (files.root / real_path).write_text(text)
            (files.root / real_path).chmod(mode)
            self._added.append((files, real_path, len(text)))

    def add_mount_points(self, binds: Sequence[Bind]) -> list[Bind]:
        """Make the mount points, and return the binds in mounting order, with destinations that pass no link."""
        resolved = [replace(bind, destination="/" + self._files.resolve(bind.destination)) for bind in binds]
        resolved.sort(key=lambda bind: bind.destination.count("/"))
        for number, bind in enumerate(resolved):
            files, path = self._files, bind.destination
            for outer in resolved[:number]:
                if bind.destination.startswith(outer.destination + "/"):
                    files, path = BuildContext(Path(outer.source)), bind.destination.removeprefix(outer.destination)
            if os.path.isdir(bind.source):
                self.add_folder(path, files)
            else:
                self.add_file(path, files=files)
        return resolved

    def remove(self) -> None:
        """Remove all that was added, except what the step has put something into."""
        for files, real_path, size in reversed(self._added):
            folder, path = os.path.dirname(real_path), files.root / real_path
            if files.resolve(folder) != folder:  # the step has made it a link, which may lead to the host's files
                continue
            with suppress(OSError):
                path.parent.chmod(path.parent.stat().st_mode | 0o700)
                if path.is_dir() and not path.is_symlink():
                    path.rmdir()
                elif path.lstat().st_size == size:
                    path.unlink()


@contextmanager
def scaffolding(files: BuildContext) -> Iterator[Scaffold]:
    """Yield a scaffold in the stage's files, and remove it afterwards."""
    scaffold = Scaffold(files)
    try:
        yield scaffold
    finally:
        scaffold.remove()
