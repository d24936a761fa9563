"""The real container runtimes, called directly."""

import os
import subprocess
from dataclasses import dataclass

from tests.lab.tools import TOOLS, missing


@dataclass
class Runtime:
    name: str

    def __post_init__(self):
        if not self.program.exists():
            missing(f"{self.name} is not installed: run make test")

    @property
    def bin(self):
        return TOOLS / self.name / "bin"

    @property
    def program(self):
        return self.bin / ("apptainer" if self.name.startswith("apptainer") else "singularity")

    def __call__(self, verb, *arguments, env=None, **options):
        flags = []
        if verb in ("exec", "run") and os.geteuid() == 0:
            flags = ["--drop-caps", "CAP_SYS_RESOURCE"]  # root in a container often lacks it
        elif verb in ("exec", "run") and "apptainer" in self.name and not os.access("/dev/fuse", os.W_OK):
            flags = ["--unsquash"]
        environment = {**os.environ, "PATH": f"{self.bin}:{os.environ['PATH']}", **(env or {})}
        command = [self.program, "-q", verb, *flags, *arguments]
        if verb == "build":
            command = ["unshare", "--map-root-user", "--mount", *command]  # a root with all capabilities
            environment["USER_PATH"] = environment["PATH"]  # where conda-forge's 3.8 looks for unsquashfs
        done = subprocess.run(command, env=environment, capture_output=True, check=False, **options)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return os.fsdecode(done.stdout)


def parse_environ(text):
    """What `cat /proc/self/environ` printed."""
    return dict(item.split("=", 1) for item in text.split("\0") if item)
