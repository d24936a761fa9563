"""Group and site stores, with two real accounts under umask 077."""

import json
import os
import random
import signal
import stat
import threading

import pytest

from sifman.store.disk import Disk
from tests.lab import software
from tests.lab.front import LOGINS, Reply
from tests.lab.images import Image, file, layer, marked
from tests.lab.people import need_root, wait_for

IMAGE_NAME = "nvcr.io/group/image:1"
PRIVATE = "nvcr.io/group/private:1"
KEY = {"NGC_API_KEY": LOGINS["nvcr.io"][1]}


@pytest.fixture
def pair(people):
    need_root("a second account")
    both = people("sifman1"), people("sifman2")
    for person in both:
        person.umask = 0o077
    return both


@pytest.fixture
def shared(pair):
    return pair[0].folder(pair[0].home.parent / "project") / "sifman"


@pytest.fixture
def group(pair, shared):
    pair[0]("store", "init", shared, "--group", "sifmanlab")
    for person in pair:
        person.env["SIFMAN_STORE"] = shared
    return pair


@pytest.fixture
def runnable(front):
    image = Image([software.busybox(), layer(file("a", random.Random(5).randbytes(500_000)))])
    front.push(IMAGE_NAME, image)
    return image


def rows(person, **options):
    return {row["name"]: row for row in json.loads(person("ls", "--json", **options).stdout)}


@pytest.mark.huge
def test_32_cold_runs_download_each_layer_once(group, front, runnable):
    began = threading.Event()
    front.tamper = lambda request, reply: request.is_download_of(runnable.layers[1].digest) and began.wait(100) and None
    logs = [group[0].home / f"{number}.log" for number in range(32)]
    processes = []
    for number, log in enumerate(logs):
        with open(log, "w") as errors:
            person = group[number % 2]
            processes.append(person.start(*person.program, "run", IMAGE_NAME, "echo", str(number), stderr=errors))
    wait_for(lambda: sum("waiting for sifman" in log.read_text() for log in logs) == 31, 100)
    began.set()
    assert [process.communicate(timeout=200)[0] for process in processes] == [b"%d\n" % number for number in range(32)]
    assert [len(front.downloads(blob.digest)) for blob in runnable.layers] == [1, 1]
    assert len(front.manifest_gets()) == 1


def test_another_user_takes_over_at_once_from_a_killed_pull(group, shared, front, runnable):
    first, second = group
    blob, never = runnable.layers[1], threading.Event()
    stalled = Reply(200, blob.blob, cut_at=9, stall=never)
    front.tamper = lambda request, _: (
        stalled if request.is_download_of(blob.digest) and len(front.downloads(blob.digest)) == 1 else None
    )
    with first.start(*first.program, "pull", IMAGE_NAME) as doomed:
        wait_for(lambda: front.downloads(blob.digest) and list(shared.glob("tmp/*/*.run")))
        with second.start(*second.program, "run", IMAGE_NAME, "echo", "ran") as waiter:
            who = f"sifman1 on {os.uname().nodename} (process {doomed.pid}), who is pulling {IMAGE_NAME}"
            assert who in waiter.stderr.readline().decode()
            doomed.send_signal(signal.SIGKILL)
            assert waiter.communicate(timeout=25)[0] == b"ran\n"  # before a heartbeat could be missed
    never.set()
    assert len(front.downloads(runnable.layers[0].digest)) == 2, "another user's finished layer is not to be trusted"
    second("gc")
    assert [*shared.glob("tmp/*"), *shared.glob("claims/*")] == []


def test_a_colleague_can_use_update_and_remove_what_the_first_made(group, shared, front, runnable):
    first, second = group
    first("run", IMAGE_NAME, "true")
    first("alias", "set", "ml/production", IMAGE_NAME)
    for marker in shared.glob("used/*"):
        os.utime(marker, (5, 5))
    assert second("run", "ml/production", "echo", "ran").stdout == "ran\n"
    assert next(shared.glob("used/*.started")).stat().st_mtime > 5

    front.push(IMAGE_NAME, marked("newer"))
    for command in (("update", IMAGE_NAME), ("alias", "set", "ml/production", IMAGE_NAME), ("rollback", IMAGE_NAME)):
        assert f"everyone who uses the store {shared}" in second(*command).stderr
    steps = json.loads(first("alias", "history", "--json", "ml/production").stdout)
    assert [step["user"] for step in steps] == ["sifman2", "sifman1"]
    assert (rows(first)[IMAGE_NAME]["owner"], rows(first)["ml/production"]["owner"]) == ("sifman1", "sifman2")
    modes = {(path.name == "image.sif", stat.S_IMODE(path.stat().st_mode)) for path in shared.rglob("*")}
    assert modes == {(False, 0o2770), (False, 0o660), (True, 0o440)}
    second("rm", "--force", IMAGE_NAME)
    assert len(list(shared.glob("images/*"))) == 1


def test_a_folder_that_an_administrator_made_setgid_needs_no_set_up(pair, shared, image):
    pair[0].shell(f"chgrp sifmanlab {shared.parent} && chmod 2770 {shared.parent}")
    for person in pair:
        person.env["SIFMAN_STORE"] = shared / "deeper"
    pair[0]("pull", image)
    pair[1]("rm", image)
    assert rows(pair[0]) == {}


def test_a_stores_folders_are_never_more_open_than_the_store_even_before_a_chmod(store, monkeypatch):
    store.mkdir(0o700, parents=True)
    monkeypatch.setattr("sifman.store.disk.set_mode", lambda path, mode: None)
    Disk(store).create()
    assert {path.stat().st_mode & 0o777 for path in store.iterdir() if path.is_dir()} == {0o700}


