"""Finding the runtime: the setting, then PATH, then the site's module, then sifman's own copy."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.folders import personal_folder
from sifman.base.log import ignoring
from sifman.base.programs import find_program, run_command
from sifman.base.settings import Settings
from sifman.launch.runtime import Runtime, identify

_NAMES = ("apptainer", "singularity")
_LOAD = 'eval "$("$0" sh load "$1")" >&2 && exec env -0'
_SHELL_STATE = ("_", "PWD", "OLDPWD", "SHLVL")


def own_runtime(environ: Mapping[str, str]) -> Path:
    """A link to the prefix that `sifman runtime install` made."""
    return personal_folder(environ) / "runtime" / "current"


def is_own_helper_faulty(environ: Mapping[str, str], helper: str | None = None) -> bool:
    """Return whether `runtime install` once brought libfuse 3.18; with `helper`, also whether that is the one in use.

    conda-forge's build of it never answers a statx that asks for the birth time, which Linux 6.6 began to pass on.
    """
    prefix = os.path.realpath(own_runtime(environ))
    if helper and not os.path.realpath(helper).startswith(prefix + os.sep):
        return False
    with ignoring(OSError):
        return any(name.startswith("libfuse3-3.18.") for name in os.listdir(os.path.join(prefix, "conda-meta")))
    return False


def find_runtime(settings: Settings, environ: Mapping[str, str], spare: str | None = None) -> Runtime:
    """`spare` is the one that the author of a module had."""
    names = (settings.runtime,) if settings.runtime else _NAMES
    if runtime := _search(names, {}, environ):
        return runtime
    modules = [settings.runtime_module] if settings.runtime_module else [name for name in names if "/" not in name]
    for module in modules:
        changes = _load_module(module, environ)
        if changes and (runtime := _search(names, changes, environ)):
            return runtime
    if settings.runtime:
        raise SifmanError(
            f"the runtime {settings.runtime} is not a program that can be started here",
            "sifman config, to see where that is set",
            code="no-runtime",
        )
    if settings.runtime_module:
        raise SifmanError(
            f"the module {settings.runtime_module} does not load, or brings no apptainer or singularity",
            f"module load {settings.runtime_module}, to see why",
            code="no-runtime",
        )
    if runtime := _search([str(own_runtime(environ) / "bin/apptainer"), *filter(None, [spare])], {}, environ):
        return runtime
    raise SifmanError(
        "found no apptainer or singularity on PATH or among the modules",
        "sifman runtime install, which needs no root; or set SIFMAN_RUNTIME",
        code="no-runtime",
    )


def module_command(environ: Mapping[str, str]) -> str | None:
    """The program behind the shell function `module`."""
    commands = (environ.get("LMOD_CMD"), environ.get("MODULES_CMD"), "modulecmd")
    return next(filter(None, (find_program(command, environ) for command in commands if command)), None)


def _search(names: Sequence[str], changes: Mapping[str, str], environ: Mapping[str, str]) -> Runtime | None:
    search_path = changes.get("PATH", environ.get("PATH", os.defpath))
    program = next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)
    if not program:
        return None
    # A conda build finds squashfuse and unsquashfs, which lie beside it, only through PATH.
    folder = os.path.dirname(os.path.realpath(program))
    if folder not in map(os.path.realpath, search_path.split(os.pathsep)):
        changes = {**changes, "PATH": folder + os.pathsep + search_path}
    return identify(os.path.abspath(program), changes, environ)


def _load_module(module: str, environ: Mapping[str, str]) -> dict[str, str]:
    """What loading the module would change in the environment. The user's shell stays as it is."""
    command = module_command(environ)
    answer = run_command(["/bin/sh", "-c", _LOAD, command, module], 60, env=environ) if command else None
    pairs = (item.partition("=") for item in answer.out.split("\0") if item) if answer and answer.status == 0 else ()
    return {name: value for name, _, value in pairs if environ.get(name) != value and name not in _SHELL_STATE}
