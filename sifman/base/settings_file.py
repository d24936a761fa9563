"""Showing the settings, and changing the user's or the site's file without disturbing the rest of it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.files import replacing
from sifman.base.leases import changing
from sifman.base.log import ignoring, logger
from sifman.base.setting_kinds import Folder, Folders, ListKind, Program, SettingKind
from sifman.base.settings import (
    KEYS,
    check_value,
    kind_of,
    load_policy,
    read_assignments,
    require_known_key,
    settings_from,
)
from sifman.base.text import is_utf8
from sifman.base.textfile import read_text
from sifman.base.toml import parse_toml, with_plain_layout


@dataclass(frozen=True)
class ShownSetting:
    """One setting as `sifman config` shows it. The field names are those of its JSON."""

    key: str
    value: object
    origin: str
    """The file or the variable that the value comes from, or "default"."""
    about: str


def show_settings(environ: Mapping[str, str], key: str | None = None) -> list[ShownSetting]:
    """Return every setting with its value and its origin, or only the one that `key` names."""
    if key is not None:
        require_known_key(key)
    assignments = read_assignments(environ, load_policy(environ))
    settings = settings_from(assignments, environ)
    return [
        ShownSetting(
            key=name,
            value=getattr(settings, name),
            origin=assignments[name].origin if name in assignments else "default",
            about=setting.metadata["about"],
        )
        for name, setting in KEYS.items()
        if key in (None, name)
    ]


def set_setting(file: Path, key: str, words: Sequence[str]) -> Path:
    """Write a setting, whose value a user has typed as `words`, to a file. Return the file's real path."""
    kind = kind_of(key)
    value = _value_of(words, key, kind)
    if not all(map(is_utf8, words)):
        raise SifmanError(
            f"a settings file can only hold UTF-8, which this value of '{key}' is not",
            code="invalid-setting",
        )
    if _holds_paths(kind, words):
        value = [_anchored(path) for path in value] if isinstance(value, list) else _anchored(str(value))
    check_value(key, value)
    return _edit(file, key, value)


def warn_if_fixed(key: str, environ: Mapping[str, str]) -> None:
    """Warn if the site's policy fixes a setting, so that no settings file has a say in it."""
    with ignoring(SifmanError):
        if file := load_policy(environ).file_that_fixes(key):
            logger.warning("this has no effect while %s fixes %s", file.path, key)


def unset_setting(file: Path, key: str) -> Path:
    """Remove a setting from a file, and return the file's real path."""
    return _edit(file, key, None)


def _value_of(words: Sequence[str], key: str, kind: SettingKind) -> object:
    """Return the words as the file will hold them. For a list, each word may itself have several entries."""
    if isinstance(kind, ListKind):
        return [entry for word in words for entry in kind.from_text(word)]
    if len(words) != 1:
        raise SifmanError(f"'{key}' takes one value, not {len(words)}", code="invalid-setting")
    return kind.from_text(words[0])


def _holds_paths(kind: SettingKind, words: Sequence[str]) -> bool:
    if isinstance(kind, Program):
        return "/" in words[0]
    return isinstance(kind, (Folder, Folders))


def _anchored(path: str) -> str:
    """Return an absolute path. In the file, a relative one would start from its folder, not from the user's."""
    return path if not path or path.startswith(("~", "$")) else os.path.abspath(path)


def _edit(file: Path, key: str, value: object) -> Path:
    """Set the key to `value`, or remove it if that is None. Return the file's real path."""
    file = Path(os.path.realpath(file))
    if not os.path.exists(file):
        require_known_key(key)  # before any folder is made
    elif not os.path.isfile(file):
        raise SifmanError(f"cannot write {file}: it is not a regular file", code="unusable-output")
    with wrap_os_error(f"write {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        with changing(file):
            text = _edited(file, key, value)
            mode = file.stat().st_mode & 0o777 if file.exists() else 0o644
            with replacing(file, mode=mode, exact=True) as output:
                output.write(text.encode())
    logger.debug("changed %s in %s", key, file)
    return file


def _edited(file: Path, key: str, value: object) -> str:
    """Return the file's text with the key set to `value`, or without the key if that is None."""
    text = read_text(file) if os.path.exists(file) else ""
    if key not in parse_toml(text, file):  # a misspelt key that is in the file can be unset
        require_known_key(key)
    table = tomlkit.parse(with_plain_layout(text))
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
    return tomlkit.dumps(table)
