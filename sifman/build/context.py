"""The files that a recipe copies: choosing them, telling when they have changed, and putting them into a tree."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import sha256_of
from sifman.base.links import follow
from sifman.base.textfile import read_text


def inside(root: Path, path: str) -> Path:
    """Where a path leads if `root` is /. It need not exist."""
    found = follow(root, path, Path.joinpath, lambda step: os.readlink(step) if step.is_symlink() else None)
    if found is None:
        raise SifmanError(f"{path} leads into a loop of symbolic links", code="symlink-loop")
    return found


@dataclass(frozen=True)
class Context:
    root: Path
    ignored: Sequence[tuple[bool, re.Pattern[str]]] = ()
    """Whether a match is left out. The last one counts."""

    @classmethod
    def of(cls, dockerfile: Path, root: Path) -> Context:
        files = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore")
        text = next((read_text(file) for file in files if file.is_file()), "")
        lines = (line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#"))
        return cls(root, [(not line.startswith("!"), _ignore_pattern(line.lstrip("!").strip())) for line in lines])

    def matches(self, pattern: str) -> list[str]:
        found = [""]
        for part in filter(None, os.path.normpath("/" + pattern).split("/")):
            folders = ((path, inside(self.root, path)) for path in found)
            found = [
                os.path.join(path, name)
                for path, folder in folders
                if folder.is_dir()
                for name in sorted(os.listdir(folder))
                if name == part or fnmatchcase(name, part.replace("[^", "[!"))
            ]
        return [path for path in found if inside(self.root, path).exists() and next(self.walk(path), None)]

    def walk(self, path: str) -> Iterator[tuple[str, Path]]:
        """A match and all below it that is not ignored, by the names from the match on."""
        top = inside(self.root, path)
        pending = [""]
        while pending:
            below = pending.pop()
            file, whole = top / below, os.path.join(path, below).rstrip("/")
            is_out = next((out for out, rule in reversed(self.ignored) if whole and rule.fullmatch(whole)), False)
            if not is_out:
                yield below, file
            if file.is_dir() and not file.is_symlink() and not (is_out and all(out for out, _ in self.ignored)):
                pending += [os.path.join(below, name) for name in sorted(os.listdir(file), reverse=True)]

    def fingerprint(self, path: str) -> str:
        digest = hashlib.sha256()
        with wrap_os_error(f"read {self.root / path}"):
            for below, file in self.walk(path):
                status, content = file.lstat(), ""
                if stat.S_ISREG(status.st_mode):
                    with open(file, "rb") as data:
                        content = sha256_of(data, 0, status.st_size)
                digest.update(
                    ascii((below, status.st_mode, os.readlink(file) if file.is_symlink() else content)).encode()
                )
        return digest.hexdigest()

    def copy(self, paths: Sequence[str], root: Path, destination: str, mode: int | None) -> None:
        """As Docker does: a folder's content, not the folder; and a file into the destination, if that is a folder."""
        for path in paths:
            into = destination.endswith("/") or inside(root, destination).is_dir()
            is_folder = inside(self.root, path).is_dir()
            start = os.path.join(destination, os.path.basename(path)) if into and not is_folder else destination
            for below, file in self.walk(path):
                _copy_one(file, root, os.path.join(start, below).rstrip("/") or "/", mode)


def fingerprint_of(path: Path) -> str:
    return Context(Path("/")).fingerprint(os.path.realpath(path))


def make_folder(root: Path, path: str) -> Path:
    folder = inside(root, path)
    for step in (*reversed(folder.parents), folder):
        if not step.is_dir():
            step.mkdir()
            step.chmod(0o755)
    return folder


def _copy_one(file: Path, root: Path, path: str, mode: int | None) -> None:
    status = file.lstat()
    if stat.S_ISDIR(status.st_mode):
        make_folder(root, path)
        return
    target = make_folder(root, os.path.dirname(path)) / os.path.basename(path)
    if target.is_symlink() or target.is_file():
        target.unlink()  # it may be one name of several
    if file.is_symlink():
        target.symlink_to(os.readlink(file))
    elif stat.S_ISREG(status.st_mode):
        shutil.copyfile(file, target)
        target.chmod(stat.S_IMODE(status.st_mode) if mode is None else mode)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _ignore_pattern(line: str) -> re.Pattern[str]:
    """It also matches all that is below a match."""
    wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.findall(r"\*\*/?|\[\^?[\w.-]+\]|\\.|.", os.path.normpath(line).lstrip("/"))
    text = "".join(
        wild.get(piece) or (piece if piece.startswith("[") and len(piece) > 1 else re.escape(piece[-1]))
        for piece in pieces
    )
    try:
        return re.compile(f"{text}(/.*)?", re.DOTALL)
    except re.error as error:
        raise SifmanError(f".dockerignore: '{line}' is not a pattern", code="invalid-recipe") from error
