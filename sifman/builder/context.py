"""The files that a recipe copies: choosing them, telling when they have changed, and putting them into a sandbox."""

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
from sifman.base.links import follow_path
from sifman.base.textfile import read_text

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
"""The regular expression for each wildcard of .dockerignore."""


@dataclass(frozen=True)
class IgnoreRule:
    """One line of a .dockerignore."""

    pattern: re.Pattern[str]
    """It matches a path, and all that is below that path."""
    excludes: bool
    """False for a line that starts with `!`, which takes its matches in again."""

    @classmethod
    def parse(cls, line: str) -> IgnoreRule:
        """Return the rule of a line that is neither empty nor a comment."""
        text = line.lstrip("!").strip()
        expression = ""
        for token in re.findall(r"\*\*/?|\[\^?[\w.-]+\]|\\.|.", os.path.normpath(text).lstrip("/")):
            if token in _WILDCARDS:
                expression += _WILDCARDS[token]
            elif token.startswith("[") and len(token) > 1:  # a class of characters
                expression += token
            else:  # one character, perhaps after a backslash
                expression += re.escape(token[-1])
        try:
            pattern = re.compile(f"{expression}(/.*)?", re.DOTALL)
        except re.error as error:
            raise SifmanError(f".dockerignore: '{text}' is not a pattern", code="invalid-recipe") from error
        return cls(pattern=pattern, excludes=not line.startswith("!"))


@dataclass(frozen=True)
class BuildContext:
    """A folder from which a recipe copies. Paths are relative to it, and no symbolic link leads out of it."""

    root: Path
    ignore_rules: Sequence[IgnoreRule] = ()
    """The last rule that matches a path decides."""

    @classmethod
    def of(cls, dockerfile: Path, root: Path) -> BuildContext:
        """Return the context of a Dockerfile, with the rules of its own ignore file, or else of the folder's."""
        ignore_files = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore")
        text = next((read_text(file) for file in ignore_files if file.is_file()), "")
        lines = (line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#"))
        return cls(root=root, ignore_rules=[IgnoreRule.parse(line) for line in lines])

    def matches(self, pattern: str) -> list[str]:
        """Return the paths that a source of COPY matches, without those of which everything is ignored."""
        paths = [""]
        for part in filter(None, os.path.normpath("/" + pattern).split("/")):
            paths = [os.path.join(path, name) for path in paths for name in self._names_matching(part, path)]
        return [path for path in paths if resolve_in(self.root, path).exists() and next(self.walk(path), None)]

    def walk(self, path: str) -> Iterator[tuple[str, Path]]:
        """Yield all at and below `path` that is not ignored, each by its name relative to `path` and by its file."""
        start = resolve_in(self.root, path)
        # An ignored folder must still be searched if a rule can take something in it in again.
        has_exceptions = not all(rule.excludes for rule in self.ignore_rules)
        pending = [""]
        while pending:
            relative = pending.pop()
            file = start / relative
            is_ignored = self._is_ignored(os.path.join(path, relative).rstrip("/"))
            if not is_ignored:
                yield relative, file
            if file.is_dir() and not file.is_symlink() and (has_exceptions or not is_ignored):
                pending += [os.path.join(relative, name) for name in sorted(os.listdir(file), reverse=True)]

    def fingerprint(self, path: str) -> str:
        """Return a hash of the names, modes and contents at and below `path`. It is part of released build keys."""
        digest = hashlib.sha256()
        with wrap_os_error(f"read {self.root / path}"):
            for relative, file in self.walk(path):
                status = file.lstat()
                content = ""
                if stat.S_ISLNK(status.st_mode):
                    content = os.readlink(file)
                elif stat.S_ISREG(status.st_mode):
                    with open(file, "rb") as data:
                        content = sha256_of(data, 0, status.st_size)
                digest.update(ascii((relative, status.st_mode, content)).encode())
        return digest.hexdigest()

    def copy(self, paths: Sequence[str], sandbox: Path, destination: str, mode: int | None) -> None:
        """Copy as Docker does: a folder's content without the folder, and a file into a destination folder."""
        for path in paths:
            start = destination
            is_into_folder = destination.endswith("/") or resolve_in(sandbox, destination).is_dir()
            if is_into_folder and not resolve_in(self.root, path).is_dir():
                start = os.path.join(destination, os.path.basename(path))
            for relative, file in self.walk(path):
                _copy_entry(file, sandbox, os.path.join(start, relative).rstrip("/") or "/", mode)

    def _names_matching(self, pattern: str, path: str) -> list[str]:
        folder = resolve_in(self.root, path)
        if not folder.is_dir():
            return []
        shell_pattern = pattern.replace("[^", "[!")
        return [name for name in sorted(os.listdir(folder)) if name == pattern or fnmatchcase(name, shell_pattern)]

    def _is_ignored(self, path: str) -> bool:
        if not path:  # the context itself
            return False
        return next((rule.excludes for rule in reversed(self.ignore_rules) if rule.pattern.fullmatch(path)), False)


def fingerprint_of(path: Path) -> str:
    """Return the hash of a file or a folder anywhere on the host."""
    return BuildContext(Path("/")).fingerprint(os.path.realpath(path))


def resolve_in(root: Path, path: str) -> Path:
    """Return where a path leads if `root` is taken for /. It need not exist."""
    resolved = follow_path(root, path, Path.joinpath, lambda step: os.readlink(step) if step.is_symlink() else None)
    if resolved is None:
        raise SifmanError(f"{path} leads into a loop of symbolic links", code="symlink-loop")
    return resolved


def make_folder(sandbox: Path, path: str) -> Path:
    """Make a folder of a sandbox and its parents, readable by all whatever the umask, and return it."""
    folder = resolve_in(sandbox, path)
    for step in (*reversed(folder.parents), folder):
        if not step.is_dir():
            step.mkdir()
            step.chmod(0o755)
    return folder


def _copy_entry(file: Path, sandbox: Path, path: str, mode: int | None) -> None:
    status = file.lstat()
    if stat.S_ISDIR(status.st_mode):
        make_folder(sandbox, path)
        return
    copy = make_folder(sandbox, os.path.dirname(path)) / os.path.basename(path)
    if copy.is_symlink() or copy.is_file():
        copy.unlink()  # writing to it would also change its hard links
    if file.is_symlink():
        copy.symlink_to(os.readlink(file))
    elif stat.S_ISREG(status.st_mode):
        shutil.copyfile(file, copy)
        copy.chmod(stat.S_IMODE(status.st_mode) if mode is None else mode)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
