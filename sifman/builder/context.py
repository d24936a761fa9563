"""The build context: the folder on disk from which a recipe copies, and telling when its files have changed."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.limits import SHORT_FILE_BYTES
from sifman.base.textfile import read_text
from sifman.builder.source_tree import IgnoreRule, SourceFile, SourceTree
from sifman.sif.folders import entry_of, read_blocks


class BuildContext(SourceTree):
    """A folder on disk, without the files that its rules leave out."""

    def __init__(self, root: Path, ignore_rules: Sequence[IgnoreRule] = (), *, description: str = "") -> None:
        self.root = root
        self.ignore_rules = ignore_rules
        self.description = description or f"{root}, or .dockerignore leaves it out"

    @classmethod
    def of(cls, dockerfile: Path, root: Path) -> BuildContext:
        """Return the context of a Dockerfile, with the rules of its own ignore file, or else of the folder's."""
        ignore_files = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore")
        text = next((read_text(file, most_bytes=SHORT_FILE_BYTES) for file in ignore_files if file.is_file()), "")
        lines = (line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#"))
        try:
            return cls(root=root, ignore_rules=[IgnoreRule.parse(line) for line in lines])
        except ValueError as error:
            raise SifmanError(f".dockerignore: {error}", code="invalid-recipe") from error

    def look_at(self, real_path: str) -> SourceFile | None:
        """Return what is at a path that passes no symbolic link. The root itself may be reached through one."""
        path = os.fsencode(os.path.join(self.root, real_path))
        with wrap_os_error(f"read {os.fsdecode(path)}"), suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path)
            entry = entry_of(path, status, os.fsencode(real_path))
            return SourceFile(entry, (status.st_dev, status.st_ino), partial(read_blocks, path, entry.size))
        return None

    def names_in(self, folder: SourceFile) -> Iterable[str]:
        """Return the names of all that a folder holds."""
        with wrap_os_error(f"read {self._on_disk(folder)}"):
            return os.listdir(self._on_disk(folder))

    def file_at(self, path: str) -> Path:
        """Return where a path leads on disk, if the root is taken for /. It need not exist."""
        return self.root / self.resolve(path)

    def fingerprint(self, path: str, excludes: Sequence[IgnoreRule] = ()) -> str:
        """Return a hash of the names, modes and contents at and below `path`. It is part of released build keys."""
        digest = hashlib.sha256()
        for relative, source in self.files(path, excludes):
            file = self._on_disk(source)
            with wrap_os_error(f"read {file}"):
                status = os.lstat(file) if relative else file.stat()
                content = ""
                if stat.S_ISLNK(status.st_mode):
                    content = os.readlink(file)
                elif stat.S_ISREG(status.st_mode):
                    with open(file, "rb") as data:
                        content = sha256_of(data, 0, status.st_size)
            digest.update(ascii((relative, status.st_mode, content)).encode())
        return digest.hexdigest()

    def _on_disk(self, file: SourceFile) -> Path:
        return self.root / os.fsdecode(file.entry.path)


def fingerprint_of(path: Path) -> str:
    """Return the hash of a file or a folder anywhere on the host."""
    return BuildContext(Path("/")).fingerprint(os.path.realpath(path))
