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
from sifman.base.setting_kinds import Folder, Folders, Program
from sifman.base.settings import KEYS, check_value, kind_of, read_assignments, settings_from
from sifman.base.text import is_utf8
from sifman.base.textfile import read_text
from sifman.base.toml import parse_toml


@dataclass(frozen=True)
class ShownSetting:
    key: str
    value: object
    origin: str
    about: str


def show_settings(environ: Mapping[str, str], key: str | None = None) -> list[ShownSetting]:
    if key is not None:
        kind_of(key)
    origins = read_assignments(environ)
    settings = settings_from(origins, environ)
    return [
        ShownSetting(
            name,
            getattr(settings, name),
            origins[name].origin if name in origins else "default",
            item.metadata["about"],
        )
        for name, item in KEYS.items()
        if key in (None, name)
    ]


def set_setting(file: Path, key: str, words: Sequence[str]) -> Path:
    kind = kind_of(key)
    values = [kind.from_text(word) for word in words]
    if isinstance(kind.from_text(""), list):
        value: object = [item for part in values if isinstance(part, list) for item in part]
    elif len(values) == 1:
        value = values[0]
    else:
        raise SifmanError(f"'{key}' takes one value, not {len(values)}", code="invalid-setting")
    if not all(map(is_utf8, words)):
        raise SifmanError(
            f"a settings file can only hold UTF-8, which this value of '{key}' is not", code="invalid-setting"
        )
    if isinstance(kind, (Folder, Folders)) and not (isinstance(kind, Program) and "/" not in words[0]):
        value = [_anchored(item) for item in value] if isinstance(value, list) else _anchored(str(value))
    check_value(key, value)
    return _edit(file, key, value)


def unset_setting(file: Path, key: str) -> Path:
    return _edit(file, key, None)


def _anchored(path: str) -> str:
    """In the file, a relative path would start from the file's folder, not from where the user typed it."""
    return path if not path or path.startswith(("~", "$")) else os.path.abspath(path)


def _edit(file: Path, key: str, value: object) -> Path:
    file = Path(os.path.realpath(file))
    if os.path.exists(file) and not os.path.isfile(file):
        raise SifmanError(f"cannot write {file}: it is not a regular file", code="unusable-output")
    if not os.path.exists(file):
        kind_of(key)
    with wrap_os_error(f"write {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        with changing(file):
            text = _edited(file, key, value)
            mode = file.stat().st_mode & 0o777 if file.exists() else 0o644
            with replacing(file, mode=mode, exact=True) as output:
                output.write(text.encode())
    return file


def _edited(file: Path, key: str, value: object) -> str:
    """Return the file's text with the key set to `value`, or without the key if that is None."""
    text = read_text(file) if os.path.exists(file) else ""
    if key not in parse_toml(text, file):  # a misspelt key that is in the file can be unset
        kind_of(key)
    document = tomlkit.parse(text)
    if value is None:
        document.pop(key, None)
    else:
        document[key] = value
    return tomlkit.dumps(document)
