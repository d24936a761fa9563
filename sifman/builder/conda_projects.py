"""A Python project on disk that pip installs into a conda image. pip writes into a project, so it gets a copy."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import wrap_os_error
from sifman.base.files import sha256_hex
from sifman.base.programs import find_program, run_command
from sifman.builder.context import fingerprint_of

_GIT_SECONDS = 60
_LEFT_BY_PYTHON = re.compile(r"__pycache__|\.eggs|.*\.egg-info")
_BUILD_FOLDERS = ("build", "_skbuild", "target")
_PROJECT_FILES = ("pyproject.toml", "setup.py")


@dataclass(frozen=True)
class LocalProject:
    """A project's folder, sorted into its code and the rest. What earlier installations have left is in neither."""

    folder: Path
    code: Sequence[Path]
    """The files, links and folders that are copied. A change to one of them builds the image again."""
    rest: Sequence[Path]
    """Data, results, images and the like, which may be huge. pip can read them, but they are not copied or hashed."""

    @classmethod
    def scan(cls, folder: Path, inner_projects: Collection[Path], environ: Mapping[str, str]) -> LocalProject:
        """Return the project in a folder. The folders of `inner_projects` are code, whatever git says of them."""
        ignored = _ignored_by_git(folder, environ)
        code, rest, pending = [], [], [folder]
        with wrap_os_error(f"read {folder}"):
            while pending:
                for path in sorted(pending.pop().iterdir()):
                    is_wanted = any(inner.is_relative_to(path) for inner in inner_projects)
                    if not is_wanted and _is_left_over(path, is_ignored=path in ignored):
                        continue
                    if is_wanted or _is_code(path, is_ignored=path in ignored):
                        code.append(path)
                        if path.is_dir() and not path.is_symlink():
                            pending.append(path)
                    else:
                        rest.append(path)
        return cls(folder=folder, code=code, rest=rest)

    def fingerprint(self) -> str:
        """Return a hash of the code, with that of any module or package to which it links."""
        hashes = {}
        for path in self.code:
            name = str(path.relative_to(self.folder))
            if path.is_file() or (path.is_symlink() and _is_package(path)):
                hashes[name] = fingerprint_of(path)
            elif path.is_symlink():
                hashes[name] = os.readlink(path)
        return sha256_hex(json.dumps(hashes, sort_keys=True))

    @property
    def size(self) -> int:
        """The bytes of the code."""
        return sum(path.lstat().st_size for path in self.code)

    def copy_to(self, copy: Path, *, original: str) -> None:
        """Copy the code into an empty folder, with links to the rest. `original` is where a step sees the project."""
        with wrap_os_error(f"copy {self.folder}"):
            for path in self.code:
                if path.is_dir() and not path.is_symlink():
                    (copy / path.relative_to(self.folder)).mkdir()
                else:
                    shutil.copy2(path, copy / path.relative_to(self.folder), follow_symlinks=False)
            for relative in (path.relative_to(self.folder) for path in self.rest):
                (copy / relative).symlink_to(original / relative)


def _is_left_over(path: Path, *, is_ignored: bool) -> bool:
    """Return whether an earlier build of the project made this. setuptools would take deleted modules from `build`."""
    if path.name in _BUILD_FOLDERS and not _is_package(path) and (is_ignored or any(path.glob("bdist.*"))):
        return True
    return bool(_LEFT_BY_PYTHON.fullmatch(path.name))


def _is_code(path: Path, *, is_ignored: bool) -> bool:
    """Return whether an entry may be code. Some that git ignores is generated, so all within a package counts."""
    if path.is_dir():
        is_environment = os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")
        if path.name.startswith(".") or is_environment:
            return False
    elif path.suffix == ".sif" or not (path.is_file() or path.is_symlink()):
        return False
    return not is_ignored or path.suffix == ".py" or _is_package(path) or _is_package(path.parent)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _ignored_by_git(folder: Path, environ: Mapping[str, str]) -> set[Path]:
    """Return the files and folders that git ignores, or none if the project is not one that git keeps."""
    git = find_program("git", environ)
    if not git:
        return set()
    argv = [git, "-C", str(folder), "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    result = run_command(argv, _GIT_SECONDS, env=environ)
    ignored = {folder / name for name in result.out.split("\0") if name}
    if result.status != 0 or any(folder / name in ignored for name in _PROJECT_FILES):
        return set()
    # Git also lists a folder that is not ignored itself, if all in it is. Only then does it list what is in it too.
    return ignored - {path.parent for path in ignored}
