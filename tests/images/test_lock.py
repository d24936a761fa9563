"""sifman.toml, lock and sync."""

import json
import os

import pytest

import sifman as api
from tests.lab.errors import fails
from tests.lab.images import HOST, Attestation, Index, marked
from tests.lab.people import need_root
from tests.lab.trees import mark_in

TAG = "nvcr.io/project/train:latest"


@pytest.fixture
def project(sifman, front, monkeypatch):
    front.push(TAG, Index([Attestation(), marked("locked"), marked("power", architecture="ppc64le")]))
    monkeypatch.chdir(sifman.folder(sifman.home / "deep/inside"))
    return sifman.write(sifman.home / "sifman.toml", f'\ufeff# ours\r\n[images]\r\ntrain = " {TAG}"\r\n')


def test_sync_fetches_exactly_what_was_locked_on_another_cluster(sifman, front, project, monkeypatch, tmp_path):
    sifman("lock")
    lock = json.loads(project.with_suffix(".lock").read_text())
    assert set(lock["images"]["train"]["digests"]) == {f"linux/{HOST}", "linux/ppc64le"}
    assert api.ls() == []
    front.push(TAG, marked("moved"))
    sifman("lock")
    monkeypatch.setenv("SIFMAN_STORE", str(tmp_path / "elsewhere"))
    assert mark_in(sifman("sync", "--platform", "ppc64le").stdout.strip()) == "power"
    sifman("sync")
    front.reset()
    assert (mark_in(api.pull("train").path), front.requests) == ("locked", [])
    with fails("wrong-platform", "not for linux/s390x"):
        api.pull("train", platform="s390x")


def test_a_project_holds_what_it_has_locked_now(sifman, front, project):
    sifman.shell("sifman lock && sifman sync")
    front.push(TAG, marked("moved"))
    sifman.shell("sifman lock --update train && sifman sync && sifman gc --unused-for 0")
    assert [mark_in(image.path) for image in api.ls()] == ["moved"]
    sifman.shell("sifman sync --release && sifman gc --unused-for 0")
    assert api.ls() == []


@pytest.mark.parametrize("offline", ["0", "1"])
def test_lock_pins_the_stored_image_that_the_project_has_run_with(sifman, front, project, offline):
    api.pull(TAG)
    front.push(TAG, marked("moved"))
    sifman("lock", env={"SIFMAN_OFFLINE": offline})
    assert mark_in(api.path("train")) == "locked"


def test_a_lock_that_is_missing_or_out_of_date_is_never_guessed_around(sifman, project):
    assert "sifman.lock" in sifman("pull", "train", status=1, code="lock-out-of-date").stderr
    sifman("lock")
    project.write_text('[images]\ntrain = "ubuntu:24.04"')
    for command in (["pull", "train"], ["sync"]):
        assert "try: sifman lock" in sifman(*command, status=1, code="lock-out-of-date").stderr


def test_a_format_1_lock_file_opens(sifman, project):
    entry = {"image": TAG, "reference": TAG, "digests": {f"linux/{HOST}": marked("locked").digest}}
    project.with_suffix(".lock").write_text(json.dumps({"format": 1, "images": {"train": entry}}))
    assert mark_in(api.pull("train").path) == "locked"


@pytest.mark.parametrize(
    ("text", "code", "facts"),
    [
        ('\nbind = ["/"]', "invalid-project", ["line 2", "'bind'"]),
        ('\n[images.train]\nimage = "a"\ncommand = "b"', "invalid-project", ["'train'"]),
        ('[images]\ntrain = "./evil.sif"', "invalid-project", ["line 2", "'./evil.sif'", "reference"]),
        (
            '[images]\ntrain = "docker-archive:/x.tar"',
            "invalid-project",
            ["line 2", "'docker-archive:/x.tar'", "reference"],
        ),
        ("[images]\ntrain = ubuntu", "invalid-toml", ["line 2", "train = ubuntu"]),
    ],
)
def test_a_project_file_can_name_images_only(project, text, code, facts):
    project.write_text(text)
    with fails(code, *facts):
        api.pull("train")
    assert mark_in(api.pull(TAG).path) == "locked"


def test_a_strangers_project_file_in_an_open_folder_is_ignored(sifman, project):
    need_root("a file of another account")
    sifman("lock")
    os.chown(project, 12345, 12345)
    sifman.home.chmod(0o1777)
    with fails("not-stored", "docker.io/library/train:latest"):
        api.path("train")
