import fcntl
import os
import shutil
from pathlib import Path

import pytest

from sifman import SifmanError
from sifman.base import waiting
from sifman.base.folders import private_folder
from sifman.launch import sandbox
from tests.lab.images import file, folder
from tests.lab.people import need_root, wait_for

WHERE = ("sh", "-c", "echo $SINGULARITY_CONTAINER")


def test_a_stage_is_private_reused_and_used_only_when_asked_for(user, image):
    need_root("a usable /dev/fuse")
    root = Path(user("stage", image).stdout.strip())
    private = user.env["TMPDIR"] / f"sifman-{user.account.pw_uid}"
    assert private in root.parents
    assert private.stat().st_mode & 0o777 == 0o700
    done = user("run", "--stage", image, *WHERE)
    assert (done.stdout, done.stderr) == (f"{root}\n", "")
    assert user("run", image, *WHERE).stdout == user("path", image).stdout


def test_many_ranks_unpack_once(user, image):
    user("pull", image)
    ranks = [user.start(*user.program, "run", "--stage", image, "cat", "/etc/os-release") for _ in range(8)]
    results = [rank.communicate(timeout=120) for rank in ranks]
    assert [out for out, _ in results] == [b"ID=testimage\n"] * 8
    assert sum(b"unpacking" in err for _, err in results) == 1


def test_without_fuse_a_run_stages_by_itself(user, image):
    need_root("closing /dev/fuse")
    user.fuse_mode = "600"
    done = user("run", image, *WHERE)
    assert "/stages/" in done.stdout
    assert "because /dev/fuse is missing or closed" in done.stderr


def test_memory_is_used_only_when_asked_for(user, image):
    need_root("mounting")
    user.fuse_mode = "600"
    user.setup = 'mount -t tmpfs none "$MEMORY"'
    user.env |= dict.fromkeys(("MEMORY", "SIFMAN_STAGE_DIR"), user.folder(user.home / "memory"))
    assert "are in memory" in user("run", image, "true", status=125).stderr
    assert "/memory/" in user("run", "--stage", image, *WHERE).stdout
    job = {"SIFMAN_STAGE_DIR": None, "SLURM_TMPDIR": user.home / "memory"}
    assert user("run", image, *WHERE, env=job).stdout.startswith(str(user.env["TMPDIR"]))


def test_space_is_checked_first(user, image):
    need_root("mounting")
    user.setup = 'mount -t tmpfs -o size=1m none "$TMPDIR"'
    assert "staging the image needs" in user("stage", image, status=1).stderr


def test_clean_spares_a_stage_in_use(user, publish):
    idle, busy = publish(folder("closed", 0o555), file("closed/x")), publish()
    roots = [Path(user("stage", name).stdout.strip()) for name in (idle, busy)]
    with user.start(*user.program, "run", "--stage", busy, "sh", "-c", "touch up; read x", stdin=-1) as process:
        wait_for((user.home / "up").exists)
        assert "a container is using it" in user("stage", "--clean").stderr
        assert [root.exists() for root in roots] == [False, True]
        process.communicate(b"\n")
    user("stage", "--clean", busy)
    assert not roots[1].exists()


def test_a_stage_that_a_cleaner_of_tmp_has_touched_is_made_again(user, image):
    root = Path(user("stage", image).stdout.strip())
    (root.parent / "ready").unlink()
    shutil.rmtree(root / "etc")
    assert user("run", "--stage", image, "cat", "/etc/os-release").stdout == "ID=testimage\n"


@pytest.mark.parametrize(
    "plant", [lambda path: path.symlink_to("/tmp"), lambda path: (path.mkdir(), path.chmod(0o777))]
)
def test_a_folder_that_somebody_else_put_there_is_refused(user, image, plant):
    plant(user.env["TMPDIR"] / f"sifman-{user.account.pw_uid}")
    assert "is not a private folder of yours" in user("stage", image, status=1).stderr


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
    (stages := private_folder(tmp_path) / "stages").mkdir()
    with open(stages / "key.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(SifmanError, match="for another process of yours"):
            sandbox.unpack_sandbox(tmp_path / "x.sif", 0, "key", tmp_path, "unsquashfs")
    assert "waiting for another process of yours" in caplog.text
