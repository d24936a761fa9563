"""Runs one sifman command again and again, each time killed or out of space one step later.

    python -m tests.lab.crashes kill|inodes|blocks FOLDER ARGUMENT...

It needs a mount namespace of its own. FOLDER/start is the state to begin from. Each try works on a copy, on a
tmpfs at FOLDER/disk, which really fills up.
"""

import gc
import importlib
import itertools
import os
import pkgutil
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import sifman
from sifman.cli import main as cli
from sifman.images.verify import verify_images
from sifman.registry import connections
from tests.lab.sessions import PULL, new_session

WRITES = {"os.rename", "os.mkdir", "os.rmdir", "os.remove", "os.chmod", "os.link", "os.symlink", "os.utime"}


def kill_before_write(number):
    """Make this process die just before its change to the file system that has this number."""
    steps = itertools.count()

    def hook(event, details):
        writes = event in WRITES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        is_refresh = event == "os.link" and os.path.isdir(details[0])
        if writes and not is_refresh and next(steps) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def run(arguments, kill_at=None):
    """Exit status and messages. A fork, because a new Python for each of a thousand tries would take minutes."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        kill_before_write(kill_at)
        sys.argv[1:] = arguments
        try:
            cli.main()
        except SystemExit as end:
            os._exit(end.code)
    os.close(writer)
    with open(reader) as messages:
        text = messages.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), text


def state():
    stores = new_session().stores
    digests = {item.record.name: item.record.current.digest for item in (*stores.names(), *stores.aliases())}
    return digests | {path.name: path.read_bytes() for path in (*Path().glob("*.lock"), *Path().glob("links/*.img"))}


def damage():
    reports = verify_images((), new_session(), PULL, repair=False)
    return {report.digest for report in reports if report.status != "ok"}


def closed_to_the_group(store):
    paths = (path for path in store.rglob("*") if path.relative_to(store).parts[0] != "tmp")
    wanted = {True: stat.S_ISGID | 0o770, False: 0o660}
    return [path for path in paths if stat.S_IMODE(path.stat().st_mode) not in (wanted[path.is_dir()], 0o440)]


def main(fault, folder, arguments):
    disk, store = folder / "disk", folder / "disk/store"
    connections._SYSTEM_BUNDLES = [os.environ["SSL_CERT_FILE"]]  # loading the system's takes most of a try's time
    for module in pkgutil.walk_packages(sifman.__path__, "sifman."):  # or each fork would load them again
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    gc.freeze()
    disk.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,nr_inodes=9999", "none", disk], check=True)
    os.chdir(disk)
    os.umask(0o077)
    os.environ["SIFMAN_STORE"] = str(store)

    def limit(**options):
        words = ",".join(f"{name}={value}" for name, value in options.items())
        subprocess.run(["mount", "--options-source=disable", "-o", f"remount,{words}", "none", disk], check=True)

    def reset():
        for path in disk.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(folder / "start", disk, symlinks=True, dirs_exist_ok=True)

    reset()
    old, damaged = state(), damage()
    assert run(arguments)[0] == 0
    new = state()
    for step in itertools.count():
        reset()
        used = os.statvfs(disk)
        if fault == "inodes":
            limit(nr_inodes=used.f_files - used.f_ffree + step)
        elif fault == "blocks":
            limit(size=(used.f_blocks - used.f_bfree + step * (1 + step // 8)) * used.f_bsize)
        status, text = run(arguments, step if fault == "kill" else None)
        where = f"at step {step}: {text}"
        if fault != "kill":
            limit(size="64m", nr_inodes=9999)
            assert status == 0 or "No space left" in text or " free\n" in text, where
        now = state()
        assert all(now.get(name) in (old.get(name), new.get(name)) for name in {*old, *new, *now}), where
        assert damage() <= damaged, where
        assert closed_to_the_group(store) == [], where
        if now != new or damage():
            assert status != 0, where
            assert run(arguments)[0] == 0, where
            assert (state(), damage()) == (new, set()), where
        assert run(["gc"])[0] == 0
        assert [*store.glob("tmp/*"), *store.glob("claims/*/*")] == [], where
        if status == 0:
            break
    return step


if __name__ == "__main__":
    print(main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
