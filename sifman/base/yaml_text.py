"""Reading the YAML files that users write, with errors that name the line."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from sifman.base.errors import SifmanError
from sifman.base.limits import TEXT_FILE_BYTES, YAML_ENTRIES
from sifman.base.log import warn_once
from sifman.base.text import excerpt, format_size
from sifman.base.textfile import with_plain_spaces

_STRAY_BLANKS = re.compile(r"(?m)(?<=[-:])[ \t]+|(?<=\S)[ \t]+(?=#|$)|^[ \t]+(?=#|$)")


def with_plain_blanks(text: str) -> str:
    """Return YAML with spaces for non-breaking ones, and for the tabs that micromamba allows. No position changes."""
    return _STRAY_BLANKS.sub(lambda blanks: " " * len(blanks[0]), with_plain_spaces(text))


def load_yaml(text: str, file: Path, *, code: str = "invalid-recipe") -> Any:
    """Return what a YAML text holds. Every value stays text: a version 3.10 must not become 3.1."""
    if text.count("\n") + text.count(",") > YAML_ENTRIES:
        raise SifmanError(
            f"{file} is over the limit of {YAML_ENTRIES} lines and commas for a YAML file",
            "check that it is the right file",
            code="over-limit",
        )
    try:
        loader = yaml.BaseLoader(with_plain_blanks(text))
        document = loader.get_single_node()
        if document is None:
            return None
        if _expanded_size(document, file, sizes={}) > TEXT_FILE_BYTES:
            raise SifmanError(
                f"{file} is over the limit of {format_size(TEXT_FILE_BYTES)} once its *aliases are written out",
                code="over-limit",
            )
        return loader.construct_document(document)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{file}, line {mark.line + 1}" if mark else file
        problem = getattr(error, "problem", None) or "it is malformed"
        is_at_tab = mark is not None and text.startswith("\t", mark.index)
        hint = "spaces in the place of the tab, which YAML does not allow there" if is_at_tab else None
        raise SifmanError(f"{location}: this is not YAML: {problem}", hint, code=code) from error


def _expanded_size(node: yaml.Node, file: Path, sizes: dict[yaml.Node, int]) -> int:
    """Return about how many characters a node would have without aliases, and warn of each key that it repeats.

    `sizes` has the lists and mappings that have been seen, so that each is looked at once.
    """
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if node not in sizes:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _warn_of_repeated_keys(node, file)
            children = [child for pair in node.value for child in pair]
        sizes[node] = 1 + sum(_expanded_size(child, file, sizes) for child in children)
    return sizes[node]


def _warn_of_repeated_keys(mapping: yaml.MappingNode, file: Path) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            line = key.start_mark.line + 1
            if key.value in lines:
                warn_once(
                    f"{file}, line {lines[key.value]}: '{excerpt(key.value)}' is ignored, "
                    f"because line {line} has that key again"
                )
            lines[key.value] = line
