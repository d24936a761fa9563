"""gc, holds, quotas and integrity."""

import json
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sifman as api
from sifman.base.amounts import parse_period, parse_size
from sifman.images.gc import collect_garbage
from sifman.images.local import open_local
from sifman.images.pull import ensure_pulled
from sifman.images.resolve import resolve
from sifman.store import cleanup
from sifman.store.disk import Disk
from sifman.store.store import Store
from tests.lab import software
from tests.lab.errors import fails
from tests.lab.images import Image, file, layer, marked
from tests.lab.people import wait_for
from tests.lab.sessions import PULL, new_session
from tests.lab.tools import CHECKOUT
from tests.lab.trees import mark_in

DAY = 86400


@pytest.fixture
def aged(registry, store):
    """A function that pulls an image, and makes it look as if it was last used so many days ago."""

    def pull(days, use="found"):
        image = api.pull(registry.push(f"test/aged:{days}", marked(str(days))))
        record = image.path.with_name("record.json")
        record.write_text(json.dumps({**json.loads(record.read_text()), "stored": 0}))
        Store(store).mark_use(image.digest, use)
        for marker in store.glob(f"used/*{image.digest[7:]}*"):
            os.utime(marker, (0, time.time() - days * DAY))
        return image

    return pull


def ages_left():
    """Return the age in days of each image from `aged` that is still in the store."""
    return sorted(int(image.name.rpartition(":")[2]) for image in api.ls())


def test_gc_takes_what_has_been_unused_for_the_period(sifman, aged, store):
    for days in (1, 13, 15, 40):
        aged(days)
    before = sorted(store.rglob("*"))
    lines = sifman("gc", "--dry-run").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["would", "would", "kept", "kept"]
    assert sorted(store.rglob("*")) == before
    assert len(json.loads(sifman("gc", "--unused-for", "1 month", "--json").stdout)["removed"]) == 1
    sifman("gc")
    assert ages_left() == [1, 13]
    sifman("gc", "--unused-for", "0")
    assert [path.name for path in store.rglob("*") if path.is_file()] == ["store.json"]


def test_max_size_takes_the_least_recently_used_and_no_more(sifman, aged):
    size = max(aged(days).size for days in (1, 20, 40, 30))
    sifman("gc", "--max-size", str(2 * size))
    assert ages_left() == [1, 20]
    assert "over --max-size" in sifman("gc", "--max-size", "0").stderr
    assert ages_left() == [1]


def test_a_shorter_period_spares_what_a_job_may_be_reading(sifman, aged):
    aged(10, "started")
    assert "started 10 days ago" in sifman("gc", "--unused-for", "7d").stdout
    sifman("gc", "--unused-for", "7d", "--force")
    assert ages_left() == []


@pytest.mark.parametrize("readable", [True, False])
def test_a_hold_keeps_an_image_from_gc_and_rm(sifman, aged, store, readable):
    name = aged(40).name
    sifman("hold", "--reason", "the paper", name)
    if not readable:
        next(store.glob("holds/*")).write_text("{")
    reason = "the paper" if readable else "an unreadable hold"
    assert reason in sifman("gc", "--unused-for", "0", "--force").stdout
    assert reason in sifman("ls").stdout
    assert reason in sifman("rm", name, status=1, code="image-held").stderr
    flags = [] if readable else ["--force"]
    sifman("hold", "--release", *flags, name)
    sifman("rm", name)
    assert ages_left() == []


def test_ls_shows_cuda_last_use_and_owner(sifman, registry):
    image = marked("cuda", config={"Env": ["CUDA_VERSION=11.5.0.029"], "Labels": {"com.nvidia.cuda.version": "9.0"}})
    owner = api.pull(registry.push("test/cuda:1", image)).owner
    assert sifman("ls").stdout.splitlines()[1].split()[5:] == ["11.5", "just", "now", owner, "-"]


