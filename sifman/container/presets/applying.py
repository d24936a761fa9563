"""Applying presets to a start, and checking their libraries against its image.

A preset that the user has named must work, or the start is refused. A default one that does not is left out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sifman.base.errors import IncompatibleError, SifmanError
from sifman.base.log import ignoring, logger
from sifman.container.image_libraries import swap_for
from sifman.container.presets.files import default_presets, named_presets
from sifman.container.presets.on_node import NodePreset, find_on_node
from sifman.images.local import LocalImage
from sifman.launch.binds import Bind
from sifman.launch.node_libraries import LibraryMounts
from sifman.launch.ranks import is_rank
from sifman.launch.request import ExecRequest

_LIBRARY_PATH = "LD_LIBRARY_PATH"


@dataclass(frozen=True)
class Presets:
    """The presets of one start. Of two that set the same thing, a named one wins, and otherwise the later."""

    defaults: Sequence[NodePreset] = ()
    named: Sequence[NodePreset] = ()

    @classmethod
    def choose(cls, names: Sequence[str], environ: Mapping[str, str], *, with_defaults: bool) -> Presets:
        """Return the presets that `--with` names, and perhaps the default ones, as this node has them."""
        defaults = []
        for preset in default_presets(names, environ) if with_defaults else ():
            try:
                defaults.append(find_on_node(preset, environ))
            except SifmanError as error:
                _report_left_out(str(error), environ)
        return cls(defaults=defaults, named=[find_on_node(it, environ) for it in named_presets(names, environ)])

    @property
    def all(self) -> list[NodePreset]:
        """All of them, from the weakest to the strongest."""
        return [*self.defaults, *self.named]

    @property
    def module_variables(self) -> dict[str, str]:
        """What their modules set, as if the user had loaded them. The search paths would reach only the runtime."""
        variables = {name: value for found in self.all for name, value in found.module_variables.items()}
        return {name: value for name, value in variables.items() if name not in ("PATH", _LIBRARY_PATH)}

    def under(self, request: ExecRequest) -> ExecRequest:
        """Return the request with the presets' binds, variables and runtime arguments. Its own outrank them."""
        env = {name: value for found in self.all for name, value in found.preset.env.items() if name != _LIBRARY_PATH}
        runtime_args = [argument for found in self.all for argument in found.preset.runtime_args]
        return replace(
            request,
            binds=[*(bind for found in self.all for bind in found.binds), *request.binds],
            env={**env, **request.env},
            runtime_args=[*runtime_args, *request.runtime_args],
        )

    def fitted_to(self, image: LocalImage, environ: Mapping[str, str], *, check: bool) -> tuple[Presets, LibraryMounts]:
        """Return the presets that apply to an image, and the mounts of their libraries.

        With `check`, a named preset that is certain to fail is an error.
        """
        defaults, mounts = [], LibraryMounts()
        for found in self.defaults:
            try:
                mounts = _library_mounts(found, image, environ, check=True).before(mounts)
                defaults.append(found)
            except SifmanError as error:
                _report_left_out(str(error), environ)
        for found in self.named:
            mounts = _library_mounts(found, image, environ, check=check).before(mounts)
        return replace(self, defaults=defaults), mounts


def require_presets_fit(names: Sequence[str], image: LocalImage, environ: Mapping[str, str], *, check: bool) -> None:
    """Refuse a job, a module or a kernel whose preset does not exist, or is certain to fail with its image.

    The start will be on another node, so a preset whose libraries are not on this one is checked only there.
    """
    for preset in named_presets(names, environ):
        found = None
        with ignoring(SifmanError):
            found = find_on_node(preset, environ)
        if found:
            _library_mounts(found, image, environ, check=check)


def _library_mounts(found: NodePreset, image: LocalImage, environ: Mapping[str, str], *, check: bool) -> LibraryMounts:
    name, own_path = found.preset.name, list(filter(None, found.preset.env.get(_LIBRARY_PATH, "").split(":")))
    if not found.libraries:
        return LibraryMounts(search_path=own_path)
    swap = swap_for(found.libraries, image, {**environ, **found.module_variables})
    if swap.mismatch:
        message = f"the preset {name} does not suit {image.name}: {swap.mismatch.problem}"
        if check:
            raise IncompatibleError(message, swap.mismatch.remedy)
        logger.warning("%s", message)
    for doubt in swap.doubts:
        logger.warning("the preset %s may not work: %s", name, doubt)
    binds = [
        Bind(source=source, destination=destination, reason=f"the preset {name}", options=("ro",))
        for destination, source in swap.mounts.items()
    ]
    return LibraryMounts(binds=binds, search_path=[swap.library_folder, *own_path], folders=swap.folders)


def _report_left_out(problem: str, environ: Mapping[str, str]) -> None:
    """Say that a default preset is left out. Only the ranks of a parallel job would miss it."""
    report = logger.warning if is_rank(environ) else logger.debug
    report("%s; this default is left out", problem)
