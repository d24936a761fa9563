"""A tree of files that a recipe copies from, and choosing among them by wildcards and by rules that leave some out."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from sifman.base.errors import SifmanError
from sifman.base.links import follow_path
from sifman.base.text import excerpt
from sifman.sif.listing import Entry, EntryType

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
"""The regular expression for each wildcard of .dockerignore."""


@dataclass(frozen=True)
class IgnoreRule:
    """One line of a .dockerignore, or one --exclude of a COPY."""

    pattern: re.Pattern[str]
    """It matches a path, and all that is below that path."""
    excludes: bool
    """False for a line that starts with `!`, which takes its matches in again."""

    @classmethod
    def parse(cls, line: str) -> IgnoreRule:
        """Return the rule of a line that is neither empty nor a comment, or raise ValueError."""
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
            raise ValueError(f"'{excerpt(text)}' is not a pattern") from error
        return cls(pattern=pattern, excludes=not line.startswith("!"))


class SourceFile(NamedTuple):
    """A file, a folder or a link in a tree."""

    entry: Entry
    """Its `path` leads from the tree's root, and passes no symbolic link."""
    identity: Hashable
    """What the names of a hard-linked file have in common."""
    read: Callable[[], Iterable[bytes]]
    """Returns a file's content in blocks."""

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder itself, and not a link to one."""
        return self.entry.kind is EntryType.FOLDER


class SourceTree(ABC):
    """A folder on disk, or the files of a stage. Paths start at its root, and no symbolic link leads out of it."""

    description: str
    """How the sentence "NAME is not in ..." ends."""
    ignore_rules: Sequence[IgnoreRule] = ()
    """The last rule that matches a path decides."""

    @abstractmethod
    def look_at(self, real_path: str) -> SourceFile | None:
        """Return what is at a path that passes no symbolic link, if anything. A link at its end is not followed."""

    @abstractmethod
    def names_in(self, folder: SourceFile) -> Iterable[str]:
        """Return the names of all that a folder holds."""

    def resolve(self, path: str) -> str:
        """Return where a path leads once its links are followed, without a / at the start. It need not exist."""

        def target_of(real_path: str) -> str | None:
            file = self.look_at(real_path)
            return os.fsdecode(file.entry.target) if file and file.entry.kind is EntryType.SYMLINK else None

        resolved = follow_path("", path, os.path.join, target_of)
        if resolved is None:
            raise SifmanError(f"{excerpt(path)} leads into a loop of symbolic links", code="symlink-loop")
        return resolved

    def find(self, path: str) -> SourceFile | None:
        """Return what a path leads to, if anything."""
        return self.look_at(self.resolve(path))

    def matches(self, pattern: str, *, deep: bool = False) -> list[str]:
        """Return the paths that a source of COPY matches, without those of which everything is ignored.

        With `deep`, a ** before a / stands for any number of folders.
        """
        paths, parts = [""], list(filter(None, os.path.normpath("/" + pattern).split("/")))
        for number, part in enumerate(parts, 1):
            if deep and part == "**" and number < len(parts):
                below = ((path, name, file) for path in paths for name, file in self.files(path))
                paths = [os.path.join(path, name).rstrip("/") for path, name, file in below if file.is_folder]
            else:
                paths = [os.path.join(path, name) for path in paths for name in self._names_matching(part, path)]
        return [path for path in dict.fromkeys(paths) if next(self.files(path), None)]

    def files(
        self, path: str, excludes: Sequence[IgnoreRule] = (), *, known_as: str = ""
    ) -> Iterator[tuple[str, SourceFile]]:
        """Yield all at and below `path` that is not ignored, each with its name relative to `path`.

        `excludes` are more rules, which go by those relative names, after `known_as` if that is given. A lone file goes
        by its own name.
        """
        # An ignored folder must still be searched if a rule can take something in it in again.
        has_exceptions = not all(rule.excludes for rule in (*self.ignore_rules, *excludes))
        start = self.resolve(path)
        pending = [""]
        while pending:
            relative = pending.pop()
            file = self.look_at(_joined(start, relative))
            if not file:
                continue
            name = _joined(known_as, relative) or ("" if file.is_folder else os.path.basename(path))
            is_ignored = _is_ignored(_joined(path, relative), self.ignore_rules) or _is_ignored(name, excludes)
            if not is_ignored:
                yield relative, file
            if file.is_folder and (has_exceptions or not is_ignored):
                pending += [os.path.join(relative, name) for name in sorted(self.names_in(file), reverse=True)]

    def _names_matching(self, pattern: str, path: str) -> list[str]:
        folder = self.find(path)
        if not folder or not folder.is_folder:
            return []
        shell_pattern = pattern.replace("[^", "[!")
        return [name for name in sorted(self.names_in(folder)) if name == pattern or fnmatchcase(name, shell_pattern)]


def _joined(folder: str, relative: str) -> str:
    return os.path.join(folder, relative) if relative else folder


def _is_ignored(path: str, rules: Sequence[IgnoreRule]) -> bool:
    if not path:  # the root itself
        return False
    return next((rule.excludes for rule in reversed(rules) if rule.pattern.fullmatch(path)), False)
