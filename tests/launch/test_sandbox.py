"""Images unpacked on the node's local disk."""

import fcntl
import os
import re
import shutil
from pathlib import Path

import pytest

from sifman.base import waiting
from sifman.base.folders import private_folder
from sifman.launch import sandbox
from tests.lab.errors import fails
from tests.lab.images import file, folder
from tests.lab.people import need_root, wait_for

SHOW_IMAGE_PATH = ("sh", "-c", "echo $SINGULARITY_CONTAINER")


def test_a_sandbox_is_private_reused_and_used_only_when_asked_for(user, image):
    need_root("a usable /dev/fuse")
    root = Path(user("stage", image).stdout.strip())
    private = user.env["TMPDIR"] / f"sifman-{user.account.pw_uid}"
    assert private in root.parents
    assert private.stat().st_mode & 0o777 == 0o700
    done = user("run", "--stage", image, *SHOW_IMAGE_PATH)
    assert (done.stdout, done.stderr) == (f"{root}\n", "")
    assert user("run", image, *SHOW_IMAGE_PATH).stdout == user("path", image).stdout


def test_many_ranks_unpack_once(user, image):
    user("pull", image)
    ranks = [user.start(*user.program, "run", "--stage", image, "cat", "/etc/os-release") for _ in range(8)]
    results = [rank.communicate(timeout=120) for rank in ranks]
    assert [out for out, _ in results] == [b"ID=testimage\n"] * 8
    assert sum(b"unpacking" in err for _, err in results) == 1


def test_without_fuse_a_run_makes_a_sandbox_by_itself(user, image):
    need_root("closing /dev/fuse")
    user.fuse_mode = "600"
    done = user("run", image, *SHOW_IMAGE_PATH)
    assert "/stages/" in done.stdout
    assert "because /dev/fuse" in done.stderr


def test_memory_is_used_only_when_asked_for(user, image):
    need_root("mounting")
    user.fuse_mode = "600"
    user.setup = 'mount -t tmpfs none "$MEMORY"'
    user.env |= dict.fromkeys(("MEMORY", "SIFMAN_STAGE_DIR"), user.folder(user.home / "memory"))
    assert "in memory" in user("run", image, "true", status=125, code="no-local-disk").stderr
    assert "/memory/" in user("run", "--stage", image, *SHOW_IMAGE_PATH).stdout
    job = {"SIFMAN_STAGE_DIR": None, "SLURM_TMPDIR": user.home / "memory"}
    assert user("run", image, *SHOW_IMAGE_PATH, env=job).stdout.startswith(str(user.env["TMPDIR"]))


def test_space_is_checked_first(user, image):
    need_root("mounting")
    user.setup = 'mount -t tmpfs -o size=1m none "$TMPDIR"'
    message = user("stage", image, status=1, code="no-space").stderr
    assert re.search(rf"needs \d.*{re.escape(str(user.env['TMPDIR']))}.* free", message)


def test_clean_spares_a_sandbox_in_use(user, publish):
    idle, busy = publish(folder("closed", 0o555), file("closed/x")), publish()
    roots = [Path(user("stage", name).stdout.strip()) for name in (idle, busy)]
    with user.start(*user.program, "run", "--stage", busy, "sh", "-c", "touch up; read x", stdin=-1) as process:
        wait_for((user.home / "up").exists)
        assert f"kept {roots[1]}" in user("stage", "--clean").stderr
        assert [root.exists() for root in roots] == [False, True]
        process.communicate(b"\n")
    user("stage", "--clean", busy)
    assert not roots[1].exists()


def test_a_sandbox_that_a_cleaner_of_tmp_has_touched_is_made_again(user, image):
    root = Path(user("stage", image).stdout.strip())
    (root.parent / "ready").unlink()
    shutil.rmtree(root / "etc")
    assert user("run", "--stage", image, "cat", "/etc/os-release").stdout == "ID=testimage\n"


@pytest.mark.parametrize(
    "plant", [lambda path: path.symlink_to("/tmp"), lambda path: (path.mkdir(), path.chmod(0o777))]
)
def test_a_folder_that_somebody_else_put_there_is_refused(user, image, plant):
    planted = user.env["TMPDIR"] / f"sifman-{user.account.pw_uid}"
    plant(planted)
    assert str(planted) in user("stage", image, status=1, code="folder-not-private").stderr


def test_an_unsquashfs_without_the_offset_flag_serves(user, apptainer, image, outside):
    cases = '-version) echo "unsquashfs version 4.3";; *-offset*) exit 1;;'
    old = f'case "$*" in {cases} *) exec {apptainer.bin}/unsquashfs "$@";; esac'
    user.write(outside / "unsquashfs", f"#!/bin/sh\n{old}", 0o755)
    root = Path(user("stage", image, env={"PATH": f"{outside}:{user.env['PATH']}"}).stdout.strip())
    assert (root / "etc/os-release").read_text() == "ID=testimage\n"
    assert sorted(os.listdir(root.parent)) == ["ready", "root"]


def test_the_wait_for_another_unpacking_is_neither_silent_nor_endless(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sandbox, "LOCK_SECONDS", 0.1)
    monkeypatch.setattr(waiting, "FIRST_NOTE_SECONDS", 0)
    caplog.set_level("INFO")
    stages = private_folder(tmp_path) / "stages"
    stages.mkdir()
    with open(stages / "key.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with fails("waited-too-long", stages / "key"):
            sandbox.unpack_sandbox(tmp_path / "x.sif", offset=0, key="key", place=tmp_path, unsquashfs="unsquashfs")
    assert re.search(f"waiting .*{re.escape(str(stages / 'key'))}", caplog.text)
