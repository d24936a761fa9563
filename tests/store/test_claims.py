"""Claims and leftovers of other machines, whose processes and clocks cannot be asked."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import sifman
from sifman import fetching, removing
from sifman.base.presence import is_alive, private_name
from sifman.store import claims
from sifman.store.disk import Disk
from tests.lab.images import marked

FOREIGN = "0123456789ab-7-7-0123456789ab"
SKEWS = [-400 * 86400, 0, 400 * 86400]


@pytest.fixture
def disk(store, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claims, "STALE_SECONDS", 1)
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
        with claims.claimed(disk, "key"):
            taken.set()

    threading.Thread(target=take, daemon=True).start()
    for _ in range(30):
        os.utime(owner, (0, time.time() + skew))
        assert not taken.wait(0.05)
    assert taken.wait(30)
    assert not owner.exists()


def test_of_many_who_find_a_dead_claim_one_works_at_a_time(disk):
    machine, pid, start, rest = private_name().split("-")
    plant(disk.root / "claims/key" / (dead := f"{machine}-{pid}-{int(start) + 1}-{rest}"), 0)
    assert (is_alive(dead), is_alive(private_name()), is_alive(FOREIGN)) == (False, True, None)
    inside = []

    def work(number):
        with claims.claimed(disk, "key"):
            inside.append(number)
            time.sleep(0.01)
            return len(inside), inside.remove(number)

    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(work, range(12))) == {(1, None)}


def test_if_every_writer_wins_the_result_is_still_right(registry, store, monkeypatch):
    together = threading.Barrier(4)
    monkeypatch.setattr(fetching, "claimed", lambda *arguments, **options: nullcontext(together.wait(30)))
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
        removing.gc()
    finally:
        stop.set()
    assert [path.exists() for path in (dead, live, recent, own)] == [False, True, True, True]
