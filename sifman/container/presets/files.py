"""Finding and reading the files presets/NAME.toml, which lie beside the site's and the user's settings files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import names_in
from sifman.base.log import warn_once
from sifman.base.settings import site_file, user_file
from sifman.base.text import excerpt, format_list
from sifman.base.toml_table import TomlTable
from sifman.launch.envfile import require_variable_name

NO_DEFAULTS = "none"
"""The name that `--with` takes for switching the default presets off."""
_INVALID = "invalid-preset"
_KEYS = ("libraries", "binds", "env", "module", "runtime_args", "default")


@dataclass(frozen=True)
class Preset:
    """A preset as its file has it. Its paths may still hold variables, which its module may set."""

    name: str
    file: Path
    libraries: Sequence[str]
    binds: Sequence[str]
    env: Mapping[str, str]
    modules: Sequence[str]
    runtime_args: Sequence[str]
    is_default: bool
    """Whether it applies without `--with`."""


def own_presets_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder of the user's own presets, which need not exist."""
    return user_file(environ).with_name("presets")


def split_names(values: Sequence[str]) -> list[str]:
    """Return the names in the values of `--with`, each of which may hold several with commas between them."""
    names = (name.strip().lower().removesuffix(".toml") for value in values for name in value.split(","))
    return list(dict.fromkeys(filter(None, names)))


def named_presets(values: Sequence[str], environ: Mapping[str, str]) -> list[Preset]:
    """Return the presets that the values of `--with` name, in that order."""
    names = [name for name in split_names(values) if name != NO_DEFAULTS]
    files = _preset_files(environ) if names else {}
    for name in names:
        if name not in files:
            known = f"there are {format_list(sorted(files))}" if files else "neither the site nor you have any"
            raise SifmanError(
                f"there is no preset '{excerpt(name)}'; {known}",
                f"sifman doctor --mpi, which drafts one for {own_presets_folder(environ)}",
                code="no-such-preset",
            )
    return [_read_preset(name, files[name]) for name in names]


def default_presets(values: Sequence[str], environ: Mapping[str, str]) -> list[Preset]:
    """Return the presets that apply although the values of `--with` do not name them."""
    names, presets = split_names(values), []
    for name, file in sorted({} if NO_DEFAULTS in names else _preset_files(environ).items()):
        try:
            presets += [] if name in names else [_read_preset(name, file)]
        except SifmanError as error:  # a slip in one file must not stop every job
            warn_once(f"{error}; that preset is ignored")
    return [preset for preset in presets if preset.is_default]


def _preset_files(environ: Mapping[str, str]) -> dict[str, Path]:
    """Return the file of each preset, by its name in lower case. The user's outranks the site's."""
    files = {}
    for folder in (site_file(environ).with_name("presets"), own_presets_folder(environ)):
        for name in names_in(folder):
            if name.lower().endswith(".toml") and not name.startswith("."):
                files[name.lower().removesuffix(".toml")] = folder / name
    return files


def _read_preset(name: str, file: Path) -> Preset:
    table = TomlTable.read(file, _INVALID)
    table.warn_of_unknown_keys(_KEYS)
    table.warn_of_repeated_keys()
    env = table.variables("env")
    for variable in env:
        require_variable_name(variable, f"{file}: ")
    return Preset(
        name=name,
        file=file,
        libraries=table.texts("libraries"),
        binds=table.texts("binds"),
        env=env,
        modules=table.texts("module"),
        runtime_args=table.texts("runtime_args"),
        is_default=table.flag("default"),
    )
