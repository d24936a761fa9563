"""Describes the Python that runs it, and that Python's packages.

    python probe.py OUTPUT [UV]

OUTPUT gets a JSON object, which `environments/interpreter.py` reads. UV is a uv that may or may not run in this image.
"""

from __future__ import annotations

import contextlib
import glob
import importlib.metadata
import importlib.util
import json
import os
import platform
import site
import subprocess
import sys
import sysconfig

LONGEST_SHEBANG = 256


def markers() -> dict[str, str]:
    """Return the values that the markers of requirements can test."""
    return {
        "implementation_name": sys.implementation.name,
        "implementation_version": ".".join(map(str, sys.implementation.version[:3])),
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_system": platform.system(),
        "python_full_version": platform.python_version().rstrip("+"),
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "sys_platform": sys.platform,
    }


def packages() -> list[dict[str, object]]:
    """Return the installed packages, in the order in which Python finds them."""
    found: list[dict[str, object]] = []
    for distribution in importlib.metadata.distributions():
        with contextlib.suppress(Exception):  # the remains of a failed installation can raise anything
            metadata = distribution.metadata
            found.append(
                {
                    "name": metadata["Name"].strip(),
                    "version": metadata["Version"].strip(),
                    "requires": list(distribution.requires or ()),
                    "extras": metadata.get_all("Provides-Extra") or [],
                }
            )
    return found


def scripts() -> dict[str, str]:
    """Return the path of each program on PATH whose first line names this Python, keyed by the program's name."""
    own_folder = os.path.realpath(os.path.dirname(sys.executable))
    found: dict[str, str] = {}
    seen: set[str] = set()
    for folder in filter(os.path.isdir, os.get_exec_path()):
        for name in sorted(set(os.listdir(folder)) - seen):
            seen.add(name)
            with contextlib.suppress(OSError, IndexError), open(os.path.join(folder, name), "rb") as file:
                first_line = file.readline(LONGEST_SHEBANG)
                program = os.fsdecode(first_line[2:].split()[0]) if first_line.startswith(b"#!") else ""
                is_beside = os.path.realpath(os.path.dirname(program)) == own_folder
                if is_beside and os.path.realpath(program) == os.path.realpath(sys.executable):
                    found[name] = file.name
    return found


def jupyter_files() -> dict[str, str]:
    """Return what Jupyter keeps below this Python's prefix, keyed by each one's path within a prefix."""
    found = {}
    for prefix in (sys.prefix, sysconfig.get_path("data")):
        for pattern in ("share/jupyter/*/*", "etc/jupyter/*/*", "etc/jupyter/*.json", "etc/jupyter/*.py"):
            found.update({os.path.relpath(path, prefix): path for path in glob.glob(f"{prefix}/{pattern}")})
    return found


def pip_folder() -> str:
    """Return the folder of this Python's pip, or "" if it has none."""
    spec = importlib.util.find_spec("pip")
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


def uv_version(program: str) -> str:
    """Return the version of a uv, or "" if the image lacks what it takes to run that program."""
    with contextlib.suppress(OSError, IndexError):
        return subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout.split()[1]
    return ""


def main(output: str, uv: str = "") -> None:
    """Describe this Python and its packages as JSON in the file `output`. `uv` is the path of a uv to try out."""
    del sys.path[0]  # this script's own folder
    search_path = [folder for folder in os.environ.get("PYTHONPATH", "").split(":") if folder.startswith("/")]
    site_folders = {*site.getsitepackages(), *(folder for folder in sys.path if folder.endswith("-packages"))}
    standard_library = sysconfig.get_path("stdlib")
    description = {
        "executable": os.path.realpath(sys.executable),
        "library_name": os.path.basename(standard_library),
        "markers": markers(),
        "glibc": platform.libc_ver()[1],
        "site_folders": [folder for folder in sys.path if folder in site_folders],
        "search_path": search_path,
        "packages": packages(),
        "scripts": scripts(),
        "jupyter_files": jupyter_files(),
        "pip_folder": pip_folder(),
        "uv_version": uv_version(uv) if uv else "",
    }
    with open(output, "w", encoding="utf-8") as file:
        json.dump(description, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
