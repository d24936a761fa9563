"""What a preset comes to on this node: its module is loaded, its paths are filled in, and its libraries are found."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.log import logger
from sifman.container.presets.files import Preset
from sifman.launch.binds import Bind, parse_bind
from sifman.launch.discovery import load_module

if TYPE_CHECKING:
    from sifman.libraries.library import Library


@dataclass(frozen=True)
class NodePreset:
    """A preset with all that it names found on this node."""

    preset: Preset
    module_variables: Mapping[str, str] = field(repr=False)
    """The variables that loading its modules sets or changes."""
    binds: Sequence[Bind]
    libraries: Sequence[Library]


def find_on_node(preset: Preset, environ: Mapping[str, str]) -> NodePreset:
    """Return what a preset comes to here, or raise an error if this node lacks its module or one of its libraries."""
    variables: dict[str, str] = {}
    for module in preset.modules:
        changes = load_module(module, {**environ, **variables})
        if changes is None:
            raise _unusable(preset, f"its module {module} does not load", f"module load {module}, to see why")
        variables |= changes
    environ = {**environ, **variables}
    return NodePreset(
        preset=preset,
        module_variables=variables,
        binds=[bind for text in preset.binds for bind in _binds(_filled_in(text, preset, environ), preset)],
        libraries=[library for entry in preset.libraries for library in _libraries(entry, preset, environ)],
    )


def _filled_in(path: str, preset: Preset, environ: Mapping[str, str]) -> str:
    """Return a path with its variables replaced. A relative one starts at the preset's folder."""
    return os.path.join(preset.file.parent, os.path.expanduser(expand_variables(path, environ)))


def _binds(text: str, preset: Preset) -> list[Bind]:
    """Return the binds in one entry. One preset serves all nodes, and a login node has no /var/spool/slurmd."""
    if not os.path.exists(text) and not os.path.exists(text.partition(":")[0]):
        logger.debug("this node lacks %s, which the preset %s would mount", text, preset.name)
        return []
    return parse_bind(text, f"the preset {preset.name}")


def _libraries(entry: str, preset: Preset, environ: Mapping[str, str]) -> list[Library]:
    from sifman.libraries.node import find_libraries  # noqa: PLC0415  (it brings the ELF parser)

    wanted = _filled_in(entry, preset, environ) if "/" in entry else entry
    libraries = find_libraries(wanted, environ)
    if not libraries:
        fault = "is no shared library for this node" if os.path.exists(wanted) else "is not on this node"
        raise _unusable(preset, f"{wanted} {fault}", f"a compute node; or correct {preset.file}")
    return libraries


def _unusable(preset: Preset, problem: str, hint: str) -> SifmanError:
    return SifmanError(f"the preset {preset.name} cannot be used: {problem}", hint, code="preset-unusable")
