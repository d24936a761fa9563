"""An account whose home, sifman and host name are the same on every machine.

What sifman generates has these in its text, in its seals and in the hashes that name its files. So the files of a
release can be used byte for byte only where they were written.
"""

import shutil
import subprocess
from pathlib import Path

from tests.lab import tools as lab
from tests.lab.people import Person, need_root

HOME = Path("/mnt/home")
VENV = Path("/mnt/sifman")
RUNTIME = Path("/mnt/apptainer")
TOOLS = Path("/mnt/tools")
"""Holds busybox. The recorded image has no programs, so its containers mount this folder as /bin."""
NODE = "node1"
TIME = 1_700_000_000


def at_fixed_paths(user, venv):
    """Return `user` with their home at HOME and the installation `venv` at VENV, in private namespaces."""
    need_root("mounting")
    tools = user.folder(user.home.parent / "tools")
    busybox = shutil.copy(lab.need("busybox"), tools)
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (tools / name).symlink_to("busybox")
    steps = [f"hostname {NODE}", "mount -t tmpfs -o mode=755 none /mnt"]
    steps.append(f"ln -s {lab.TOOLS / lab.APPTAINER} {RUNTIME}")
    for source, target in ((user.home, HOME), (venv, VENV), (tools, TOOLS)):
        steps += [f"mkdir {target}", f"mount --bind {source} {target}"]
    return Person(
        program=[VENV / "bin/python", "-m", "sifman"],
        home=user.home,
        account=user.account,
        env={**user.env, "HOME": HOME, "PWD": HOME, "PATH": f"{RUNTIME}/bin:/usr/bin:/bin"},
        setup=" && ".join([*steps, f"cd {HOME}"]),
        namespaces=["--uts"],
    )
