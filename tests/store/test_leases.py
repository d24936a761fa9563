"""Claims and leftovers of other machines, whose processes and clocks cannot be asked."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

import sifman
from sifman.base import leases, waiting
from sifman.base.process_id import is_alive, owner_token
from sifman.images.gc import collect_garbage
from sifman.store.disk import Disk
from tests.lab.images import marked
from tests.lab.sessions import new_session

FOREIGN = "0123456789ab-7-7-0123456789ab"
SKEWS = [-400 * 86400, 0, 400 * 86400]


@pytest.fixture
def disk(store, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(leases, "STALE_SECONDS", 1)
    made = Disk(store)
    made.create()
    return made


def plant(path, skew):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    for item in (path, path.parent):
        os.utime(item, (0, time.time() + skew))
    return path


@pytest.mark.parametrize("skew", SKEWS)
def test_a_claim_holds_while_it_beats_and_is_taken_over_after(disk, skew):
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


def test_of_many_who_find_a_dead_claim_one_works_at_a_time(disk):
    machine, pid, start, rest = owner_token().split("-")
    plant(disk.root / "claims/key" / (dead := f"{machine}-{pid}-{int(start) + 1}-{rest}"), 0)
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
def test_gc_takes_a_foreign_workspace_only_if_it_does_not_beat(disk, skew):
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


def test_a_claim_that_the_file_system_always_refuses_is_done_without(disk, monkeypatch, caplog):
    def refuse(source, target):
        raise FileExistsError(errno.EEXIST, "File exists")

    monkeypatch.setattr(Path, "rename", refuse)
    with disk.lease("key", "working"):
        assert "refuses the claim" in caplog.text
