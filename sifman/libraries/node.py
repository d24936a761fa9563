"""Finding libraries on this node, and what they depend on. The node's own loader is asked, so the answer is its."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.loader_cache import cached_libraries
from sifman.base.log import ignoring
from sifman.base.programs import find_program, run_command
from sifman.libraries.library import Library, is_part_of_glibc, read_library

_LDD_SECONDS = 60
_PLUGIN_FOLDERS = {
    "libucs": "ucx",
    "libucc": "ucc",
    "libfabric": "libfabric",
    "libibverbs": "libibverbs",
    "libopen-pal": "openmpi",
    "libpmix": "pmix",
}
"""The libraries that open plug-ins as they run, each with the folder beside it that holds them."""


@dataclass(frozen=True)
class Dependencies:
    """All that some libraries need on this node, apart from the C library."""

    libraries: Sequence[Library]
    """The libraries that they link to, directly or not, and those that the plug-ins of any of them link to."""
    plugins: Sequence[Library]
    missing: Sequence[str]
    """The sonames that the node's loader does not find. A plug-in may lack any, and is then just not used."""


def library_at(path: str) -> Library | None:
    """Return the library in one of the node's files, or None if there is none or it is for another processor."""
    library = _read(path)
    return library if library and _own_machine() in (None, library.machine) else None


def find_libraries(entry: str, environ: Mapping[str, str]) -> list[Library]:
    """Return the libraries that an absolute path stands for, which may have wildcards, or the one with a soname."""
    if "/" in entry:
        paths = [entry] if os.path.exists(entry) else sorted(glob.glob(entry))
        one_for_each_file = {os.path.realpath(path): path for path in paths}  # most are links to another
        return list(filter(None, map(library_at, one_for_each_file.values())))
    paths = [f"{folder}/{entry}" for folder in environ.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(folder)]
    paths += [path for name, path in cached_libraries(environ) or () if name == entry]
    first = next(filter(None, map(library_at, paths)), None)
    return [first] if first else []


def plugin_folder_of(library: Library) -> str | None:
    """Return the folder from which a library opens its plug-ins, if it has one."""
    name = _PLUGIN_FOLDERS.get(library.soname.partition(".so")[0])
    folder = os.path.join(os.path.dirname(library.path), name) if name else None
    return folder if folder and os.path.isdir(folder) else None


def dependencies_of(libraries: Sequence[Library], environ: Mapping[str, str]) -> Dependencies:
    """Return what the libraries need. Those among them that others link to are not listed again."""
    known = {library.soname: library for library in libraries}
    missing = _add_linked(known, libraries, environ)
    plugins: dict[str, list[Library]] = {}
    # The library that one plug-in links to may have plug-ins of its own.
    while folders := {folder for folder in map(plugin_folder_of, known.values()) if folder} - plugins.keys():
        for folder in sorted(folders):
            plugins[folder] = find_libraries(f"{glob.escape(folder)}/*.so*", environ)
        _add_linked(known, [plugin for folder in sorted(folders) for plugin in plugins[folder]], environ)
    return Dependencies(
        libraries=[library for library in known.values() if library not in libraries],
        plugins=[plugin for found in plugins.values() for plugin in found],
        missing=missing,
    )


@functools.cache
def _own_machine() -> str | None:
    python = _read(sys.executable)
    return python.machine if python else None


def _read(path: str) -> Library | None:
    if os.path.isfile(path):
        with ignoring(OSError), open(path, "rb") as file:
            return read_library(file, os.path.realpath(path))
    return None


def _add_linked(known: dict[str, Library], libraries: Sequence[Library], environ: Mapping[str, str]) -> list[str]:
    """Add what the libraries link to, by soname, to those that are known. Return the sonames that were not found."""
    if not libraries:
        return []
    ldd = find_program("ldd", {"PATH": f"{environ.get('PATH', '')}:/usr/bin"})
    if not ldd:
        raise SifmanError("finding what a library needs takes ldd, which is not installed", code="missing-program")
    variables = {"LC_ALL": "C", "LD_LIBRARY_PATH": environ.get("LD_LIBRARY_PATH", "")}  # no preload may be listed
    result = run_command([ldd, *(library.path for library in libraries)], _LDD_SECONDS, env=variables)
    if result.status is None:
        raise SifmanError(f"ldd gave no answer about {libraries[0].path}", code="preset-unusable")
    for soname, path in re.findall(r"(?m)^\t(\S+) => (/.*) \(0x\w+\)$", result.out):
        if soname not in known and not is_part_of_glibc(soname) and (library := _read(path)):
            known[soname] = library
    not_found = re.findall(r"(?m)^\t(\S+) => not found$", result.out)
    return [soname for soname in dict.fromkeys(not_found) if soname not in known]
