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
from sifman.base.log import ignoring
from sifman.launch.mount_method import find_helper, helper_folders
from sifman.launch.runtime import Runtime

EXPOSED = "a signal to the whole job also ends the FUSE helper, and the image vanishes under the program"
_JOB_SIGNALS = "HUP INT QUIT TERM USR1 USR2 XCPU"
_OVERLAY_HELPERS = ("fuse-overlayfs", "fuse2fs")


def fuse_signal_shim(runtime: Runtime, helper: str, environ: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables that lead the runtime to the shims, or None if nothing can.

    `helper` is the program that will serve the image.
    """
    helpers = [helper, *filter(None, (find_helper(runtime, name) for name in _OVERLAY_HELPERS))]
    # The runtime starts them with an empty environment, so the real one's path must be in the text.
    scripts = {
        os.path.basename(path): f"#!/bin/sh\ntrap '' {_JOB_SIGNALS}\nexec {shlex.quote(path)} \"$@\"\n"
        for path in helpers
    }
    shims = _keep(scripts, environ)
    if not shims:
        return None
    ahead_of_path, behind_path = helper_folders(runtime)
    if os.path.dirname(helper) not in ahead_of_path:
        return {"PATH": os.pathsep.join([str(shims), environ.get("PATH", os.defpath)])}
    # The RPM and the deb keep their helpers in libexec. Only a configuration of our own puts a folder before that.
    if runtime.product != "apptainer" or not runtime.configuration or (runtime.has_setuid_starter and os.geteuid()):
        return None
    # Apptainer expands "$PATH:", with its colon, so a folder has to follow.
    binary_path = os.pathsep.join([str(shims), *ahead_of_path, "$PATH", *(behind_path or ["/usr/bin"])])
    rest = re.sub(r"(?m)^\s*binary path\s*=.*$", "", runtime.configuration)
    folder = _keep({"apptainer.conf": f"binary path = {binary_path}\n{rest}"}, environ)
    return {"APPTAINER_CONFIG_FILE": str(folder / "apptainer.conf")} if folder else None


def _keep(files: Mapping[str, str], environ: Mapping[str, str]) -> Path | None:
    """Return a folder with these files, named after their content. None if no folder can hold a program."""
    key = sha256_hex("\0".join(f"{name}\0{text}" for name, text in files.items()))[:16]
    for is_in_home in (True, False):
        with ignoring(OSError, SifmanError):
            place = cache_folder(environ) if is_in_home else private_folder(Path("/tmp"))
            folder = place / "shims" / key
            if re.search("[:,\n]", str(folder)):  # separators in PATH and in the configuration
                continue
            for name, text in files.items():
                if not (folder / name).exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    with replacing(folder / name, mode=0o755) as file:
                        file.write(os.fsencode(text))
            if all(os.access(folder / name, os.X_OK) for name in files):
                return folder
    return None
