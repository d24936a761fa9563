"""The files that make a folder a virtual environment over a base's Python. None of them needs that Python to run."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Collection
from pathlib import Path

from sifman.environments.inside import startup
from sifman.environments.interpreter import Python

_STARTUP_MODULE = "_sifman_environment"
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")


def project_prefix(prefix: str) -> str:
    """Return where the editable packages are mounted, beside the environment at `prefix`."""
    return f"{os.path.dirname(prefix)}/project"


def write_skeleton(folder: Path, prefix: str, python: Python) -> None:
    """Make `folder` an empty environment that sees the base's packages, once it is mounted at `prefix`.

    It does not use Python's own option for that, which would miss the packages of a base that is itself a venv.
    """
    make_prefix(folder, python)
    settings = {
        "home": os.path.dirname(python.executable),
        "include-system-site-packages": "false",
        "version": python.markers["python_full_version"],
    }
    (folder / "pyvenv.cfg").write_text("".join(f"{key} = {value}\n" for key, value in settings.items()), "utf-8")
    (folder / "bin/python").symlink_to(python.executable)
    for name in ("python3", f"python{python.version}"):
        (folder / "bin" / name).symlink_to("python")
    write_startup(folder, prefix, python, sees_base=True)


def make_prefix(folder: Path, python: Python) -> None:
    """Make the folders into which an installer puts packages."""
    (folder / python.site_packages).mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "lib64").symlink_to("lib")  # Red Hat's Python puts compiled packages there


def write_startup(folder: Path, prefix: str, python: Python, *, sees_base: bool) -> None:
    """Write the code that runs whenever the environment's Python starts."""
    site_packages = folder / python.site_packages
    shutil.copyfile(startup.__file__, site_packages / f"{_STARTUP_MODULE}.py")
    arguments = (
        f"{project_prefix(prefix)}/{python.site_packages}",
        list(python.site_folders) if sees_base else [],
        list(python.search_path),
    )
    line = f"import {_STARTUP_MODULE}; {_STARTUP_MODULE}.activate{arguments!a}\n"
    (site_packages / f"{_STARTUP_MODULE}.pth").write_text(line, "ascii")


def adopt_base_files(folder: Path, prefix: str, python: Python, present: Collection[str]) -> list[str]:
    """Make the base's programs and Jupyter's files work with the environment, and return the programs worth offering.

    A program such as torchrun names the base's Python, which would not find the environment's packages. `present`
    holds the paths, relative to the folder, that the environment's own packages have taken.
    """
    adopted = []
    for name, script in python.scripts.items():
        if f"bin/{name}" not in present and not os.path.lexists(folder / "bin" / name):
            _write_script(folder / "bin" / name, f'exec {prefix}/bin/python {shlex.quote(script)} "$@"')
            if os.path.dirname(script) not in _SYSTEM_FOLDERS:
                adopted.append(name)
    if "bin/pip" not in present and not os.path.lexists(folder / "bin/pip"):
        advice = f"echo {shlex.quote(startup.ADVICE)} >&2; exit 1"
        _write_script(folder / "bin/pip", f'exec {prefix}/bin/python -m pip "$@"' if python.pip_folder else advice)

    taken = {os.path.join(*Path(path).parts[:4]) for path in present if path.startswith(("share/", "etc/"))}
    for path, target in python.jupyter_files.items():
        if path not in taken:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).symlink_to(target)
    return adopted


def _write_script(file: Path, line: str) -> None:
    file.write_bytes(os.fsencode(f"#!/bin/sh\n{line}\n"))
    file.chmod(0o755)
