"""Somebody who types sifman commands: the account that runs the tests, or an ordinary one of the lab."""

import os
import pwd
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.lab.promised import require_promised
from tests.lab.tools import missing

# A private /dev/fuse of the wanted mode, so that the machine's own stays as it is.
FUSE = 'mount -t tmpfs none "$0" && mknod -m "$1" "$0/fuse" c 10 229 && mount --bind "$0/fuse" /dev/fuse'


def account(name="sifman1"):
    """An ordinary account: one of the lab's under root, else the caller's own."""
    try:
        return pwd.getpwnam(name) if os.geteuid() == 0 else pwd.getpwuid(os.getuid())
    except KeyError:
        return missing(f"there is no account {name}: run make lab")


def need_root(purpose):
    if os.geteuid() != 0:
        missing(f"{purpose} needs root")


@dataclass
class Person:
    program: list
    home: Path
    account: object = None
    env: dict = field(default_factory=dict)
    fuse_mode: str = "666"
    setup: str = "true"
    """Shell commands that root runs first, in a private mount namespace."""
    umask: int = 0o022
    namespaces: list = field(default_factory=list)
    """More options for unshare."""

    def own(self, path):
        if self.account:
            os.chown(path, self.account.pw_uid, self.account.pw_gid, follow_symlinks=False)
        return path

    def folder(self, path):
        for missing_folder in [item for item in (*reversed(path.parents), path) if not item.exists()]:
            missing_folder.mkdir()
            self.own(missing_folder)
        return path

    def write(self, path, content, mode=0o644):
        self.folder(path.parent)
        path.write_bytes(os.fsencode(content))
        path.chmod(mode)
        return self.own(path)

    def start(self, *command, env=None, cwd=None, **options):
        """Any command, not only sifman."""
        if self.account and os.geteuid() == 0:
            ids = [f"--reuid={self.account.pw_uid}", f"--regid={self.account.pw_gid}", "--init-groups"]
            devices = self.folder(self.home.parent / "devices")
            script = f'{FUSE} && {self.setup} && shift && exec "$@"'
            unshare = ["unshare", "--mount", *self.namespaces]
            command = [*unshare, "/bin/sh", "-c", script, devices, self.fuse_mode, "setpriv", *ids, *command]
        cwd = cwd or self.home
        options.setdefault("umask", self.umask)
        variables = {**os.environ, "HOME": str(self.home), "PWD": str(cwd), **self.env, **(env or {})}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        variables = {name: os.fspath(value) for name, value in variables.items() if value is not None}
        return subprocess.Popen(command, env=variables, cwd=cwd, **{**streams, **options})

    def call(self, *command, status=0, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*command, **options) as process:
            try:
                out, err = (os.fsdecode(data or b"") for data in process.communicate(input, timeout=120))
            finally:
                process.kill()
        assert process.returncode == status, f"exit status {process.returncode}\n{out}{err}"
        has_traceback = re.search(r'File ".*sifman/(cli|_launcher)/', err)
        assert not has_traceback or "--debug" in command, f"sifman printed a traceback\n{err}"
        assert "internal error" not in err, err
        return subprocess.CompletedProcess(command, status, out, err)

    def __call__(self, *arguments, code=None, **options):
        """Run sifman. With `code`, it must report an error that has that code."""
        if code:
            options["env"] = {**options.get("env", {}), "SIFMAN_LOG": "debug"}
        done = self.call(*self.program, *arguments, **options)
        if code:  # only the debug log shows it, and the test gets the rest
            assert code in re.findall(r"(?m)^debug: .*: error code (\S+)", done.stderr), done.stderr
            done.stderr = re.sub(r"(?m)^debug: .*\n", "", done.stderr)
        if "--json" in arguments and done.stdout.startswith(("[", "{")):
            require_promised(arguments, done.stdout)
        return done

    def at_once(self, *commands, **options):
        """Start several sifman commands together, and return the exit status and the messages of each."""
        processes = [self.start(*self.program, *command, **options) for command in commands]
        messages = [os.fsdecode(process.communicate(timeout=120)[1]) for process in processes]
        return [(process.returncode, text) for process, text in zip(processes, messages)]

    def shell(self, line, **options):
        """A line of bash, in which `sifman` is this person's."""
        script = f'sifman() {{ {" ".join(map(str, self.program))} "$@"; }}; {line}'
        return self.call("bash", "-c", script, **options)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def signal_every_process(pid, number):
    """Signal a process and all its descendants, as a scheduler does."""
    for member in family_of(pid):
        with suppress(ProcessLookupError):
            os.kill(member, number)


def family_of(pid):
    """A process and all its descendants."""
    table = subprocess.check_output(["ps", "-eo", "pid=,ppid="], text=True).split()
    parents = dict(zip(map(int, table[::2]), map(int, table[1::2])))
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family