def test_init_opens_a_store_that_is_in_use_but_not_its_private_images(pair, shared, front, runnable):
    for person in pair:
        person.env["SIFMAN_STORE"] = shared
    pair[0]("pull", IMAGE_NAME)
    pair[0]("pull", front.push(PRIVATE, marked("private")), env=KEY)
    pair[0]("store", "init", shared, "--group", "sifmanlab")
    front.reset()
    assert (pair[1]("run", IMAGE_NAME, "echo", "ran").stdout, front.requests) == ("ran\n", [])
    assert list(rows(pair[1])) == [IMAGE_NAME]


@pytest.mark.parametrize(
    ("arguments", "code", "fact"),
    [
        (["x", "--group", "nosuch"], "no-such-group", "'nosuch'"),
        (["x", "--group", "root"], "group-unusable", "not in the group root"),
        (["."], "folder-not-empty", "/sifman"),
    ],
)
def test_init_refuses_what_it_cannot_do_well(pair, arguments, code, fact):
    pair[0].write(pair[0].home / "thesis", "")
    assert fact in pair[0]("store", "init", *arguments, status=1, code=code).stderr
    assert os.listdir(pair[0].home) == ["thesis"]


def test_an_image_that_needs_a_login_stays_private_until_it_is_shared(group, shared, front):
    first, second = group
    first.umask = 0o002
    front.push(PRIVATE, marked("private"))
    path = first("pull", PRIVATE, env=KEY).stdout.strip()
    assert path.startswith(str(first.home))
    second.call("cat", path, status=1)
    assert not [entry for entry in shared.rglob("*") if "private" in entry.name]
    assert "anonymous" in second("pull", PRIVATE, status=1, code="not-found-or-private").stderr
    assert "add --share" in first("alias", "set", "ml/x", PRIVATE, status=1, code="private-image").stderr

    front.reset()
    assert first("path", PRIVATE).stdout.strip() == path
    assert first("pull", "--share", PRIVATE).stdout == second("pull", PRIVATE).stdout
    assert front.requests == []
    front.push(PRIVATE, marked("newer"))
    first("update", PRIVATE, env=KEY)
    assert rows(second)[PRIVATE]["digest"] == marked("newer").digest


def test_a_tag_that_comes_to_need_a_login_is_not_shared_by_an_update(group, front):
    group[0]("pull", front.push("nvcr.io/group/closing:1", marked("open")))
    front.push("nvcr.io/group/closing:1", marked("closed"))
    front.tamper = lambda request, _: Reply(401) if request.path == "/proxy_auth" and not request.login else None
    refused = group[0]("update", "nvcr.io/group/closing:1", env=KEY, status=1, code="private-image")
    assert "sifman update --share" in refused.stderr
    assert [row["digest"] for row in rows(group[1]).values()] == [marked("open").digest]


@pytest.fixture
def site(pair, shared, runnable):
    administrator, reader = pair
    administrator("store", "init", shared, "--site")
    administrator.env["SIFMAN_STORE"] = shared
    administrator("alias", "set", "site/stable", IMAGE_NAME)
    reader.env["SIFMAN_SITE_STORES"] = f"/no/such:{shared}"
    return pair


def test_a_sites_image_is_never_pulled_again(site, shared, front, runnable):
    reader = site[1]
    front.reset()
    for name in (IMAGE_NAME, "site/stable", f"nvcr.io/group/image@{runnable.digest}"):
        assert reader("run", name, "echo", "ran").stdout == "ran\n"
    assert front.requests == []
    assert reader("pull", front.push("docker.io/other/name:2", runnable)).stdout.startswith(str(shared))
    assert front.downloads(runnable.layers[0].digest) == []
    assert str(shared) in reader("rm", IMAGE_NAME, status=1, code="read-only-store").stderr


def test_a_reader_updates_a_sites_tag_for_herself_alone(site, front, runnable):
    front.push(IMAGE_NAME, marked("newer"))
    site[1]("update", IMAGE_NAME)
    assert [rows(person)[IMAGE_NAME]["digest"] for person in site] == [runnable.digest, marked("newer").digest]
    site[1]("rollback", IMAGE_NAME)
    assert rows(site[1])[IMAGE_NAME]["digest"] == runnable.digest


def test_a_site_store_loses_only_what_has_had_no_name_for_the_grace_period(site, shared):
    administrator = site[0]
    administrator("alias", "rm", "site/stable")
    assert "has a name" in administrator("gc", "--unused-for", "0", "--force").stdout
    assert "until sifman gc" in administrator("rm", IMAGE_NAME).stderr
    assert "lost its name just now" in administrator("gc", "--unused-for", "0").stdout
    administrator("store", "init", shared, "--grace", "0")
    assert administrator("gc").stdout.startswith("removed")


@pytest.mark.parametrize(("mode", "init"), [("2770", None), ("2750", None), ("2750", []), ("2755", ["--site"])])
def test_all_under_a_setgid_folder_keeps_its_group_for_the_quota(pair, shared, front, mode, init):
    person = pair[0]
    person.shell(f"chgrp sifmanlab {shared.parent} && chmod {mode} {shared.parent}")
    person.env |= {"SIFMAN_STORE": shared, "XDG_DATA_HOME": shared.parent / "mine", **KEY}
    if init is not None:
        person("store", "init", shared, *init)
    person("pull", front.push(PRIVATE, marked("private")), front.push(IMAGE_NAME, marked("public")))
    paths = list(shared.parent.rglob("*"))
    assert sum(path.name == "image.sif" for path in paths) == 2
    assert {path.group() for path in paths} == {"sifmanlab"}
    assert [path for path in paths if path.is_dir() and not path.stat().st_mode & stat.S_ISGID] == []
