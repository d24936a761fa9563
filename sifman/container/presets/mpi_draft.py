"""Drafting a preset from the MPI whose compiler wrapper is on PATH."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping

import tomlkit

from sifman._launcher.paths import is_system_path
from sifman.base.errors import SifmanError
from sifman.base.programs import find_program, run_command
from sifman.base.text import excerpt, printable
from sifman.launch.variables import is_fabric_variable
from sifman.libraries import mpi
from sifman.libraries.library import Library
from sifman.libraries.node import dependencies_of, find_libraries

_ANSWER_SECONDS = 60
_SETTINGS_FOLDERS = {"libibverbs.so.1": "/etc/libibverbs.d", "libucs.so.0": "/etc/ucx", "libmunge.so.2": "/run/munge"}
"""What a library needs of the node beside its own installation."""
_MPI_MODULE = re.compile(r"mpi(?!le|4py)|mvapich|hpcx", re.IGNORECASE)


def draft_mpi_preset(environ: Mapping[str, str]) -> str:
    """Return the text of a preset that gives containers the MPI that `mpicc` links to."""
    compiler = find_program("mpicc", environ)
    if not compiler:
        raise SifmanError("there is no mpicc on PATH", "module load, with the site's MPI", code="missing-program")
    library = _linked_library(compiler, environ)
    heading = printable(f"Drafted from {compiler}, which links to {mpi.product_of(library)}.")

    needed = [dependency.soname for dependency in dependencies_of([library], environ).libraries]
    installation = os.path.dirname(os.path.dirname(library.path))
    folders = [] if is_system_path(installation) else [installation]
    folders += [folder for soname, folder in _SETTINGS_FOLDERS.items() if soname in needed and os.path.isdir(folder)]
    by_soname = os.path.join(os.path.dirname(library.path), library.soname)  # this name outlasts an update
    fields = {
        "libraries": [by_soname if os.path.exists(by_soname) else library.path],
        "binds": [f"{folder}:{folder}:ro" for folder in folders],
        "module": _modules_up_to_mpi(environ),
        "env": {name: value for name, value in sorted(environ.items()) if is_fabric_variable(name)},
    }
    return f"# {heading}\n" + tomlkit.dumps({key: value for key, value in fields.items() if value}).rstrip("\n")


def _linked_library(compiler: str, environ: Mapping[str, str]) -> Library:
    """Return MPI's C library on the command line that the wrapper shows. Every MPI's wrapper knows -show."""
    result = run_command([compiler, "-show"], _ANSWER_SECONDS, env=environ)
    try:
        words = shlex.split(result.out)
    except ValueError:
        words = result.out.split()
    folders = [word.removeprefix("-L") for word in words if word.startswith("-L/")]
    search = {**environ, "LD_LIBRARY_PATH": ":".join([*folders, environ.get("LD_LIBRARY_PATH", "")])}
    for name in (word.removeprefix("-l") for word in words if word.startswith("-lmpi")):
        for library in filter(mpi.family_of, find_libraries(f"lib{name}.so", search)):
            return library
    raise SifmanError(
        f"{compiler} -show names no shared MPI library: {excerpt(result.last_message, 200)}",
        "write the preset yourself, with the libmpi that ldd shows for one of the site's MPI programs",
        code="preset-unusable",
    )


def _modules_up_to_mpi(environ: Mapping[str, str]) -> list[str]:
    """Return the loaded modules as far as MPI's. At many sites it can be loaded only after its compiler's."""
    loaded = list(filter(None, environ.get("LOADEDMODULES", "").split(":")))
    last = max((index for index, name in enumerate(loaded) if _MPI_MODULE.search(name)), default=-1)
    return loaded[: last + 1]
