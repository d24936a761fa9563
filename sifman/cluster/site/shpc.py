"""Turning the container.yaml files of Singularity Registry HPC (shpc) into entries of a site file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.reference import parse_reference
from sifman.base.text import excerpt, format_list
from sifman.base.textfile import read_text
from sifman.base.yaml_text import load_yaml
from sifman.cluster.module_records import require_module_name
from sifman.cluster.site.file import command_words
from sifman.launch.envfile import require_variable_name
from sifman.registry.tags import newest_first

_INVALID = "invalid-shpc-file"
_FILE_NAME = "container.yaml"


@dataclass
class ShpcEntry:
    """What one container.yaml says, as far as a site file can say it too."""

    name: str
    image: str
    tags: Sequence[str]
    default: str
    env: Mapping[str, str]
    commands: dict[str, str] = field(default_factory=dict)

    def as_toml(self) -> str:
        """Return the entry's tables."""
        fields: dict[str, object] = {"image": self.image, "tags": self.tags, "default": self.default, "shpc": True}
        fields |= {"env": self.env, "commands": self.commands}
        return tomlkit.dumps({"modules": {self.name: {key: value for key, value in fields.items() if value}}})


def find_shpc_files(paths: Sequence[str]) -> Iterator[Path]:
    """Yield the files that were named, and each container.yaml in or below a folder that was."""
    for path in map(Path, paths):
        yield from sorted(path.rglob(_FILE_NAME)) if path.is_dir() else [path]


def read_shpc_file(file: Path, installed: Path | None) -> ShpcEntry | None:
    """Return the entry for a container.yaml, with all its tags.

    `installed` is shpc's folder of modules. With it, only the tags in there count, and without any the result is None.
    """
    fields = _fields_in(file)
    source = fields.get("docker") or fields.get("oras")
    if not source or not isinstance(source, str):
        if installed:
            return None
        raise SifmanError(
            f"{file} has no 'docker' or 'oras', so its image is in no registry",
            "sifman import, and an entry whose image is that alias",
            code=_INVALID,
        )
    name = source.strip().rpartition("://")[2].strip("/")
    if installed:
        tags = [path.parent.name for path in (installed / name).glob("*/module.*") if path.suffix in (".lua", ".tcl")]
    else:
        tags = [*_table(fields, "tags", file), *_table(fields, "latest", file)]
    if not tags:
        if installed:
            return None
        raise SifmanError(f"{file} has no tags", code=_INVALID)
    require_module_name(f"{name}/VERSION")

    tags = newest_first(set(tags))
    latest = next(iter(_table(fields, "latest", file)), "")
    entry = ShpcEntry(
        name=name,
        image=parse_reference(name).repository,
        tags=tags,
        default=latest if latest in tags[1:] else "",
        env=_table(fields, "env", file),
    )
    for variable in entry.env:
        require_variable_name(variable, f"{file}: ")
    if expanded := [variable for variable, value in entry.env.items() if "$" in value]:
        logger.warning("%s: shpc let a shell expand the value of %s, and sifman does not", file, format_list(expanded))
    # A command that one tag lacks is left out of that tag's module, so those of all tags can stand together.
    overrides = [file.parent / path for tag, path in _table(fields, "overrides", file).items() if tag in tags]
    for path in (file, *overrides):
        _add_commands(entry.commands, fields if path == file else _fields_in(path), path)
    return entry


def _fields_in(file: Path) -> dict[str, Any]:
    fields = load_yaml(read_text(file), file, code=_INVALID)
    if not isinstance(fields, dict):
        raise SifmanError(f"{file} is not a {_FILE_NAME} of shpc", code=_INVALID)
    return {str(key).lower(): value for key, value in fields.items()}


def _table(fields: Mapping[str, Any], key: str, file: Path) -> dict[str, str]:
    table = fields.get(key) or {}
    if table in ("null", "~"):
        return {}
    if not isinstance(table, dict) or not all(isinstance(value, str) for value in table.values()):
        raise SifmanError(f"{file}: '{key}' should have lines of the form NAME: VALUE", code=_INVALID)
    return table


def _add_commands(commands: dict[str, str], fields: Mapping[str, Any], file: Path) -> None:
    """Add the aliases of a file, which shpc lets be a table or a list, unless their names are taken."""
    aliases = fields.get("aliases")
    if not isinstance(aliases, list):
        aliases = [{"name": name, "command": line} for name, line in _table(fields, "aliases", file).items()]
    for alias in aliases:
        if not isinstance(alias, dict) or not all(isinstance(alias.get(key), str) for key in ("name", "command")):
            raise SifmanError(f"{file}: each alias should have a name and a command", code=_INVALID)
        try:
            command_words(alias["name"], alias["command"])
        except SifmanError as error:
            logger.warning("%s: left out an alias: %s", file, error)
            continue
        commands.setdefault(alias["name"], alias["command"])
        if options := alias.get("singularity_options") or alias.get("singularity_script"):
            logger.warning(
                "%s: %s does without '%s'; binds or a preset can take its place",
                file,
                alias["name"],
                excerpt(str(options)),
            )