def test_a_quota_is_checked_before_the_download(sifman, front, store):
    first, second = (Image([layer(file("a", random.Random(seed).randbytes(600_000)))]) for seed in (1, 2))
    sifman("store", "init", store, "--quota", "1MB")
    sifman("pull", front.push("nvcr.io/a/quota:1", first))
    refused = sifman("pull", front.push("nvcr.io/a/quota:2", second), status=1, code="over-quota")
    assert "quota of 1.0 MB" in refused.stderr
    assert front.downloads(second.layers[0].digest) == []


def test_a_use_after_gcs_scan_saves_the_image(aged, monkeypatch):
    image, plan = aged(40), cleanup.plan
    monkeypatch.setattr(cleanup, "plan", lambda *given, **options: api.pull(image.name) and plan(*given, **options))
    (kept,) = collect_garbage(new_session()).kept
    assert "during the clean-up" in kept.reason
    assert image.path.exists()


def test_a_use_after_gcs_last_look_waits_and_pulls_again(aged, store, monkeypatch):
    image, remove, inside = aged(40), Store.remove_image, threading.Event()
    marker = next(store.glob("used/*.found"))

    def slow(self, digest):
        inside.set()
        wait_for(lambda: time.time() - marker.stat().st_mtime < DAY)
        remove(self, digest)

    monkeypatch.setattr(Store, "remove_image", slow)
    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(collect_garbage, new_session())
        assert inside.wait(30)
        again = api.pull(image.name)
        assert len(collecting.result().removed) == 1
    assert mark_in(again.path) == "40"


def test_a_pull_restores_a_name_that_gc_took_after_it_was_read(aged):
    image, session = aged(40), new_session()
    resolved = resolve(image.name, session)
    assert len(collect_garbage(new_session()).removed) == 1
    ensure_pulled(resolved, session, PULL)
    assert [(listed.name, listed.digest) for listed in api.ls()] == [(image.name, image.digest)]


@pytest.mark.parametrize("use", ["found", "started"])
def test_a_gc_right_after_every_download_wins_only_once(registry, store, monkeypatch, use):
    name, add, collections = registry.push("test/racing:always", marked("always")), Store.add, []

    def add_and_collect(self, *given):
        image = add(self, *given)
        collections.append(collect_garbage(new_session(), unused_for=0))
        return image

    monkeypatch.setattr(Store, "add", add_and_collect)
    assert mark_in(open_local(name, new_session(), PULL, use=use).container.path) == "always"
    assert [(len(result.removed), len(result.kept)) for result in collections] == [(1, 0), (0, 1)]
    assert len(collect_garbage(new_session(), unused_for=0).removed) == (use == "found")
    assert list(store.glob("claims/*")) == []


def test_a_gc_does_not_forget_the_start_of_an_image_that_came_back(aged, monkeypatch):
    image, entries, started = aged(40), Disk.entries, []

    def start_before_the_sweep(self, folder, *given):
        if folder == "used" and not started:
            started.append(True)
            open_local(image.name, new_session(), PULL, use="started")
        return entries(self, folder, *given)

    monkeypatch.setattr(Disk, "entries", start_before_the_sweep)
    assert len(collect_garbage(new_session()).removed) == len(started) == 1
    (kept,) = collect_garbage(new_session(), unused_for=0).kept
    assert "started just now" in kept.reason


@pytest.mark.huge
def test_a_gc_that_races_pulls_and_runs_breaks_none(sifman, registry):
    images = [Image([software.busybox(), layer(file("n", str(number)))]) for number in range(4)]
    names, stop = [registry.push(f"test/racing:{n}", image) for n, image in enumerate(images)], threading.Event()

    def collect():
        while not stop.wait(0.02):
            collect_garbage(new_session(), unused_for=0)

    with ThreadPoolExecutor(3) as pool:
        collecting = pool.submit(collect)
        try:
            runs = list(pool.map(lambda name: sifman("pull", name) and sifman("run", name, "cat", "/n").stdout, names))
        finally:
            stop.set()
        collecting.result()
    assert runs == ["0", "1", "2", "3"]


def spoil(path, at):
    path.chmod(0o644)
    with open(path, "r+b") as damaged:
        damaged.seek(at)
        damaged.write(b"spoilt")


