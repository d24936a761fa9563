"""Conda's environment.yml. An edit changes only the lines that it must, so comments and layout stay."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.yaml_text import with_plain_blanks
from sifman.builder.conda_file import conda_name, parse_environment
from sifman.environments.dependencies import Declaration
from sifman.environments.files import ProjectFiles
from sifman.environments.lists import requirements_txt

_PLAIN_SCALAR = re.compile(r"[\w.][\w.=<>!*/+-]*(::[\w.=<>!*+-]+)?|-e \.[\w./-]*")


def read(file: Path, spec: EnvironmentSpec, files: ProjectFiles) -> Declaration:
    """Return the conda packages of the file, and what its `pip:` section says."""
    environment = parse_environment(files.read(file), file)
    lines = [(f"{file}: ", line) for line in environment.pip]
    return replace(requirements_txt.read_lines(lines, file.parent, files), conda=environment)


def add(text: str, spec: str, file: Path) -> str:
    """Return the text with a conda package, in the place of that package's entry if it has one."""
    dependencies, _ = _lists_in(text, file)
    return _with_entry(text, dependencies, spec.strip(), lambda entry: conda_name(entry) == conda_name(spec))


def add_for_pip(text: str, requirement: str, file: Path) -> str:
    """Return the text with a requirement in its `pip:` section, which is made if there is none."""
    line = requirements_txt.line_for(requirement, file)
    dependencies, pip_section = _lists_in(text, file)
    if pip_section:
        return _with_entry(text, pip_section, line, lambda entry: requirements_txt.means_the_same_package(entry, line))
    if dependencies.flow_style:
        return _inserted_after(text, dependencies, dependencies.value[-1], f"{{pip: [{_quoted(line)}]}}")
    indent = " " * dependencies.value[-1].start_mark.column
    return _inserted_after(text, dependencies, dependencies.value[-1], f"pip:\n{indent}  - {_quoted(line)}")


def remove(text: str, name: str, file: Path) -> str:
    """Return the text without a package, whether conda or pip installs it. A `pip:` section that empties goes too."""
    dependencies, pip_section = _lists_in(text, file)
    for entry in _scalars(dependencies):
        if conda_name(entry.value) == conda_name(name):
            return remove(_without(text, dependencies, entry), name, file)
    for entry in _scalars(pip_section) if pip_section else ():
        if pip_section and requirements_txt.means_the_same_package(entry.value, name):
            if len(pip_section.value) > 1:
                return _without(text, pip_section, entry)
            section = next(node for node in _mappings(dependencies) if node.value[0][1] is pip_section)
            return _without(text, dependencies, section, last=entry)
    return text


def _lists_in(text: str, file: Path) -> tuple[yaml.SequenceNode, yaml.SequenceNode | None]:
    """Return the list of dependencies, and the `pip:` section within it if that has any entries."""
    text = with_plain_blanks(text)
    parse_environment(text, file)
    document: Any = yaml.compose(text, yaml.BaseLoader)
    dependencies = next(value for key, value in document.value if key.value.lower() == "dependencies")
    sections = (node.value[0][1] for node in _mappings(dependencies))
    return dependencies, next((node for node in sections if isinstance(node, yaml.SequenceNode) and node.value), None)


def _mappings(entries: yaml.SequenceNode) -> list[yaml.MappingNode]:
    return [node for node in entries.value if isinstance(node, yaml.MappingNode) and node.value]


def _scalars(entries: yaml.SequenceNode) -> list[yaml.ScalarNode]:
    return [node for node in entries.value if isinstance(node, yaml.ScalarNode)]


def _with_entry(text: str, entries: yaml.SequenceNode, value: str, is_same: Callable[[str], bool]) -> str:
    for entry in _scalars(entries):
        if is_same(entry.value):
            return text[: entry.start_mark.index] + _quoted(value) + text[entry.end_mark.index :]
    if scalars := _scalars(entries):
        return _inserted_after(text, entries, scalars[-1], _quoted(value))
    start = entries.value[0].start_mark
    separator = ", " if entries.flow_style else "\n" + text[start.index - start.column : start.index]
    return text[: start.index] + _quoted(value) + separator + text[start.index :]


def _inserted_after(text: str, entries: yaml.SequenceNode, previous: yaml.Node, written: str) -> str:
    """Return the text with one more entry in a list, which is written like the entry before it."""
    end = previous.end_mark.index
    if entries.flow_style:
        return f"{text[:end]}, {written}{text[end:]}"
    start, end = previous.start_mark, _end_of_line(text, end)
    return f"{text[:end]}\n{text[start.index - start.column : start.index]}{written}{text[end:]}"


def _without(text: str, entries: yaml.SequenceNode, entry: yaml.Node, last: yaml.Node | None = None) -> str:
    """Return the text without one entry of a list. `last` is the last value in an entry of several lines."""
    start = entry.start_mark
    if not entries.flow_style:
        return text[: start.index - start.column - 1] + text[_end_of_line(text, (last or entry).end_mark.index) :]
    before, after = text[: start.index], text[entry.end_mark.index :]
    if entry is entries.value[0]:
        return before + re.sub(r"^\s*,\s*", "", after)
    return re.sub(r"\s*,\s*$", "", before) + after


def _end_of_line(text: str, position: int) -> int:
    return (text + "\n").index("\n", position)


def _quoted(value: str) -> str:
    return value if _PLAIN_SCALAR.fullmatch(value) else json.dumps(value, ensure_ascii=False)
