"""Runs one sifman command again and again, each time killed or out of space one step later.

    python -m tests.lab.crashes [OPTION]... kill|inodes|blocks FOLDER COMMAND

It needs a mount namespace of its own. FOLDER/start is the state to begin from. Each try works on a copy, on a
tmpfs at FOLDER/disk, which really fills up.
"""

import argparse
import gc
import importlib
import itertools
import os
import pkgutil
import re
import shlex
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
from tests.lab.tools import CHECKOUT

WRITES = {"os.rename", "os.mkdir", "os.rmdir", "os.remove", "os.chmod", "os.link", "os.symlink", "os.utime"}


def interrupt(person, fault, folder, command, *options):
    """Run this module in a namespace of its own, and return the step at which the command first got through."""
    driver = [sys.executable, "-m", "tests.lab.crashes", *options, fault, folder, command]
    return int(person.call(shutil.which("unshare"), "--map-root-user", "--mount", *driver, cwd=CHECKOUT).stdout)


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
    """What must be either old or new at every moment: the store's names and withdrawals, and the files beside it."""
    stores = new_session().stores
    names = {item.record.name: item.record.current for item in (*stores.names(), *stores.aliases())}
    digests = {name: "built" if entry.action == "build" else entry.digest for name, entry in names.items()}
    withdrawn = {f"withdrawn {it.digest}": it.reason for it in stores.writable.withdrawals.all()}
    files = [path for path in beside_the_store() if path.is_file()]
    return digests | withdrawn | {str(path): path.read_bytes() for path in files if not is_hidden(path)}


def finished_state():
    """The state with all that a finished command must have in order too: modes, holds, and no drafts left over."""
    holds = new_session().stores.writable.holds.all().values()
    return {
        **state(),
        **{f"mode of {path}": stat.filemode(path.lstat().st_mode) for path in beside_the_store()},
        "holds": sorted(hold.reason for by_file in holds for hold in by_file.values()),
    }


def beside_the_store():
    return [path for path in Path().rglob("*") if path.parts[0] not in ("store", "scratch")]


def is_hidden(path):
    return any(part.startswith(".sifman") for part in path.parts)


def differences(found, *allowed):
    """The entries of a state that none of the allowed states has."""
    names = {name for one in (found, *allowed) for name in one}
    return {name: found.get(name) for name in names if found.get(name) not in [one.get(name) for one in allowed]}


def damage():
    reports = verify_images((), new_session(), PULL, repair=False)
    return {report.digest for report in reports if report.status != "ok"}


def closed_to_the_group(store):
    paths = (path for path in store.rglob("*") if path.relative_to(store).parts[0] != "tmp")
    wanted = {True: stat.S_ISGID | 0o770, False: 0o660}
    return [path for path in paths if stat.S_IMODE(path.stat().st_mode) not in (wanted[path.is_dir()], 0o440)]


def main(options):
    """Return the step at which the command first got through."""
    fault, folder, arguments = options.fault, options.folder, options.command
    disk, store = folder / "disk", folder / "disk/store"
    connections._SYSTEM_BUNDLES = [os.environ["SSL_CERT_FILE"]]  # loading the system's takes most of a try's time
    for module in pkgutil.walk_packages(sifman.__path__, "sifman."):  # or each fork would load them again
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    gc.freeze()
    disk.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m,nr_inodes=9999", "none", disk], check=True)
    os.chdir(disk)
    os.umask(0o077)
    os.environ["SIFMAN_STORE"] = str(store)

    def limit(**options):
        words = ",".join(f"{name}={value}" for name, value in options.items())
        subprocess.run(["mount", "--options-source=disable", "-o", f"remount,{words}", "none", disk], check=True)

    def reset(source):
        for path in disk.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(source, disk, symlinks=True, dirs_exist_ok=True)

    reset(folder / "start")
    is_group_store = store.exists() and store.stat().st_mode & stat.S_ISGID
    for command in options.first:
        status, text = run(command)
        assert status == 0, text
    prepared = shutil.copytree(disk, folder / f"before the {fault}", symlinks=True)
    old, damaged = state(), damage()
    status, text = run(arguments)
    assert status == 0, text
    new, finished = state(), finished_state()

    for step in itertools.count(0, options.every):
        reset(prepared)
        used = os.statvfs(disk)
        if fault == "inodes":
            limit(nr_inodes=used.f_files - used.f_ffree + step)
        elif fault == "blocks":
            assert used.f_blocks > used.f_bfree, "begin with some file, because a size of 0 means no limit"
            limit(size=(used.f_blocks - used.f_bfree + step * (1 + step // 8)) * used.f_bsize)
        status, text = run(arguments, step if fault == "kill" else None)
        where = f"at step {step}: {text}"
        if fault != "kill":
            limit(size="256m", nr_inodes=9999)
            assert status == 0 or names_a_full_disk(text), where
        assert not (wrong := differences(state(), old, new)), f"{wrong} {where}"
        assert damage() <= damaged, where
        assert not is_group_store or closed_to_the_group(store) == [], where
        if state() != new or damage() or (options.thorough and status):
            assert status != 0, where
            again, text = run(arguments)
            assert again == 0 or (options.then and state() == new and run(options.then)[0] == 0), f"{text} {where}"
            assert (state(), damage()) == (new, set()), where
        if options.thorough:
            assert not (wrong := differences(finished_state(), finished)), f"{wrong} {where}"
        assert run(["gc"])[0] == 0
        assert [*store.glob("tmp/*"), *store.glob("claims/*/*")] == [], where
        if status == 0:
            break
    return step


def names_a_full_disk(text):
    """Whether sifman's own words do, and not merely the output of a step, which is indented."""
    errors = [line for line in text.splitlines() if not line.startswith(" ") and "internal error" not in line]
    return any(re.search(r"No space left| free$| of scratch, but", line) for line in errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("fault", choices=["kill", "inodes", "blocks"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", type=shlex.split)
    parser.add_argument("--first", type=shlex.split, action="append", default=[], help="a command that sets the scene")
    parser.add_argument("--then", type=shlex.split, help="what is left to do if the command refuses a second time")
    parser.add_argument("--every", type=int, default=1, help="try only every so many steps")
    parser.add_argument("--thorough", action="store_true", help="always run it again, and compare `finished_state`")
    print(main(parser.parse_args()))
