"""Filling in the {{ ARGUMENTS }} of a definition file, which Apptainer before 1.2 and SingularityCE before 4 cannot.

The rules are Apptainer's. Where it would stop, or leave the braces of a known argument in a command, they go further.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.limits import TEXT_FILE_BYTES
from sifman.base.log import logger
from sifman.base.text import excerpt, format_size
from sifman.builder.definition_file import split_sections, split_stages

_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}", re.ASCII)
_COMMENT_START = re.compile(r"#[^!]")
"""Apptainer takes this for the start of a comment wherever it stands in a line, even within quotes."""
_MAX_DEPTH = 50
"""How many arguments may be defined by each other."""


def filled_stages(text: str, file: Path, given: Mapping[str, str], used_arguments: set[str]) -> list[str]:
    """Return the text of each stage with its arguments filled in. The names of those are added to `used_arguments`."""
    parts = split_stages(text)
    defaults = [_defaults_of(part, file) for part in parts]
    all_defaults = {name: value for own in defaults for name, value in own.items()}
    given = {name.strip(): value.strip() for name, value in given.items()}
    stages = []
    first_line = 1 + parts[0].count("\n")
    for stage, own_defaults in zip(parts[1:], defaults[1:]):
        scope = _Scope(
            file=file,
            text=stage,
            first_line=first_line,
            values={**all_defaults, **own_defaults, **given},
            given=given,
            borrowed=set(all_defaults) - set(own_defaults) - set(given),
            used_arguments=used_arguments,
        )
        stages.append(_PLACEHOLDER.sub(scope.replacement, stage))
        first_line += stage.count("\n")
    return stages


def _defaults_of(stage: str, file: Path) -> dict[str, str]:
    """Return the values in a stage's %arguments. A value is the rest of its line, with any quotes and any comment."""
    defaults = {}
    _, sections = split_sections(stage)
    for line in (line for section in sections if section.name == "arguments" for line in section.lines):
        name, equals, value = line.partition("=")
        if equals and name:
            defaults[name.strip()] = value.strip()
        else:
            logger.warning("%s: left out '%s' in %%arguments, which is not NAME=VALUE", file, excerpt(line))
    return defaults


@dataclass
class _Scope:
    """The arguments that one stage sees."""

    file: Path
    text: str
    first_line: int
    values: Mapping[str, str]
    given: Mapping[str, str]
    """The values of --build-arg, which are also among `values`."""
    borrowed: set[str]
    """The names whose default stands outside this stage."""
    used_arguments: set[str]
    _filled_values: dict[str, str] = field(default_factory=dict)
    _filled_size: int = 0

    def replacement(self, placeholder: re.Match[str]) -> str:
        """Return what stands in the place of one {{ NAME }} of the stage's text."""
        name, start = placeholder[1], placeholder.start()
        before = self.text[self.text.rfind("\n", 0, start) + 1 : start]
        is_comment_line = _COMMENT_START.match(before.lstrip())
        may_be_comment = _COMMENT_START.search(before) or before.lstrip().startswith("#")
        if is_comment_line or (may_be_comment and name not in self.values):
            return placeholder[0]
        value = self._value_of(name, start, outer_names=())
        self._filled_size += len(value)
        if self._filled_size > TEXT_FILE_BYTES:
            raise self._fault(start, name, f"grows to more than {format_size(TEXT_FILE_BYTES)} with the others")
        return value

    def _value_of(self, name: str, position: int, *, outer_names: tuple[str, ...]) -> str:
        """Return an argument's value with the arguments in it filled in. `outer_names` are waiting for this one."""
        if name in self._filled_values:
            return self._filled_values[name]
        if name not in self.values:
            raise self._fault(position, name, "has no value")
        if name in outer_names or len(outer_names) > _MAX_DEPTH:
            raise self._fault(position, name, "is defined by itself")
        if name in self.borrowed:
            logger.warning(
                "%s: Apptainer would not find %s, whose default is outside this stage", self._location(position), name
            )
        self.used_arguments.add(name)

        value = self.values[name]
        inner_names = [inner for inner in _PLACEHOLDER.findall(value) if inner in self.values]
        if name in self.given:  # the command line may hold braces that are meant for another program
            inner_names = [inner for inner in inner_names if inner != name]
        waiting = (*outer_names, name)
        inner_values = {inner: self._value_of(inner, position, outer_names=waiting) for inner in inner_names}
        if sum(len(inner_values[inner]) for inner in inner_names) > TEXT_FILE_BYTES:
            raise self._fault(position, name, f"grows to more than {format_size(TEXT_FILE_BYTES)}")
        value = _PLACEHOLDER.sub(lambda inner: inner_values.get(inner[1], inner[0]), value)
        self._filled_values[name] = value
        return value

    def _location(self, position: int) -> str:
        line_number = self.first_line + self.text.count("\n", 0, position)
        return f"{self.file}, line {line_number}"

    def _fault(self, position: int, name: str, problem: str) -> SifmanError:
        message = f"{self._location(position)}: {name} {problem}"
        return SifmanError(message, f"--build-arg {name}=VALUE", code="invalid-recipe")
