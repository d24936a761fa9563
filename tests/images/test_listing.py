import dataclasses
import json
import logging
import os
import time
from collections import Counter

import pytest

import sifman
from sifman import NotFoundError
from sifman.images import remove
from sifman.store.disk import Disk
from sifman.store.store import Store
from tests.lab.errors import fails
from tests.lab.images import HOST, Image, Index, file, layer
from tests.lab.sessions import new_session


@pytest.fixture
def pulled(registry):
    def pull(name, text="same", **config):
        return sifman.pull(registry.push(name, Image([layer(file("a", text))], config)))

    return pull


def test_looking_at_an_empty_store_creates_nothing(store):
    assert sifman.ls() == []
    for verb in (sifman.path, sifman.info, sifman.rm):
        with fails("not-stored", "docker.io/library/ubuntu:latest", kind=NotFoundError):
            verb("ubuntu")
    assert not store.exists()


def test_names_that_look_alike_are_kept_apart(pulled, store):
    names = ["a/b-c:1", "a-b/c:1", "a/b:Tag", "a/b:tag", "a/" + "long" * 50 + ":" + "t" * 128]
    images = [pulled(name, name) for name in names]
    assert sifman.ls() == sorted(images, key=lambda image: image.name)
    assert len({sifman.path(image.name) for image in images}) == len(names)
    assert not [path for path in store.rglob("*") if set(path.name) & set(":,")]


def test_info_shows_the_configuration_and_all_names(pulled):
    config = {"Env": ["A=b=c"], "Entrypoint": ["/e"], "Cmd": ["x"], "Labels": {"k": "v"}, "WorkingDir": "/w"}
    first, second = pulled("info:1", **config), pulled("info:2", **config)
    info = sifman.info(first.name)
    assert info.names == (first.name, second.name)
    assert (info.env, info.entrypoint, info.cmd, info.labels, info.working_dir) == (
        {"A": "b=c"},
        ("/e",),
        ("x",),
        {"k": "v"},
        "/w",
    )
    assert info.created.isoformat() == "2023-11-14T22:13:20+00:00"
    assert info.size == info.path.stat().st_size
    assert info.path.stat().st_mode & 0o333 == 0


def test_an_image_goes_with_its_last_name(pulled, store):
    first, second = pulled("rm:1"), pulled("rm:2")
    assert sifman.rm(first.name) == sifman.Removal((first.name,), (), 0)
    assert sifman.ls() == [second]
    assert sifman.rm(second.name) == sifman.Removal((second.name,), (second.digest,), second.size)
    assert [path.name for path in store.rglob("*") if path.is_file()] == ["store.json"]


def test_an_id_removes_the_image_with_all_its_names(pulled):
    first, second, other = pulled("rm:1"), pulled("rm:2"), pulled("rm:3", "other")
    assert sifman.rm(first.digest[7:19]).names == (first.name, second.name)
    assert sifman.ls() == [other]


def test_rm_takes_one_platform_or_all(registry):
    name = registry.push("rm:many", Index([Image([], architecture=item) for item in (HOST, "ppc64le", "s390x")]))
    for platform in (HOST, "ppc64le", "s390x"):
        sifman.pull(name, platform=platform)
    sifman.rm(name, platform=HOST)
    with fails("wrong-platform", "linux/ppc64le", "linux/s390x", f"not for linux/{HOST}", kind=NotFoundError):
        sifman.path(name)
    assert len(sifman.rm(name).digests) == 2


def test_an_image_that_a_job_may_be_reading_needs_force(pulled, store):
    image = pulled("rm:1")
    Store(store).mark_use(image.digest, "started")
    with fails("image-in-use", image.name, "just now"):
        sifman.rm(image.name)
    assert sifman.ls() == [image]
    assert sifman.rm(image.name, force=True).freed == image.size


def test_after_the_grace_period_it_needs_none(pulled, store):
    image = pulled("rm:1")
    Store(store).mark_use(image.digest, "started")
    os.utime(next(store.glob("used/*.started")), (0, time.time() - 15 * 86400))
    assert sifman.rm(image.name).freed == image.size


def test_a_hit_refreshes_the_use_marker_and_changes_nothing_else(pulled, store):
    image = pulled("hit:1")
    for path in store.rglob("*"):
        os.utime(path, (5, 5))
    sifman.pull(image.name)
    assert [path.suffix for path in store.rglob("*") if path.stat().st_mtime != 5] == [".found"]


@pytest.mark.parametrize("damage", ["", "[]", '{"history": []}', '{"name": "x", "history": [{"digest": "../x"}]}'])
def test_a_damaged_name_hides_no_other_image_and_is_mended_by_a_pull(pulled, store, caplog, damage):
    victim, other = pulled("victim:1"), pulled("other:1", "other")
    next(store.glob("names/*victim*")).write_text(damage)
    assert [(image.name, image.digest) for image in sifman.ls()] == [(other.name, other.digest), (None, victim.digest)]
    assert "ignored a damaged record" in caplog.text
    assert sifman.pull(victim.name) == victim


def test_a_store_of_a_newer_format_is_refused_untouched(store):
    store.mkdir(parents=True)
    (store / "store.json").write_text(json.dumps({"format": 2}))
    with fails("newer-format", store, "format 2"):
        sifman.pull("ubuntu")
    assert os.listdir(store) == ["store.json"]


def test_the_public_records_are_dataclasses():
    assert all(map(dataclasses.is_dataclass, (sifman.Image, sifman.ImageInfo, sifman.Removal)))


def test_removing_many_names_reads_the_store_once(pulled, monkeypatch):
    names = [pulled(f"many:{number}", str(number // 2)).name for number in range(6)]
    read, reads = Disk.read, Counter()
    monkeypatch.setattr(Disk, "read", lambda disk, file: reads.update([file]) or read(disk, file))
    removals = [removal for _, removal in remove.remove_each(names[:4], new_session(), all_platforms=True, force=False)]
    assert [len(removal.digests) for removal in removals] == [0, 1, 0, 1]
    assert [count for file, count in reads.items() if file.startswith("names/") and "many=5" in file] == [1]
    assert [image.name for image in sifman.ls()] == names[4:]


def test_path_says_once_which_tag_a_pattern_stands_for(pulled, caplog):
    image = pulled("pattern:1.2")
    with caplog.at_level(logging.INFO, "sifman"):
        assert sifman.path(image.name.replace(":1.2", ":1.*")) == image.path
    assert caplog.text.count("newest stored match") == 1
