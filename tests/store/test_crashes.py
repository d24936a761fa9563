"""SIGKILL before every write, and a disk that is full at every inode and every few blocks."""

import os

import pytest

import sifman as api
from sifman.base.project import require_project
from sifman.images import aliases, lock, update
from tests.images.test_web_sif import ADDRESS, Depot
from tests.lab.crashes import interrupt
from tests.lab.images import Image, file, layer, marked
from tests.lab.sessions import PULL, new_session
from tests.lab.trees import make_sif

COMMANDS = {
    "pull": "pull {new}",
    "update": "update {moved}",
    "rollback": "rollback {updated}",
    "alias set": "alias set ml/production {moved}",
    "alias rm": "alias rm ml/production",
    "import": "import ../x.sif",
    "links": "links --for nextflow links {moved}",
    "lock": "lock --update",
    "sync": "sync",
    "hold": "hold {moved}",
    "rm": "rm {moved}",
    "gc": "gc --unused-for 0",
    "verify": "verify --repair",
    "store init": "store init store --quota 1TB",
}
NEED_NO_SPACE = {"alias rm", "rm", "gc"}


@pytest.fixture
def crash(sifman, registry, front, tmp_path, monkeypatch):
    """A function that interrupts a command at each step in turn, in a group store where it has something to do."""
    start = tmp_path / "start"
    (start / "store").mkdir(parents=True)
    (start / "store").chmod(0o2770)
    monkeypatch.setenv("SIFMAN_STORE", str(start / "store"))
    monkeypatch.chdir(start)
    names = {tag: registry.push(f"test/crash:{tag}", marked(tag)) for tag in ("moved", "updated", "locked")}
    names["new"] = registry.push("test/crash:new", Image([layer(file("a")), layer(file("b"))]))
    api.pull(names["moved"])
    aliases.set_alias("ml/production", names["updated"], new_session(), PULL)
    (start / "sifman.toml").write_text(f'[images]\na = "{names["locked"]}"')
    lock.lock_images(require_project(), new_session())
    for tag in ("moved", "updated", "locked"):
        registry.push(f"test/crash:{tag}", marked(f"{tag} again"))
    update.update_tag(names["updated"], new_session(), PULL, check=False)
    make_sif(marked("imported"), tmp_path / "x.sif")

    def run(fault, command):
        if command == "verify":
            api.path(names["moved"]).chmod(0o640)
            os.truncate(api.path(names["moved"]), 9)
            next((start / "store").glob(f"images/*{marked('moved').digest[7:]}/image.sif")).chmod(0o440)
        return interrupt(sifman, fault, tmp_path, COMMANDS[command].format(**names))

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(crash, command):
    assert crash("kill", command) > 1


@pytest.mark.parametrize("fault", ["inodes", "blocks"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_at_any_step_is_named_and_stops_no_removal(crash, fault, command):
    assert (crash(fault, command) == 0) == (command in NEED_NO_SPACE)


# Commands that also write beside the store, or that take long. Of these, only a spread of the steps is tried.


@pytest.fixture
def start(tmp_path, front):
    """The folder that each try begins from. It has two SIFs, and no store yet."""
    (tmp_path / "start/sifs").mkdir(parents=True)
    for name in "ab":
        make_sif(marked(name), tmp_path / f"start/sifs/{name}.sif").chmod(0o644)
    return tmp_path / "start"


@pytest.mark.huge
@pytest.mark.parametrize(("fault", "every"), [("kill", 17), ("blocks", 3)])
@pytest.mark.parametrize("command", ["import sifs", f"pull {ADDRESS}"])
def test_a_stopped_transfer_of_sifs_is_finished_by_the_next(sifman, front, start, command, fault, every):
    Depot(front, (start / "sifs/a.sif").read_bytes())
    assert interrupt(sifman, fault, start.parent, command, "--thorough", f"--every={every}") > 0


@pytest.mark.huge
@pytest.mark.parametrize("fault", ["kill", "blocks"])
def test_a_stopped_withdrawal_is_finished_by_the_next(sifman, start, fault):
    scene = ["--first=store init store --site", "--first=import sifs/a.sif"]
    command = "site withdraw imported/a --reason faulty"
    assert interrupt(sifman, fault, start.parent, command, "--thorough", "--every=2", *scene) > 0


@pytest.mark.huge
def test_a_killed_shim_leaves_no_draft_on_the_path(sifman, start):
    assert interrupt(sifman, "kill", start.parent, "shim bin", "--thorough", "--every=3") > 0


@pytest.fixture
def dockerfile(sifman, start, image):
    """Puts the folder `app` into the start. Its RUN gives another result each time."""
    sifman.env["SIFMAN_SHARED_MOUNT"] = "false"
    sifman.write(start / "app/data", "data")
    run = "cat /proc/sys/kernel/random/uuid > /first"
    sifman.write(start / "app/Dockerfile", f"FROM {image}\nCOPY data /data\nRUN {run}\nRUN cp /first /second\n")


@pytest.mark.huge
@pytest.mark.usefixtures("dockerfile")
@pytest.mark.parametrize(("fault", "every"), [("kill", 190), ("blocks", 25)])
def test_a_stopped_build_is_finished_by_the_next(sifman, start, image, fault, every):
    sifman.env["SIFMAN_STAGE_DIR"] = start.parent / "disk/scratch"
    options = ["--thorough", f"--every={every}", f"--first=pull {image}"]
    assert interrupt(sifman, fault, start.parent, "build app", *options) > 0


@pytest.mark.huge
@pytest.mark.usefixtures("dockerfile")
def test_two_builds_at_once_never_mix_their_steps(sifman, start):
    results = sifman.at_once(["build", "app"], ["build", "app", "--name", "other"], cwd=start)
    assert [status for status, _ in results] == [0, 0], results
    sifman.write(start / "app/Dockerfile", (start / "app/Dockerfile").read_text() + "RUN touch /third\n")
    assert sifman("build", "app", "--name", "later", cwd=start).stderr.count("(cached)") == 3
    for name in ("app", "other", "later"):
        sifman("run", name, "cmp", "/first", "/second")


@pytest.mark.huge
def test_a_killed_link_never_shuts_out_the_originals_readers(sifman, start):
    options = ["--thorough", "--every=3", "--first=import sifs/b.sif"]
    assert interrupt(sifman, "kill", start.parent, "import --link sifs/a.sif", *options) > 0