LARGE = Image([layer(file("which", "large"), file("var/a", random.Random(6).randbytes(900_000)))])


@pytest.mark.parametrize("at", [40, 900_000])
def test_damage_at_either_end_is_noticed_by_the_cheap_check(registry, caplog, at):
    path = api.pull(name := registry.push("test/damaged:1", LARGE)).path
    whole = path.read_bytes()
    spoil(path, at)
    assert api.pull(name).path.read_bytes() == whole
    assert f"{path} is damaged at its start or its end" in caplog.text


@pytest.mark.parametrize("damage", ["a byte", "the record", "the folder"])
def test_verify_finds_damage_and_repairs_it_although_the_tag_has_moved(sifman, registry, damage):
    path = api.pull(name := registry.push("test/damaged:1", LARGE)).path
    other, whole = api.pull(registry.push("test/damaged:other", marked("other"))), path.read_bytes()
    registry.push("test/damaged:1", marked("moved"))
    {
        "a byte": lambda: spoil(path, 400_000),
        "the record": lambda: path.with_name("record.json").write_text("{"),
        "the folder": lambda: shutil.rmtree(path.parent),
    }[damage]()
    assert other in api.ls()
    reports = json.loads(sifman("verify", "--json", status=1).stdout)
    assert {report["name"]: report["status"] for report in reports} == {name: "damaged", other.name: "ok"}
    assert "no repair" in sifman("verify", "--repair", env={"SIFMAN_OFFLINE": "1"}, status=1).stdout
    assert "repaired" in sifman("verify", "--repair").stdout
    assert api.path(name).read_bytes() == whole


def test_a_damaged_marker_hides_nothing_and_makes_gc_cautious(sifman, aged, store):
    aged(40)
    (store / "store.json").write_text("")
    assert "sifman store init" in sifman("gc").stderr
    assert ages_left() == [40]


@pytest.mark.parametrize("command", ["ls", "gc", "verify --repair", "rm x", "alias set a b", "store init {}"])
def test_no_command_touches_a_store_of_a_newer_format(sifman, store, command):
    sifman.write(store / "store.json", '{"format": 2}')
    assert "format 2" in sifman(*command.format(store).split(), status=1, code="newer-format").stderr
    assert os.listdir(store) == ["store.json"]


def test_the_format_1_store_opens_whole(sifman, store):
    """Written by release 0.1.0. It is never made again: every later version must open it as it is."""
    shutil.copytree(CHECKOUT / "tests/store/format-1", store)
    sifman.env["SIFMAN_OFFLINE"] = "1"
    tag, options = "nvcr.io/fixture/image:latest", ("--platform", "amd64")
    images = {image.name: image for image in api.ls()}
    assert {name: (mark_in(image.path), image.holds) for name, image in images.items()} == {
        tag: ("new", ("the paper (sifman1)",)),
        "ml/production": ("old", ("alias ml/production (sifman1)",)),
        "imported/mine": ("mine", ("alias imported/mine (sifman1)",)),
    }
    assert (images[tag].cuda, images[tag].owner) == ("12.6", "sifman1")
    assert [line.split()[0] for line in sifman("verify").stdout.splitlines()] == ["ok"] * 3
    assert json.loads(sifman("store", "--json").stdout)[0]["quota"] == 10**9
    sifman("rollback", *options, tag)
    assert api.path(tag, platform="amd64") == images["ml/production"].path


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *((parse_size, text, 1_500_000_000_000) for text in ("1.5TB", " 1500 gb")),
        *((parse_size, text, 2 << 30) for text in ("2G", "2GiB", "2147483648")),
        *((parse_period, text, 14 * DAY) for text in ("14", "14d", "2 weeks", "336H")),
    ],
)
def test_amounts_are_read_as_people_type_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("option", ["--unused-for=3m", "--unused-for=-1", "--max-size=1,5GB"])
def test_an_unclear_amount_is_refused(sifman, option):
    assert " such as " in sifman("gc", option, status=2).stderr


def test_rm_refuses_a_pattern():
    with fails("pattern-refused", "ubuntu:*"):
        api.rm("ubuntu:*")
