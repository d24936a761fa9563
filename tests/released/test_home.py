"""A home that release 0.1.0 filled, as record.py describes. Every later version must use it as it is."""

import json
import os
import shutil
from pathlib import Path

import pytest

from sifman.base.process_id import owner_token
from tests.lab import fixed_paths
from tests.lab.modules import shell_with
from tests.lab.people import wait_for

RECORDED = Path(__file__).parent / "0.1.0"
COMMANDS = json.loads((RECORDED / "commands.json").read_text())
NAME = "nvcr.io/fixture/released:1"
BIND = ("--bind", f"{fixed_paths.TOOLS}:/bin")


@pytest.fixture
def owner(user, installed):
    """The user of that home. Git keeps neither times nor whole modes, and some keys depend on them."""
    shutil.copytree(RECORDED / "home", user.home, symlinks=True, dirs_exist_ok=True)
    for path in (user.home, *user.home.rglob("*")):
        user.own(path)
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
            os.utime(path, (fixed_paths.TIME, fixed_paths.TIME))
    return fixed_paths.at_fixed_paths(user, installed.parent.parent)


def holds(owner):
    return {path.name for path in owner.home.glob("store/holds/*")}


def test_the_settings_and_the_store_open_without_a_note(owner):
    shown = owner("config", "--json")
    values = {row["key"]: row["value"] for row in json.loads(shown.stdout)}
    assert (values["store"], values["timeout"], values["keep_env"]) == ("/mnt/home/store", 20, ["LICENCE_*"])
    assert shown.stderr + owner("verify").stderr == ""
    assert owner("run", *BIND, "train", "cat", "/which").stdout == "released"


def test_each_holder_finds_its_own_hold(owner):
    """The holder is hashed into the file's name, so with another spelling a hold would stay for ever."""
    for command in (
        ["module", "rm", "tool/1"],
        ["kernel", "rm", "one"],
        ["service", "stop", "web"],
        ["alias", "rm", "ml/production"],
        ["sync", "--release"],
    ):
        before = holds(owner)
        owner(*command)
        assert len(before - holds(owner)) == 1, command
    before = holds(owner)
    owner("links", "--for", "nextflow", "links", NAME)
    owner("hold", "--reason", "paper", NAME)
    assert holds(owner) == before


@pytest.mark.parametrize(("system", "name"), [("environment-modules", "tool/1"), ("lmod", "tool/2")])
def test_a_module_loads_and_its_seals_let_sifman_write_it_again(owner, system, name):
    use = f"{shell_with(system)}; module use ~/modules && module load {name} && tool-exec cat /which"
    assert owner.shell(use).stdout == "released"
    assert "same image" in owner("module", "refresh", name).stdout
    assert owner.shell(use).stdout == "released"


def test_the_kernel_starts_its_python(owner):
    argv = json.loads((owner.home / ".local/share/jupyter/kernels/one/kernel.json").read_text())["argv"]
    assert owner.call(*argv).stdout == "@sifman 6.29 -m ipykernel_launcher -f {connection_file}\n"


def test_the_service_is_listed(owner):
    (service,) = json.loads(owner("service", "ls", "--json").stdout)
    record = json.loads((owner.home / ".local/share/sifman/services/node1/web.json").read_text())
    assert (service["name"], service["image"], service["state"]) == ("web", NAME, "gone")
    assert (service["port"], service["pinned"]) == (record["port"], record["pinned"])


@pytest.mark.parametrize(("image", "printed"), [(NAME, "stored\n"), ("./copy.sif", "copied\n")])
def test_each_image_finds_its_pip_packages(owner, image, printed):
    assert owner("run", *BIND, image, "tool").stdout == printed


def test_no_recipe_is_built_again_and_no_archive_read_again(owner):
    for name, arguments in COMMANDS["builds"].items():
        assert f"{name} is unchanged" in owner("build", *arguments, "--name", name).stderr
    assert owner("path", "oci-archive:archive.tar").stdout.startswith("/mnt/home/store/images/")


def test_the_leases_of_the_release_are_waited_for(owner):
    """Old and new versions work in one group store."""
    owner("rm", "oci-archive:archive.tar")
    keys = {}
    for lease in COMMANDS["claims"]:
        keys.setdefault(tuple(lease["command"]), []).append(lease["key"])
    for command, leased in keys.items():
        owners = [owner.write(owner.home / "store/claims" / key / owner_token(), "{}") for key in leased]
        log = owner.home / "log"
        with open(log, "w") as output, owner.start(*owner.program, *command, stderr=output) as process:
            for count, file in enumerate(owners, 1):
                wait_for(lambda log=log, count=count: log.read_text().count("waiting for") == count)
                file.unlink()
            assert process.wait(60) == 0


@pytest.mark.xdist_group("slurm")
def test_the_saved_job_script_runs(owner, cluster):
    """The lab's nodes have no /mnt/home, so a stand-in for srun starts the script's command here."""
    owner.write(owner.home / "bin/srun", '#!/bin/sh\nshift\nexec "$@"\n', 0o755)
    owner.call("sbatch", "--test-only", "job.sh", env=cluster)
    job = {"PATH": f"/mnt/home/bin:{owner.env['PATH']}", "SLURM_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "4"}
    assert owner.call("sh", "job.sh", env=job).stdout == "4\nreleased"
