"""The kinds of value that a setting can have. Each kind knows how to read its value from text, and how to check it."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sifman.base.amounts import parse_size
from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables, first_unset_variable
from sifman.base.reference import is_host, parse_host
from sifman.base.text import excerpt

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


@dataclass(frozen=True)
class SettingsFile:
    """What the paths in a settings file are relative to, and the variables that they may use."""

    folder: Path
    environ: Mapping[str, str]


class SettingKind(ABC):
    """The rules for the value of a setting."""

    adds_up = False
    """Whether a stronger source extends a weaker one's value, rather than replacing it."""

    def from_text(self, text: str) -> object:
        """Return a variable's or an argument's text as the settings file would hold it. Nothing is checked yet."""
        return text

    @abstractmethod
    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the value to use, or None for "not set". `file` is the one that holds it, if any.

        A wrong value raises ValueError, whose text completes a sentence that starts with the key.
        """


class Text(SettingKind):
    """A setting whose value may be any text."""

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the text without the space around it, or None if it is empty."""
        return _text(value) or None


class Choice(SettingKind):
    """One of a few words, in any letter case."""

    def __init__(self, *choices: str) -> None:
        self._choices = choices

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the chosen word in lower case."""
        word = str(value).strip().lower()
        if word not in self._choices:
            raise ValueError(f"should be one of {', '.join(self._choices)}, not '{excerpt(str(value))}'")
        return word


class Flag(SettingKind):
    """True or false, which may also be spelt 1, yes or on, and 0, no or off."""

    def from_text(self, text: str) -> object:
        """Return the bool that the text spells, or else the text itself."""
        return _BOOLEANS.get(text.strip().lower(), text)

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the value as a bool."""
        flag = self.from_text(str(value))
        if not isinstance(flag, bool):
            raise ValueError(f"should be true or false, not '{excerpt(str(value))}'")
        return flag


class Count(SettingKind):
    """A whole number above zero. `unit` says in an error what it counts."""

    def __init__(self, unit: str) -> None:
        self._unit = unit

    def from_text(self, text: str) -> object:
        """Return the number that the text spells, or else the text itself."""
        return int(text) if re.fullmatch(r"\s*[0-9]{1,6}\s*", text) else text

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the value as an int."""
        count = self.from_text(str(value))
        if not isinstance(count, int) or not count:
            raise ValueError(f"should be a whole number of {self._unit}, not '{excerpt(str(value))}'")
        return count


class Size(SettingKind):
    """A number of bytes, which may have a unit, as in 50GB."""

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the bytes as an int."""
        try:
            return parse_size(str(value))
        except ValueError:
            raise ValueError(f"should be a size such as 50GB, not '{excerpt(str(value))}'") from None


class Folder(SettingKind):
    """The path of a folder or a file. It may start with ~, and in a settings file it may use variables."""

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the absolute path, or None if the text is empty."""
        text = _text(value)
        if not text:
            return None
        if variable := _unset_variable(text, file):
            raise ValueError(f"uses ${variable}, which is not set")
        return _path(text, file)


class Program(Folder):
    """A program: a path if it has a slash, and otherwise a name to look for on PATH."""

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the absolute path or the bare name as text, or None if it is empty."""
        text = _text(value)
        if "/" in text:
            return str(super().check(value, file))
        return text or None


class ListKind(SettingKind):
    """The base of the kinds whose value is a list. A single text counts as a list of one."""

    entry_pattern = r"[^\s,]+"
    """What one entry looks like in a variable or an argument. All between the entries is a separator."""

    def from_text(self, text: str) -> list[str]:
        """Return the entries in the text."""
        return re.findall(self.entry_pattern, text)


class Hosts(ListKind):
    """A list of registries."""

    adds_up = True

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the canonical name of each host."""
        try:
            return tuple(map(parse_host, texts_in(value)))
        except SifmanError as error:
            raise ValueError(f"should list hosts, but {error}") from error


class Mirrors(ListKind):
    """A list of rules REGISTRY=MIRROR. Each side is a host with an optional path."""

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the rules without their spaces and schemes."""
        rules = tuple(re.sub(r"\s|https?://", "", rule) for rule in texts_in(value))
        for rule in rules:
            match = re.fullmatch(r"([^/=]+)(?:/[\w./-]*)?=([^/=]+)(?:/[\w./-]*)?", rule, re.ASCII)
            if not match or not all(is_host(host.lower()) for host in match.groups()):
                raise ValueError(
                    f"should list REGISTRY=MIRROR, such as docker.io=hub.example.org, not '{excerpt(rule)}'"
                )
        return rules


class Folders(ListKind):
    """A list of paths. In a variable, colons separate them, as in PATH."""

    entry_pattern = r"[^:]+"

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the absolute paths, without any that uses a variable which is not set."""
        # An entry such as $SLURM_TMPDIR means nothing outside a job, and is no mistake there.
        return tuple(_path(text, file) for text in texts_in(value) if not _unset_variable(text, file))


class Patterns(ListKind):
    """A list of names of environment variables, which may hold the wildcards * and ?."""

    adds_up = True
    entry_pattern = r"[^\s,:]+"

    def check(self, value: object, file: SettingsFile | None) -> object:
        """Return the patterns as they are."""
        patterns = texts_in(value)
        for pattern in patterns:
            if not re.fullmatch(r"[A-Za-z0-9_*?]+", pattern):
                raise ValueError(f"should list variable names, with * and ? if need be, not '{excerpt(pattern)}'")
        return patterns


def _text(value: object) -> str:
    """Return a value that must be text, without the space around it."""
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("should be text in quotes")
    return value.strip()


def texts_in(value: object) -> tuple[str, ...]:
    """Return a value that must be a text or a list of texts, without the empty ones."""
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise ValueError('should be a list such as ["one", "two"]')
    return tuple(filter(None, map(_text, entries)))


def _unset_variable(text: str, file: SettingsFile | None) -> str | None:
    """Return the name of a variable that a file's text uses although it is not set."""
    return first_unset_variable(text, file.environ) if file else None


def _path(text: str, file: SettingsFile | None) -> Path:
    """Return an absolute path. Only a file's variables are expanded: a shell has done that for everything else."""
    text = os.path.expanduser(text)
    if not file:
        return Path(os.path.abspath(text))
    expanded = expand_variables(text, file.environ)
    return Path(os.path.abspath(file.folder / expanded))
