"""A project's own files under kills, full disks, other commands and the user's editor.

Most of these projects end with no packages, on a base without Python, so that no try has to start a container.
"""

import errno
import os
from dataclasses import replace
from pathlib import Path

import pytest

from sifman.base.project import require_project
from sifman.environments import sync
from sifman.environments.editables import _move_into_place
from sifman.environments.editing import init_environment, remove_packages
from sifman.environments.sync import SyncOptions, sync_if_out_of_date
from tests.lab.crashes import interrupt
from tests.lab.errors import fails
from tests.lab.images import marked
from tests.lab.projects import Checkout, both_tools
from tests.lab.sessions import PULL, new_session

OPTIONS = SyncOptions(pull=PULL, echo=print)


@pytest.fixture
def plain_base(registry):
    return registry.push("test/plain:1", marked("plain"))


@pytest.fixture
def start(tmp_path, front):
    """The folder that each try begins from."""
    (tmp_path / "start").mkdir()
    return tmp_path / "start"


@pytest.fixture
def spec(plain_base):
    """An environment in the working directory, whose list has one package."""
    Path("requirements.txt").write_text("tiny\n")
    return init_environment(plain_base, new_session(), name="default", packages=None)


@pytest.mark.huge
@pytest.mark.parametrize("fault", ["kill", "inodes", "blocks"])
def test_init_writes_each_file_whole_or_not_at_all(sifman, start, plain_base, fault):
    (start / "setup.py").write_text("import setuptools")
    assert interrupt(sifman, fault, start.parent, f"init --from {plain_base}", "--thorough", "--then", "ls") > 1


@pytest.mark.huge
@pytest.mark.parametrize(("fault", "every"), [("kill", 7), ("inodes", 2), ("blocks", 1)])
def test_a_stopped_remove_is_finished_by_the_next(sifman, start, plain_base, fault, every):
    (start / "requirements.txt").write_text("tiny\n")
    (start / "none.txt").touch()
    scene = [f"init --from {plain_base} --name same --packages none.txt", "sync", f"init --from {plain_base}"]
    options = ["--thorough", f"--every={every}", "--then=sync --locked", *(f"--first={line}" for line in scene)]
    assert interrupt(sifman, fault, start.parent, "remove tiny", *options) > 1


def test_what_the_user_saves_during_a_sync_is_kept(spec):
    def save_in_editor(*_):
        spec.packages.write_text("tiny\n# an hour's work\n")

    with fails("file-changed", "requirements.txt"):
        remove_packages(spec, ["tiny"], new_session(), replace(OPTIONS, pull=replace(PULL, on_manifest=save_in_editor)))
    assert not require_project().lock_file.exists()
    remove_packages(spec, ["tiny"], new_session(), OPTIONS)
    assert spec.packages.read_text() == "# an hour's work\n"


def test_a_lock_that_finds_no_room_leaves_the_list_as_it_was(spec, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("sifman.base.project.write_json", refuse)
    with fails("no-space", "sifman.lock"):
        remove_packages(spec, ["tiny"], new_session(), OPTIONS)
    assert spec.packages.read_text() == "tiny\n"
    assert not list(spec.root.glob(".sifman-*"))


def test_the_next_start_finishes_a_sync_that_was_killed_before_its_commands(spec):
    spec.packages.write_text("")
    if not (child := os.fork()):
        try:
            sync.write_commands = lambda *_: os._exit(9)
            sync_if_out_of_date(spec, new_session(), OPTIONS)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    sync_if_out_of_date(spec, new_session(), OPTIONS)
    assert Path(".sifman/default/bin/activate").exists()


@pytest.mark.parametrize("failing", ["shutil.copyfile", "pathlib.Path.rename"])
def test_a_reinstall_on_a_full_disk_keeps_the_old_editable_packages(tmp_path, monkeypatch, failing):
    installed, target = tmp_path / "installed", tmp_path / "environment/editable"
    for folder in (installed, target):
        folder.mkdir(parents=True)
        (folder / "demo.pth").write_text(folder.name)

    def refuse_the_new_files(source, destination, **_):
        if "installed" in [path.read_text() for path in (Path(source), Path(source, "demo.pth")) if path.is_file()]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.rename(source, destination)

    monkeypatch.setattr(failing, refuse_the_new_files)
    with pytest.raises(OSError, match="No space") as raised:
        _move_into_place(installed, target)
    assert raised.value.errno == errno.ENOSPC
    assert (os.listdir(target.parent), (target / "demo.pth").read_text()) == (["editable"], "editable")


@pytest.fixture
def checkout(sifman, equip, base):
    """Like `project`, but for the account that runs the tests, which needs no installed wheel."""
    sifman.env["SIFMAN_SHARED_MOUNT"] = "false"
    made = Checkout(equip(sifman), sifman.folder(sifman.home / "project"))
    made("init", "--from", base)
    return made


@both_tools
@pytest.mark.huge
def test_an_installers_full_disk_has_its_own_code_and_names_the_folder(checkout, index, tmp_path):
    index.add("large", "1", files={"large/weights": os.urandom(1 << 20).hex()})
    small = checkout.person.folder(tmp_path / "small")
    mounted = ["sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', small]
    checkout.person.program = ["unshare", "--map-root-user", "--mount", *mounted, *checkout.person.program]
    before = checkout.files()
    said = checkout("add", "large", env={"SIFMAN_STAGE_DIR": small}, status=1, code="no-space").stderr
    assert f"No space left on device; it writes to {small}" in said
    assert checkout.files() == before


@pytest.mark.huge
def test_add_sync_and_gc_at_once_end_with_the_package(checkout):
    checkout("sync")
    commands = (["sync"], ["add", "tiny"], ["gc", "--unused-for", "0"], ["lock"])
    results = checkout.person.at_once(*commands, cwd=checkout.folder)
    assert [status for status, _ in results] == [0] * len(commands), results
    checkout("gc", "--unused-for", "0", "--force")
    assert checkout("run", "--locked", ".", "python", "-c", "import tiny").stderr == ""
