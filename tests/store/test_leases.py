"""Leases and leftovers of other nodes, whose processes and clocks cannot be asked."""

import errno
import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

import sifman
from sifman.base import leases, waiting
from sifman.base.files import in_subfolders
from sifman.base.process_id import is_alive, owner_token
from sifman.images.gc import collect_garbage
from sifman.store.disk import Disk
from tests.lab.images import marked
from tests.lab.sessions import new_session

FOREIGN = "0123456789ab-7-7-0123456789ab"
SKEWS = [-400 * 86400, 0, 400 * 86400]


@pytest.fixture
def disk(store, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(leases, "STALE_SECONDS", 1)
    disk = Disk(store)
    disk.create()
    return disk


def plant(path, skew):
    """Make a file, and its folder, as a node would whose clock is `skew` seconds ahead."""
    path.parent.mkdir(exist_ok=True)
    path.touch()
    for entry in (path, path.parent):
        os.utime(entry, (0, time.time() + skew))
    return path


@pytest.mark.parametrize("skew", SKEWS)
def test_a_lease_holds_while_its_heartbeat_goes_on_and_is_taken_over_after(disk, skew):
    owner, taken = plant(disk.root / "claims/key" / FOREIGN, skew), threading.Event()

    def take():
        with disk.lease("key", "working"):
            taken.set()

    threading.Thread(target=take, daemon=True).start()
    for _ in range(30):
        os.utime(owner, (0, time.time() + skew))
        assert not taken.wait(0.05)
    assert taken.wait(30)
    assert not owner.exists()


def test_of_many_who_find_a_dead_lease_one_works_at_a_time(disk):
    node, pid, start, rest = owner_token().split("-")
    plant(disk.root / "claims/key" / (dead := f"{node}-{pid}-{int(start) + 1}-{rest}"), 0)
    assert (is_alive(dead), is_alive(owner_token()), is_alive(FOREIGN)) == (False, True, None)
    inside = []

    def work(number):
        with disk.lease("key", "working"):
            inside.append(number)
            time.sleep(0.01)
            return len(inside), inside.remove(number)

    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(work, range(12))) == {(1, None)}


def test_if_every_writer_wins_the_result_is_still_right(registry, store, monkeypatch):
    together = threading.Barrier(4)

    def winning(folder, *arguments, **options):
        return nullcontext(folder.name.startswith("pulling-") and together.wait(30))

    monkeypatch.setattr(leases, "lease", winning)
    name = registry.push("test/winners:1", marked("winners"))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: sifman.pull(name).path, range(4)))) == 1
    assert (len(sifman.ls()), os.listdir(store / "tmp")) == (1, [])


@pytest.mark.parametrize("skew", [SKEWS[0], SKEWS[2]])
def test_gc_takes_a_foreign_workspace_only_if_its_heartbeat_has_stopped(disk, skew):
    dead, live = (plant(disk.tmp / name / "x.part", skew).parent for name in (FOREIGN, FOREIGN.replace("7", "8")))
    recent, own = plant(disk.tmp / FOREIGN.replace("7-7", "9-9") / "x", 0), plant(disk.tmp / "the-users-own", skew)
    stop = threading.Event()

    def beat():
        while not stop.wait(0.01):
            os.utime(live, (0, time.time() + skew))

    threading.Thread(target=beat).start()
    try:
        collect_garbage(new_session())
    finally:
        stop.set()
    assert [path.exists() for path in (dead, live, recent, own)] == [False, True, True, True]


def test_no_wait_for_a_live_owner_is_silent_or_endless(disk, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "FIRST_NOTE_SECONDS", 0)
    caplog.set_level("INFO")
    with disk.lease("key", "working"), disk.lease("key", "working", seconds=0.1):
        owner = f"on {os.uname().nodename} (process {os.getpid()}), who is working"
        assert [(note.split()[0], note.endswith(owner)) for note in caplog.messages] == [
            ("waiting", True),
            ("stopped", True),
        ]


def test_a_lease_that_the_file_system_always_refuses_is_done_without(disk, monkeypatch, caplog):
    def refuse(source, target):
        raise FileExistsError(errno.EEXIST, "File exists")

    monkeypatch.setattr(Path, "rename", refuse)
    with disk.lease("key", "working"):
        assert f"refuses the lease {disk.lease_folder('key')}" in caplog.text


def test_the_debug_log_tells_of_a_wait_a_break_and_a_release(disk, monkeypatch, caplog):
    monkeypatch.setattr(leases, "STALE_SECONDS", 0.05)
    caplog.set_level("DEBUG", logger="sifman")
    folder = disk.lease_folder("key")
    plant(folder / FOREIGN, 0).write_text(json.dumps({"user": "ada", "host": "node7", "pid": 7}))
    with disk.lease("key", "working"):
        pass
    debug_lines = [record.getMessage() for record in caplog.records if record.levelname == "DEBUG"]
    lines = [line for line in debug_lines if f"lease {folder}" in line]
    assert [line.split()[0] for line in lines] == ["asking", "waiting", "breaking", "took", "released"]
    _, waited, broke, took, _ = lines
    assert "ada on node7 (process 7)" in waited
    assert "ada on node7 (process 7)" in broke
    assert "heartbeat" in broke
    assert float(re.search(r"after ([0-9.]+) s", took)[1]) >= 0.05


def test_a_lease_that_ends_while_leftovers_are_looked_for_is_no_error(tmp_path, monkeypatch):
    for name in ("ended", "held"):
        (tmp_path / name).mkdir()
    (tmp_path / "held/token").touch()
    scandir = os.scandir

    def remove_first(folder):
        if os.fspath(folder).rstrip("/").endswith("ended"):
            os.rmdir(folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", remove_first)
    assert in_subfolders(tmp_path, "*") == [tmp_path / "held/token"]
