"""The kinds of value that a setting can have."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.reference import is_host, parse_host
from sifman.base.text import excerpt

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_TRUTHS = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


@dataclass(frozen=True)
class SettingsFile:
    """What the paths in a settings file are relative to, and the variables that they may use."""

    folder: Path
    environ: Mapping[str, str]


class SettingKind(ABC):
    adds_up = False
    """Whether a stronger source extends a weaker one's value, rather than replacing it."""

    def from_text(self, text: str) -> object:
        """A variable's or an argument's text, as the settings file would hold it."""
        return text

    @abstractmethod
    def check(self, value: object, file: SettingsFile | None) -> object:
        """The value to use, or None for "not set". `file` is the one that holds it, if any.

        A ValueError's text completes a sentence that starts with the key.
        """


class Text(SettingKind):
    def check(self, value: object, file: SettingsFile | None) -> object:
        return _text(value) or None


class Choice(SettingKind):
    def __init__(self, *choices: str) -> None:
        self._choices = choices

    def check(self, value: object, file: SettingsFile | None) -> object:
        if str(value).strip().lower() not in self._choices:
            raise ValueError(f"should be one of {', '.join(self._choices)}, not '{excerpt(str(value))}'")
        return str(value).strip().lower()


class Flag(SettingKind):
    def from_text(self, text: str) -> object:
        return _TRUTHS.get(text.strip().lower(), text)

    def check(self, value: object, file: SettingsFile | None) -> object:
        if not isinstance(truth := self.from_text(str(value)), bool):
            raise ValueError(f"should be true or false, not '{excerpt(str(value))}'")
        return truth


class Count(SettingKind):
    def __init__(self, unit: str) -> None:
        self._unit = unit

    def from_text(self, text: str) -> object:
        return int(text) if re.fullmatch(r"\s*[0-9]{1,6}\s*", text) else text

    def check(self, value: object, file: SettingsFile | None) -> object:
        count = self.from_text(str(value))
        if not isinstance(count, int) or not count:
            raise ValueError(f"should be a whole number of {self._unit}, not '{excerpt(str(value))}'")
        return count


class Hosts(SettingKind):
    adds_up = True

    def from_text(self, text: str) -> object:
        return re.findall(r"[^\s,]+", text)

    def check(self, value: object, file: SettingsFile | None) -> object:
        try:
            return tuple(map(parse_host, _texts(value)))
        except SifmanError as error:
            raise ValueError(f"should list hosts, but {error}") from error


class Mirrors(Hosts):
    adds_up = False

    def check(self, value: object, file: SettingsFile | None) -> object:
        rules = tuple(re.sub(r"\s|https?://", "", rule) for rule in _texts(value))
        for rule in rules:
            sides = re.fullmatch(r"([^/=]+)(?:/[\w./-]*)?=([^/=]+)(?:/[\w./-]*)?", rule, re.ASCII)
            if not sides or not all(is_host(side.lower()) for side in sides.groups()):
                raise ValueError(
                    f"should list REGISTRY=MIRROR, such as docker.io=hub.example.org, not '{excerpt(rule)}'"
                )
        return rules


class Folder(SettingKind):
    def check(self, value: object, file: SettingsFile | None) -> object:
        text = _text(value)
        if text and (name := _unset_variable(text, file)):
            raise ValueError(f"uses ${name}, which is not set")
        return _path(text, file) if text else None


class Program(Folder):
    def check(self, value: object, file: SettingsFile | None) -> object:
        return str(super().check(value, file)) if "/" in _text(value) else _text(value) or None


class Folders(SettingKind):
    def from_text(self, text: str) -> object:
        return [part for part in text.split(":") if part]

    def check(self, value: object, file: SettingsFile | None) -> object:
        # An entry such as $SLURM_TMPDIR means nothing outside a job, and is left out there.
        return tuple(_path(text, file) for text in _texts(value) if not _unset_variable(text, file))


class Patterns(SettingKind):
    adds_up = True

    def from_text(self, text: str) -> object:
        return re.findall(r"[^\s,:]+", text)

    def check(self, value: object, file: SettingsFile | None) -> object:
        for pattern in _texts(value):
            if not re.fullmatch(r"[A-Za-z0-9_*?]+", pattern):
                raise ValueError(f"should list variable names, with * and ? if need be, not '{excerpt(pattern)}'")
        return _texts(value)


def _text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("should be text in quotes")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError('should be a list such as ["one", "two"]')
    return tuple(filter(None, map(_text, items)))


def _unset_variable(text: str, file: SettingsFile | None) -> str | None:
    """Return the name of a variable that a file's text uses although it is not set."""
    if not file:
        return None
    names = (match[1] or match[2] for match in _VARIABLE.finditer(text))
    return next((name for name in names if not file.environ.get(name)), None)


def _path(text: str, file: SettingsFile | None) -> Path:
    """Return an absolute path. Only a file's variables are expanded: a shell has done that for everything else."""
    text = os.path.expanduser(text)
    if not file:
        return Path(os.path.abspath(text))
    expanded = _VARIABLE.sub(lambda match: file.environ.get(match[1] or match[2], match[0]), text)
    return Path(os.path.abspath(file.folder / expanded))
