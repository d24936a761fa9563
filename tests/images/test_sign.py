"""`site sign`, with real Apptainer and a PGP key of its own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import sifman as api
from sifman.base.files import sha256_of
from sifman.images.gc import collect_garbage
from sifman.images.verify import verify_images
from sifman.store.damage import sample_of
from sifman.store.records import FileSums
from sifman.store.store import StoredImage
from sifman.store.swapping import swap_sif
from tests.lab.images import marked
from tests.lab.sessions import PULL, new_session
from tests.lab.sites import site  # noqa: F401

# ruff: noqa: F811

PASSPHRASE = "open sesame"


@pytest.fixture
def admin(sifman):
    details = ["--name", "Site", "--email", "site@example.org", "--comment", "lab", "--password", PASSPHRASE]
    sifman.call("apptainer", "key", "newpair", *details, "--bit-length", "2048", "--push=false")
    sifman.umask = 0o077
    sifman.env["SIFMAN_SHARED_MOUNT"] = "0"
    return sifman


def sign(admin, image, passphrase=PASSPHRASE, **options):
    return admin("site", "sign", image, input=f"{passphrase}\n".encode(), **options)


def statuses():
    return [result.status for result in verify_images([], new_session(), PULL, repair=False)]


def test_a_signed_image_verifies_and_runs_without_a_new_pull(site, admin, image, monkeypatch):
    with site.administered():
        stored = api.pull(image)
    assert sign(admin, image).stdout == f"{stored.path}\n"
    admin.call("apptainer", "verify", "--local", stored.path)
    assert {file.stat().st_mode & 0o777 for file in stored.path.parent.glob("*.sif")} == {0o444}
    assert stored.path.with_name("record.json").stat().st_mode & 0o777 == 0o644

    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    done = admin("run", image, "echo", "ran")
    assert (done.stdout, done.stderr) == ("ran\n", "")
    with site.administered():
        assert statuses() == ["ok"]
    # Release 0.1.0 goes by these two fields alone.
    record = json.loads(stored.path.with_name("record.json").read_text())
    with open(stored.path, "rb") as sif:
        assert sample_of(sif) == record["sample"]
    assert sum(part["size"] for part in record["checksums"]) == stored.path.stat().st_size > stored.size


@pytest.mark.huge
def test_a_wrong_passphrase_or_a_damaged_file_changes_nothing(admin, image, store):
    sign(admin, image, status=1, code="not-stored")
    path = api.pull(image).path
    before = path.read_bytes()
    sign(admin, image, "wrong", status=1, code="runtime-failed")
    assert (path.read_bytes(), sorted(os.listdir(path.parent))) == (before, ["image.sif", "record.json"])
    assert os.listdir(store / "tmp") == []
    path.chmod(0o644)
    path.write_bytes(before[:200_000] + b"damage" + before[200_006:])
    sign(admin, image, status=1, code="damaged-image")


@pytest.mark.huge
def test_a_running_job_goes_on_and_a_signed_image_still_serves_as_a_base(admin, image):
    command = [*admin.program, "run", image, "sh", "-c", "echo started; read line; ls /bin/sh"]
    with admin.start(*command, stdin=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"started\n"
        sign(admin, image)
        sign(admin, image)
        assert job.communicate(b"\n")[0] == b"/bin/sh\n"
    admin.write(admin.home / "Dockerfile", f"FROM {image}\nRUN echo built > /note\n")
    admin("build", "Dockerfile", "--name", "mine")
    assert admin("run", "mine", "cat", "/note").stdout == "built\n"
    assert statuses() == ["ok", "ok"]


@pytest.fixture
def longer(registry, tmp_path):
    """A stored image, and a longer copy of its SIF with the sums of that."""
    digest = api.pull(registry.push("test/swapped:1", marked("swapped"))).digest
    image = new_session().stores.image(digest)
    copy = Path(shutil.copyfile(image.path, tmp_path / "copy.sif"))
    with open(copy, "a+b") as sif:
        sif.write(b"signature")
        sif.flush()
        return image, copy, FileSums([(sif.tell(), sha256_of(sif, 0, sif.tell()))], sample_of(sif))


def test_a_stop_between_the_record_and_the_file_leaves_the_image_sound(longer, monkeypatch):
    image, copy, sums = longer

    def stop(*paths):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", stop)
        swap_sif(image, copy, sums)
    assert (image.path.stat().st_size, statuses()) == (image.record.size, ["ok"])
    swap_sif(new_session().stores.image(image.record.digest), copy, sums)
    assert (image.path.read_bytes().endswith(b"signature"), statuses()) == (True, ["ok"])


def test_a_reader_who_has_the_old_record_finds_no_damage(longer, monkeypatch, caplog):
    image, copy, sums = longer
    store = new_session().stores.writable
    check = StoredImage.damage

    def swap_and_check(found):
        if copy.exists():
            swap_sif(image, copy, sums)
        return check(found)

    monkeypatch.setattr(StoredImage, "damage", swap_and_check)
    assert store.image(image.record.digest).record.sums == sums
    assert "too long" not in caplog.text


def test_the_replaced_file_stays_for_the_grace_period(longer, store):
    image, copy, sums = longer
    inode = image.path.stat().st_ino
    swap_sif(image, copy, sums)
    image.store.holds.add(image.record.digest, "the test", "it is to stay")
    collect_garbage(new_session())
    assert [file.stat().st_ino for file in image.path.parent.glob("*.old.sif")] == [inode]
    (store / "store.json").write_text('{"format": 1, "grace": 0}')
    assert collect_garbage(new_session()).freed == image.record.size
    assert sorted(os.listdir(image.path.parent)) == ["image.sif", "record.json"]
