"""The two module systems."""

import os

from tests.lab.tools import DEBIAN, missing, need

LMOD = "/usr/share/lmod/lmod/init/bash"


def shell_with(system):
    if system == "lmod":
        return f". {LMOD}" if os.path.exists(LMOD) else missing("Lmod is not installed: run make lab")
    script = next(DEBIAN.glob("usr/lib/*/modulecmd.tcl"), None) or missing("Environment Modules is not installed")
    return f'module() {{ eval "$({need("tclsh")} {script} bash "$@")"; }}'
