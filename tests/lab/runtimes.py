"""The real container runtimes, called directly."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from tests.lab.people import need_root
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

    def configured(self, person, **directives):
        """Return a command that gives `person` another configuration. A _ in a directive's name is a space."""
        need_root("changing the runtime's configuration")
        (file,) = (path for path in self.bin.parent.glob("etc/*/*.conf") if path.stem == path.parent.name)
        text = file.read_text()
        for name, value in directives.items():
            text = re.sub(rf"(?m)^{name.replace('_', ' ')} =.*$", "", text) + f"{name.replace('_', ' ')} = {value}\n"
        (changed := person.home.parent / "runtime.conf").write_text(text)
        changed.chmod(0o644)
        return f"mount --bind {changed} {file}"

    def packaged(self, person):
        """Return a command that gives `person` the helpers in libexec, as Apptainer's RPM and deb have them."""
        need_root("changing the runtime's folder")
        libexec, copy = self.bin.parent / "libexec/apptainer/bin", person.home.parent / "libexec"
        shutil.copytree(libexec, copy)
        for helper in ("squashfuse_ll", "fuse-overlayfs"):
            (copy / helper).symlink_to(self.bin / helper)
        person.namespaces = ["--fork"]  # the starter loses its own path if nobody stays behind with this mount
        return f"mount --bind {copy} {libexec}"

    def make_setuid(self, person, *commands):
        """Give `person` a packaged, setuid Apptainer in their mount namespace. `commands` run first.

        Apptainer refuses to be setuid unless it lies where it was built, which is in a conda builder's home.
        """
        built_at = re.search(r"(?m)^PREFIX=(/home/.*)$", self("buildcfg"))[1]
        steps = [self.packaged(person), *commands, "mount -t tmpfs -o mode=755 none /home"]
        libexec = person.home.parent / "libexec"
        shutil.copy(libexec / "starter", libexec / "starter-suid")
        os.chown(libexec / "starter-suid", 0, person.account.pw_gid)
        (libexec / "starter-suid").chmod(0o4750)
        steps += [f"mkdir -p {built_at} {person.account.pw_dir}", f"mount --rbind {self.bin.parent} {built_at}"]
        person.setup, person.env["PATH"] = " && ".join(steps), f"{built_at}/bin:/usr/bin:/bin"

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
