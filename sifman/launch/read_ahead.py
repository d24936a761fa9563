"""Reading a Python package's modules from a new mount while a container is still importing the first of them.

An import asks the FUSE helper for thousands of small files, one after the other, and so uses one core. The keeper asks
for the same files on another core, and the import then finds most of them in the kernel's cache.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from glob import escape, glob

from sifman._launcher.attach import call_libc

_PREFIXES = ("usr", "usr/local", "opt/*", "opt/*/envs/*", "*conda*", "*venv", ".venv", "app/.venv", "sifman*/env*")
"""Where images usually have a Python, and where a package layer has its own."""
_MOST_BYTES = 128 << 20
"""How much is read for one mount. Not every module is imported, and the cache counts as the job's memory."""
_EVENT = struct.Struct("iIII")
_IN_ACCESS = 0x1
_IN_ISDIR = 0x40000000
_READ_BYTES = 1 << 16


def read_ahead(mount_point: str) -> None:
    """Read each package that a container starts to import, as long as there is more than one CPU for the two."""
    remaining = _MOST_BYTES
    with suppress(OSError):  # the user may have no inotify instance left
        for package in _listed_folders(_package_folders(mount_point)):
            if len(os.sched_getaffinity(os.getpid())) == 1:
                continue
            for module in _module_files(package):
                with suppress(OSError), open(module, "rb", buffering=0) as file:
                    remaining -= len(file.read(remaining))
                if remaining <= 0:
                    return


def _package_folders(mount_point: str) -> set[str]:
    """Return the image's site-packages folders. An absolute link in the image would lead to the host's."""
    patterns = (f"{escape(mount_point)}/{prefix}/lib*/python3*/*-packages" for prefix in _PREFIXES)
    root = os.path.realpath(mount_point)
    return {
        real for pattern in patterns for real in map(os.path.realpath, glob(pattern)) if real.startswith(f"{root}/")
    }


def _listed_folders(parents: set[str]) -> Iterator[str]:
    """Yield each folder in one of `parents` when it is first listed, which Python does to import from a package."""
    if not parents:
        return
    with open(call_libc("inotify_init1", os.O_CLOEXEC), "rb", buffering=0) as events:
        watches = {call_libc("inotify_add_watch", events.fileno(), os.fsencode(it), _IN_ACCESS): it for it in parents}
        listed = set()
        while data := events.read(_READ_BYTES):
            while data:
                watch, kind, _, length = _EVENT.unpack_from(data)
                name, data = data[_EVENT.size :][:length].rstrip(b"\0"), data[_EVENT.size + length :]
                if kind & _IN_ISDIR and name and (watch, name) not in listed:
                    listed.add((watch, name))
                    yield os.path.join(watches[watch], os.fsdecode(name))


def _module_files(package: str) -> Iterator[str]:
    """Yield the files that importing all of a package would read: its bytecode, or its source if it has none."""
    for folder, subfolders, names in os.walk(package):
        if os.path.basename(folder) == "__pycache__":
            yield from (f"{folder}/{name}" for name in names if ".opt-" not in name)
        elif "__init__.py" not in names:
            subfolders.clear()
        elif "__pycache__" in subfolders:
            subfolders[:] = sorted(set(subfolders) - {"test", "tests"}, key=lambda name: name != "__pycache__")
            for name in names:
                if name.endswith(".py"):
                    os.lstat(f"{folder}/{name}")  # Python compares the source's time with the bytecode's
        else:
            yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))
