"""What a kill leaves of the files and folders that sifman writes outside a store."""

import os
import subprocess

import pytest

from sifman.base.files import DRAFT_PREFIX, make_public_parents, write_json
from sifman.base.process_id import owner_token
from sifman.cluster import generated


def test_a_writer_removes_the_drafts_of_the_dead_and_nothing_else(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    with subprocess.Popen(["true"]) as ended:
        dead_file, dead_folder, dead_link = (owner_token(DRAFT_PREFIX, pid=ended.pid) for _ in range(3))
        no_draft = owner_token(pid=ended.pid)
    from_another_node = f"{DRAFT_PREFIX}{'0' * 12}-{ended.pid}-1-{'0' * 12}"
    kept = {owner_token(DRAFT_PREFIX), from_another_node, no_draft, ".sifman-notes"}
    for name in (dead_file, *kept):
        (folder / name).touch()
    (folder / dead_folder / "inner").mkdir(parents=True)
    (folder / dead_link).symlink_to(folder)
    write_json(folder / "new.json", {})
    assert set(os.listdir(folder)) == {*kept, "new.json"}


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o755), (0o002, 0o775)])
def test_public_folders_are_never_closed_even_for_a_moment(tmp_path, monkeypatch, umask, mode):
    monkeypatch.setattr("pathlib.Path.chmod", lambda *_: pytest.fail("a kill could come before this chmod"))
    earlier = os.umask(umask)
    try:
        make_public_parents(tmp_path / "sw/all/modules")
        generated.make_folders(tmp_path / "sw", tmp_path / "sw/tool")
    finally:
        os.umask(earlier)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("sw", "sw/all", "sw/tool")] == [mode] * 3
