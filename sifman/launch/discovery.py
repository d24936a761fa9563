"""Finding the runtime: by the setting, then on PATH, then in the site's module, and last sifman's own copy."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.folders import personal_folder
from sifman.base.log import logger
from sifman.base.programs import find_program, run_command
from sifman.base.settings import Settings
from sifman.launch.runtime import Runtime, identify_runtime

RUNTIME_NAMES = ("apptainer", "singularity")
SHIM_START = "#!/bin/sh\n# The shim of sifman.\n"
"""How a shim's text starts. Shims of every release must know each other by it, so it must never change."""
_LOAD_SCRIPT = 'eval "$("$0" sh load "$1")" >&2 && exec env -0'
_LOAD_SECONDS = 60
_SHELL_STATE = ("_", "PWD", "OLDPWD", "SHLVL")
"""Variables that the shell changes by itself, and not because of the module."""


def find_runtime(settings: Settings, environ: Mapping[str, str], spare: str | None = None) -> Runtime:
    """Return the runtime that starts containers here, or raise an error that says how to get one.

    `spare` is a program to try last: the runtime that the author of a module had.
    """
    runtime, reason = _search_everywhere(settings, environ, spare)
    logger.debug("the runtime is %s at %s, because %s", runtime, runtime.program, reason)
    return runtime


def own_runtime_prefix(environ: Mapping[str, str]) -> Path:
    """Return the link to the conda prefix that `sifman runtime install` made last. It need not exist."""
    return personal_folder(environ) / "runtime" / "current"


def is_own_helper_faulty(environ: Mapping[str, str], helper: str | None = None) -> bool:
    """Return whether `sifman runtime install` has brought libfuse 3.18, with which the FUSE helper hangs.

    If `helper` is given, it must also be that installation's. conda-forge's build of the library never answers a statx
    that asks for the birth time, which Linux 6.6 began to pass on.
    """
    prefix = os.path.realpath(own_runtime_prefix(environ))
    if helper and not os.path.realpath(helper).startswith(prefix + os.sep):
        return False
    with suppress(OSError):  # most users have installed none
        return any(name.startswith("libfuse3-3.18.") for name in os.listdir(os.path.join(prefix, "conda-meta")))
    return False


def module_command(environ: Mapping[str, str]) -> str | None:
    """Return the program behind the shell function `module`, or None if this machine has no module system."""
    for command in (environ.get("LMOD_CMD"), environ.get("MODULES_CMD"), "modulecmd"):
        if command and (program := find_program(command, environ)):
            return program
    return None


def is_shim(program: str) -> bool:
    """Return whether a program is one of those that `sifman shim` writes, which only pose as a runtime."""
    with suppress(OSError), open(program, "rb") as file:  # a runtime may be executable without being readable
        return file.read(len(SHIM_START)) == SHIM_START.encode()
    return False


def _search_everywhere(settings: Settings, environ: Mapping[str, str], spare: str | None) -> tuple[Runtime, str]:
    """Return the first runtime in the order of preference, and the reason for taking it."""
    names = (settings.runtime,) if settings.runtime else RUNTIME_NAMES
    if runtime := _search(names, {}, environ):
        return runtime, "the setting runtime names it" if settings.runtime else "it is on PATH"

    modules = [settings.runtime_module] if settings.runtime_module else [name for name in names if "/" not in name]
    for module in modules:
        changes = load_module(module, environ)
        if changes and (runtime := _search(names, changes, environ)):
            return runtime, f"none is on PATH, and the module {module} brings it"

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
    if runtime := _search([str(own_runtime_prefix(environ) / "bin/apptainer")], {}, environ):
        return runtime, "the site has none, and sifman runtime install has brought it"
    if spare and (runtime := _search([spare], {}, environ)):
        return runtime, "there is no other, and the author of the wrapper had it"
    if container := environ.get("APPTAINER_CONTAINER") or environ.get("SINGULARITY_CONTAINER"):
        raise SifmanError(
            f"another image cannot be started from inside the container {container}, which has no runtime",
            "call it outside the container, or use one image that has both programs",
            code="no-runtime",
        )
    raise SifmanError(
        "found no apptainer or singularity on PATH or among the modules",
        "sifman runtime install, which needs no root; or set SIFMAN_RUNTIME",
        code="no-runtime",
    )


def _search(names: Sequence[str], changes: Mapping[str, str], environ: Mapping[str, str]) -> Runtime | None:
    """Return the first of these programs that is on PATH once `changes` are made to the environment."""
    search_path = changes.get("PATH", environ.get("PATH", os.defpath))
    found = (shutil.which(name, path=folder or ".") for name in names for folder in search_path.split(os.pathsep))
    program = next((program for program in found if program and not is_shim(program)), None)
    if not program:
        return None
    # A conda build finds squashfuse and unsquashfs, which lie beside it, only through PATH.
    folder = os.path.dirname(os.path.realpath(program))
    if folder not in map(os.path.realpath, search_path.split(os.pathsep)):
        changes = {**changes, "PATH": folder + os.pathsep + search_path}
    return identify_runtime(os.path.abspath(program), changes, environ)


def load_module(module: str, environ: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables that loading a module would set or change, or None if it does not load."""
    command = module_command(environ)
    if not command:
        logger.debug("the module %s cannot be loaded, because there is no module system", module)
        return None
    # Its output is the whole environment, so that must stay out of the log.
    result = run_command(["/bin/sh", "-c", _LOAD_SCRIPT, command, module], _LOAD_SECONDS, env=environ)
    if result.status != 0:
        logger.debug("%s cannot load the module %s: exit status %s", command, module, result.status)
        return None
    changes = {}
    for assignment in filter(None, result.out.split("\0")):
        name, _, value = assignment.partition("=")
        if environ.get(name) != value and name not in _SHELL_STATE:
            changes[name] = value
    logger.debug("loading the module %s with %s changes: %s", module, command, ", ".join(changes) or "nothing")
    return changes
