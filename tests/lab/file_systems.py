"""Mounts that the rest of the machine never sees, and local file systems that keep the rules of network ones."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.lab.people import need_root
from tests.lab.tools import need

_NO_REPLACING_RENAME = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/stat.h>
int rename(const char *from, const char *to) {
    struct stat status;
    if (lstat(to, &status) == 0 && S_ISDIR(status.st_mode)) return errno = EEXIST, -1;
    return ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, "rename"))(from, to);
}
"""


@contextmanager
def private_mounts(*commands):
    """Run shell commands that mount in namespaces of their own, and yield the root folder as it looks there.

    The mounts and their helpers end with the block, and also if the tests are killed.
    """
    need_root("mounting")
    script = " && ".join([*commands, "read -r pid rest < /proc/self/stat", "echo $pid", "exec cat"])
    unshare = ["unshare", "--mount", "--pid", "--fork", "sh", "-c", script]
    with subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Path(f"/proc/{int(process.stdout.readline())}/root")


def beegfs_rule(folder):
    """Return a library for LD_PRELOAD under which, as on BeeGFS, a rename never replaces a folder."""
    library = folder / "beegfs.so"
    command = [need("gcc"), "-xc", "-shared", "-fPIC", "-o", library, "-", "-ldl"]
    subprocess.run(command, input=_NO_REPLACING_RENAME.encode(), check=True)
    return library


def caching_client(server, point, seconds=60):
    """Return a command that mounts `server` as an NFS client would: attributes and missing names are remembered."""
    Path(point).mkdir()
    timeouts = ",".join(f"{kind}_timeout={seconds}" for kind in ("attr", "entry", "negative"))
    return f"{need('bindfs')} -o {timeouts} {server} {point}"
