"""A store on BeeGFS, whose rename replaces no folder, and on NFS, whose clients remember what they saw."""

import json
import os
import threading
import time

import pytest

from sifman.base import client_cache
from sifman.images.gc import collect_garbage
from sifman.store.store import Store
from tests.lab.file_systems import beegfs_rule, caching_client, private_mounts
from tests.lab.front import Reply
from tests.lab.images import marked
from tests.lab.people import wait_for
from tests.lab.sessions import new_session

NAME = "nvcr.io/network/image:1"
IMAGE = marked("network")
BLOB = IMAGE.layers[0]


def test_on_beegfs_a_pull_takes_over_from_a_killed_one(sifman, front, store, tmp_path):
    sifman.env["LD_PRELOAD"] = beegfs_rule(tmp_path)
    front.push(NAME, IMAGE)
    never = threading.Event()
    stalled = Reply(200, BLOB.blob, cut_at=9, stall=never)
    front.tamper = lambda request, _: stalled if request.is_download_of(BLOB.digest) else None
    with sifman.start(*sifman.program, "pull", NAME) as doomed:
        wait_for(lambda: front.downloads(BLOB.digest))
        doomed.kill()
    never.set()
    front.reset()
    assert len(list(store.glob("claims/*/*"))) == 1
    assert "lease" not in sifman("pull", NAME).stderr
    assert list(store.glob("claims/*")) == []


def test_gc_removes_the_empty_lease_that_a_kill_can_leave(sifman, image, store):
    sifman("pull", image)
    (store / "claims/pulling-0").mkdir()
    sifman("gc")
    assert list(store.glob("claims/*")) == []


@pytest.fixture
def clients(tmp_path):
    """The path of one store on each of two nodes."""
    (tmp_path / "server").mkdir()
    points = [tmp_path / "a", tmp_path / "b"]
    with private_mounts(*(caching_client(tmp_path / "server", point) for point in points)) as root:
        yield [root / point.relative_to("/") / "store" for point in points]


def test_the_imitation_does_remember(clients):
    assert not clients[1].exists()
    clients[0].mkdir()
    assert not clients[1].exists()


def test_two_nfs_clients_download_an_image_once(sifman, front, clients):
    front.push(NAME, IMAGE)
    waiting = threading.Event()
    front.tamper = lambda request, _: request.is_download_of(BLOB.digest) and waiting.wait(60) and None
    with sifman.start(*sifman.program, "pull", NAME, env={"SIFMAN_STORE": clients[0]}) as first:
        wait_for(lambda: front.downloads(BLOB.digest))
        with sifman.start(*sifman.program, "pull", NAME, env={"SIFMAN_STORE": clients[1]}) as second:
            note = second.stderr.readline()
            waiting.set()
            assert b"waiting for" in note
            assert (first.wait(60), second.wait(60), second.stderr.read()) == (0, 0, b"")
    assert len(front.downloads(BLOB.digest)) == 1


def test_a_node_that_once_missed_an_image_finds_it_right_after_the_pull(sifman, image, clients):
    login, compute = ({"SIFMAN_STORE": root} for root in clients)
    sifman("path", image, env=compute, status=1)
    sifman("pull", image, env=login)
    sifman("path", image, env=compute)


@pytest.mark.huge
def test_a_name_keeps_every_step_that_two_nfs_clients_give_it(sifman, registry, clients):
    names = [registry.push(f"test/steps:{number}", marked(str(number))) for number in range(4)]
    sifman("history", "mine", env={"SIFMAN_STORE": clients[1]}, status=1)
    for number, name in enumerate(names):
        sifman("alias", "set", "mine", name, env={"SIFMAN_STORE": clients[number % 2]})
    history = sifman("history", "--json", "mine", env={"SIFMAN_STORE": clients[0].parent.with_name("server") / "store"})
    assert len(json.loads(history.stdout)) == 4


@pytest.mark.parametrize("was_started", [True, False])
def test_gc_sees_a_start_on_another_nfs_client(sifman, image, clients, monkeypatch, was_started):
    sifman("pull", image, env={"SIFMAN_STORE": clients[0]})
    here, there = map(Store, clients)
    (digest,) = here.digests()
    if was_started:
        here.mark_use(digest, "started")
    for marker in clients[0].glob("used/*"):
        os.utime(marker, (0, time.time() - 40 * 86400))
    monkeypatch.setenv("SIFMAN_STORE", str(clients[0]))
    assert len(collect_garbage(new_session(), unused_for=0, dry_run=True).removed) == 1
    assert there.use(digest, "started")
    assert collect_garbage(new_session(), unused_for=0).removed == []


def test_a_start_sees_a_removal_on_another_nfs_client(sifman, image, clients):
    sifman("pull", image, env={"SIFMAN_STORE": clients[0]})
    sifman("path", image, env={"SIFMAN_STORE": clients[1]})
    store = Store(clients[0])
    with store.removing(*store.digests()):
        process = sifman.start(*sifman.program, "path", image, env={"SIFMAN_STORE": clients[1]})
        assert b"who is removing" in process.stderr.readline()
    assert process.communicate(timeout=60)[0].endswith(b"image.sif\n")


def test_a_fresh_look_creates_nothing_even_behind_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    assert not any(client_cache.exists(tmp_path / name) for name in ("real/a", "link/a", "link/a/b"))
    assert os.listdir(tmp_path / "real") == []
