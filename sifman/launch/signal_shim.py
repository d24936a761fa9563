"""Keeping the runtime's FUSE helpers alive through the signals that schedulers send.

A scheduler signals every process of a job. If a helper dies, the image vanishes under a program that is writing its
checkpoint. So the runtime is led to shims: scripts that start each helper with those signals ignored.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import replacing, sha256_hex
from sifman.base.folders import cache_folder, private_folder
from sifman.base.log import ignoring, logger
from sifman.launch.mount_method import find_helper, helper_folders
from sifman.launch.runtime import Runtime

UNPROTECTED_HELPER_WARNING = (
    "a signal to the whole job also ends the FUSE helper, and the image vanishes under the program"
)
"""The warning for a node on which the runtime cannot be led to the shims."""
_JOB_SIGNALS = "HUP INT QUIT TERM USR1 USR2 XCPU"
_OVERLAY_HELPERS = ("fuse-overlayfs", "fuse2fs")


def fuse_signal_shim(runtime: Runtime, helper: str, environ: Mapping[str, str]) -> dict[str, str] | None:
    """Write the shims, and return the variables that lead the runtime to them; or None if nothing can.

    `helper` is the program that will serve the image.
    """
    helpers = [helper, *filter(None, (find_helper(runtime, name) for name in _OVERLAY_HELPERS))]
    shim_folder = _cached_folder_with({os.path.basename(path): _shim_text(path) for path in helpers}, environ)
    if not shim_folder:
        logger.debug("%s gets no signal shim, because no folder can hold a program", helper)
        return None
    ahead_of_path, behind_path = helper_folders(runtime)
    if os.path.dirname(helper) not in ahead_of_path:
        logger.debug("PATH leads the runtime to the signal shims in %s", shim_folder)
        return {"PATH": os.pathsep.join([str(shim_folder), environ.get("PATH", os.defpath)])}

    # The RPM and the deb keep their helpers in libexec. Only a changed configuration puts a folder before that.
    if not _takes_own_configuration(runtime):
        logger.debug(
            "%s gets no signal shim, because %s finds it before PATH and cannot be reconfigured", helper, runtime
        )
        return None
    # Apptainer expands "$PATH:", with its colon, so a folder has to follow.
    binary_path = os.pathsep.join([str(shim_folder), *ahead_of_path, "$PATH", *(behind_path or ["/usr/bin"])])
    other_directives = re.sub(r"(?m)^\s*binary path\s*=.*$", "", runtime.configuration)
    folder = _cached_folder_with({"apptainer.conf": f"binary path = {binary_path}\n{other_directives}"}, environ)
    if not folder:
        logger.debug("%s gets no signal shim, because no folder can hold a copy of apptainer.conf", helper)
        return None
    logger.debug("the copy of apptainer.conf in %s leads the runtime to the signal shims in %s", folder, shim_folder)
    return {"APPTAINER_CONFIG_FILE": str(folder / "apptainer.conf")}


def _shim_text(helper: str) -> str:
    # The runtime starts a helper with an empty environment, so the real one's path must be in the text.
    return f"#!/bin/sh\ntrap '' {_JOB_SIGNALS}\nexec {shlex.quote(helper)} \"$@\"\n"


def _takes_own_configuration(runtime: Runtime) -> bool:
    """Return whether this user can hand the runtime a copy of its configuration with another `binary path`."""
    if runtime.product != "apptainer" or not runtime.configuration:
        return False
    return not runtime.has_setuid_starter or os.geteuid() == 0


def _cached_folder_with(files: Mapping[str, str], environ: Mapping[str, str]) -> Path | None:
    """Return a folder with these files, named after their content; or None if no folder can hold a program."""
    key = sha256_hex("\0".join(f"{name}\0{text}" for name, text in files.items()))[:16]
    with ignoring(OSError, SifmanError):
        folder = cache_folder(environ) / "shims" / key
        if _write_programs(folder, files):
            return folder
    with ignoring(OSError, SifmanError):
        folder = private_folder(Path("/tmp")) / "shims" / key
        if _write_programs(folder, files):
            return folder
    return None


def _write_programs(folder: Path, files: Mapping[str, str]) -> bool:
    """Write those of the files that the folder lacks, and return whether the runtime can find and run them there."""
    if re.search("[:,\n]", str(folder)):  # separators in PATH and in the configuration
        return False
    for name, text in files.items():
        if not (folder / name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name, mode=0o755) as file:
                file.write(os.fsencode(text))
    return all(os.access(folder / name, os.X_OK) for name in files)
