"""Reading a site file. A misspelt key is an error here, because a lost `keep` or `tags` would retire modules."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables, first_unset_variable
from sifman.base.limits import COMMAND_BYTES, TEXT_FILE_BYTES
from sifman.base.platform import Platform, parse_platform
from sifman.base.text import excerpt, format_size
from sifman.base.toml_table import TomlTable
from sifman.cluster.module_commands import require_command_name
from sifman.cluster.module_records import require_module_name
from sifman.launch.envfile import require_variable_name

INVALID = "invalid-site-file"
MOST_KEPT = 1000
"""The limit of `keep`."""
_TOP_KEYS = ("store", "module_dir", "platforms", "modules")
_ENTRY_KEYS = (
    *("image", "tags", "keep", "default", "commands", "binds", "env", "with", "entrypoint"),
    *("platforms", "fits", "share", "shpc"),
)


@dataclass(frozen=True)
class ModuleOptions:
    """What an entry says about each of its modules, whatever the version."""

    commands: Mapping[str, Sequence[str]]
    """The program and its first arguments, for each command's name. If there are none, the catalogue's apply."""
    binds: Sequence[str]
    env: Mapping[str, str]
    presets: Sequence[str]
    entrypoint: bool
    platforms: Sequence[Platform]
    is_from_shpc: bool


@dataclass(frozen=True)
class Entry:
    """One table under [modules], which stands for one or several versions of a module."""

    name: str
    image: str
    tags: Sequence[str]
    """The tags or patterns that take the place of the image's own."""
    keep: int
    """How many tags each pattern stands for."""
    default: str
    """The tag of the default version, or "" for the newest."""
    fits: Sequence[str] | None
    """The partitions on which a tag must run to count. None is none, and an empty list is all that have GPUs."""
    share: bool
    options: ModuleOptions


@dataclass(frozen=True)
class SiteFile:
    """A store, a folder of modules, and what they should hold."""

    store: Path
    module_dir: Path
    entries: Sequence[Entry]


def read_site_file(file: Path, environ: Mapping[str, str]) -> SiteFile:
    """Return what a site file describes. Its relative paths start at its own folder."""
    top = TomlTable.read(file, INVALID, most_bytes=TEXT_FILE_BYTES)
    top.refuse_unknown_keys(_TOP_KEYS)
    top.refuse_repeated_keys()
    folder, modules = file.absolute().parent, top.raw("modules") or {}
    if not isinstance(modules, dict):
        raise top.invalid("'modules' should consist of tables such as [modules.pytorch]")
    platforms = _platforms(top) or [parse_platform(None)]
    entries = []
    for name, fields in modules.items():
        if not isinstance(fields, dict):
            raise top.invalid(
                f"'{excerpt(name)}' should be a table: [modules.{excerpt(name)}], with image = ... under it"
            )
        table = TomlTable(fields, f"{file}, [modules.{excerpt(name)}]", INVALID)
        entries.append(_read_entry(name, table, platforms, folder, environ))
    return SiteFile(
        store=_folder(top, "store", folder, environ),
        module_dir=_folder(top, "module_dir", folder, environ),
        entries=entries,
    )


def _folder(top: TomlTable, key: str, start: Path, environ: Mapping[str, str]) -> Path:
    if not top.text(key):
        raise top.invalid(f"it has no '{key}'", f'a line such as {key} = "/sw/{key}", before the first [table]')
    return Path(os.path.abspath(_path(top.text(key), top, start, environ)))


def _path(text: str, table: TomlTable, start: Path, environ: Mapping[str, str]) -> str:
    """Return a path with its variables replaced. cron sets few of them, so one that is missing is an error."""
    if name := first_unset_variable(text, environ):
        raise table.invalid(f"'{excerpt(text)}' uses ${excerpt(name)}, which is not set")
    return os.path.join(start, os.path.expanduser(expand_variables(text, environ)))


def _read_entry(
    name: str, table: TomlTable, platforms: Sequence[Platform], folder: Path, environ: Mapping[str, str]
) -> Entry:
    if not table.text("image"):
        raise table.invalid("it has no 'image'", 'a line image = "..."; and quotes around a name that has a dot')
    table.refuse_unknown_keys(_ENTRY_KEYS)
    table.refuse_repeated_keys()
    with table.blamed():
        name = require_module_name(f"{name.strip().strip('/')}/VERSION").removesuffix("/VERSION")
    keep = table.number("keep", least=1, most=MOST_KEPT) or 1
    env = table.variables("env")
    for variable in env:
        require_variable_name(variable, f"{table.place}: ")
    options = ModuleOptions(
        commands=_commands(table),
        binds=[_path(text, table, folder, environ) for text in table.texts("binds")],
        env=env,
        presets=table.texts("with"),
        entrypoint=table.flag("entrypoint"),
        platforms=_platforms(table) or platforms,
        is_from_shpc=table.flag("shpc"),
    )
    return Entry(
        name=name,
        image=table.text("image"),
        tags=table.texts("tags"),
        keep=keep,
        default=table.text("default"),
        fits=_fits(table),
        share=table.flag("share"),
        options=options,
    )


def _platforms(table: TomlTable) -> list[Platform]:
    texts = table.texts("platforms")
    with table.blamed():
        return list(dict.fromkeys(map(parse_platform, texts)))


def _fits(table: TomlTable) -> Sequence[str] | None:
    if isinstance(table.raw("fits"), (list, str)):
        return table.texts("fits")
    return () if table.flag("fits") else None


def _commands(table: TomlTable) -> dict[str, Sequence[str]]:
    """Return the commands from a list of programs, a table of names with their lines, or a list that has both."""
    value = table.raw("commands") or []
    commands: dict[str, Sequence[str]] = {}
    for item in value if isinstance(value, list) else [value]:
        lines = {os.path.basename(item.strip()): [item.strip()]} if isinstance(item, str) else item
        if not isinstance(lines, dict):
            raise table.invalid("'commands' should be a list of programs, or a table such as { py = \"python3 -u\" }")
        for name, line in lines.items():
            if name in commands:
                raise table.invalid(f"two commands have the name {excerpt(name)}")
            with table.blamed():
                commands[name] = command_words(name, line)
    return commands


def command_words(name: str, line: object) -> list[str]:
    """Return the words that a command stands for. They are a list, or one text that is split as a shell would."""
    if isinstance(line, str) and len(line) > COMMAND_BYTES:
        limit = format_size(COMMAND_BYTES)
        raise SifmanError(f"the command {excerpt(name)} is over the limit of {limit}", code="over-limit")
    try:
        words = shlex.split(line) if isinstance(line, str) else line
    except ValueError as error:
        raise SifmanError(f"the command {excerpt(name)} has an open quote", code=INVALID) from error
    if not isinstance(words, list) or not words or not all(isinstance(it, str) and "\0" not in it for it in words):
        raise SifmanError(
            f"the command {excerpt(name)} should be a program with any arguments",
            'quotes around a name that has a dot: "python3.9" = "..."',
            code=INVALID,
        )
    if "/" in name:
        raise SifmanError(f"the command's name {excerpt(name)} has a slash", code=INVALID)
    require_command_name(name)
    require_command_name(words[0])
    return words
