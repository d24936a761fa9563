"""The one file that holds an environment's packages, and the one SIF that can be made of it."""

import hashlib
import json
from pathlib import Path

import pytest

from sifman.sif.assembly import read_parts
from tests.lab import software
from tests.lab.images import Image, file
from tests.lab.people import need_root
from tests.lab.projects import VENDORS_TORCH, vendor_layers

SHOW_BYTECODE = "import os, metrics; print(os.path.exists(metrics.__cached__), os.access(metrics.__file__, os.W_OK))"


def layer_of(project):
    return Path(json.loads(project("info", ".", "--json").stdout)["path"])


def test_an_environment_runs_with_every_runtime(anyone, project):
    project.make_package("hello")
    project("add", "lightning", env={"UV_LINK_MODE": "symlink"})
    for _ in range(2):  # the launcher repeats the first start
        assert project("run", ".", "sh", "-c", "demo; fabric").stdout == "hello\nlightning 1\n"
    assert project("run", ".", "python", "-c", SHOW_BYTECODE).stdout == "True False\n"


@pytest.mark.parametrize("how", [["--stage"], ["--clean-env"], ["--runtime-arg=--contain"]], ids=str)
@pytest.mark.huge
def test_the_packages_are_there_however_the_base_is_mounted(project, how):
    project("add", "lightning")
    assert project("run", *how, ".", "fabric").stdout == "lightning 1\n"
    assert project("run", ".", "fabric", env={"SIFMAN_SHARED_MOUNT": "false"}).stdout == "lightning 1\n"


@pytest.mark.huge
def test_the_kernel_mounts_the_packages_for_root(sifman, equip, base, runtime):
    need_root("a mount by the kernel")
    equip(sifman).env["PATH"] = f"{runtime.bin}:/usr/bin:/bin"
    sifman("init", "--from", base)
    sifman("add", "lightning")
    assert sifman("run", ".", "fabric").stdout == "lightning 1\n"


@pytest.mark.huge
def test_the_store_gets_a_few_files_and_an_add_installs_only_what_is_new(project, index):
    index.add("many", "1", files={f"many/m{number}.py": "" for number in range(300)})
    project("add", "many")
    store = project.person.home / ".local/share/sifman"
    assert len([path for path in project.person.home.rglob("*") if path.is_file()]) < 45
    first, base = layer_of(project), max(store.glob("images/*/image.sif"), key=lambda path: path.stat().st_size)
    assert first.stat().st_size < 200_000 < base.stat().st_size

    assert "installing tiny 1\n" in project("add", "tiny").stderr
    old, new = (read_parts(path).segments for path in (first, layer_of(project)))
    assert old[0].sums == new[0].sums
    project("remove", "tiny")
    assert layer_of(project) == first


@pytest.mark.huge
def test_damage_in_an_earlier_layer_does_not_spread(project, index):
    noise = "".join(hashlib.sha256(b"%d" % number).hexdigest() for number in range(9000))
    index.add("noise", "1", files={"noise.py": f"VERSION = '{noise}'[:4]"})
    project("add", "noise")
    path = layer_of(project)
    path.chmod(0o644)
    with open(path, "r+b") as data:
        data.seek(read_parts(path).segments[0].offset + 100_000)
        data.write(b"damage")
    assert "nothing is taken from it" in project("add", "tiny").stderr
    assert project.versions("noise") == [noise[:4]]


@pytest.mark.huge
def test_equal_locks_share_one_file_and_each_checkout_runs_its_own_code(project, people, equip, index):
    need_root("a second account")
    colleague, shared = equip(people("sifman2")), project.person.home.parent / "group" / "store"
    project.person.folder(shared.parent)
    project("store", "init", shared, "--group", "sifmanlab")
    for person in (project.person, colleague):
        person.env["SIFMAN_STORE"], person.umask = shared, 0o077
    project.make_package("mine")
    project("add", "lightning")
    clone = project.clone(colleague)
    clone.write("demo/__init__.py", "def main(): print('theirs')")
    index.requests.clear()
    assert [checkout("run", ".", "demo").stdout for checkout in (clone, project)] == ["theirs\n", "mine\n"]
    assert layer_of(clone) == layer_of(project)
    assert not [path for path in index.requests if "lightning" in path]

    index.login = "me:secret"
    equip(colleague)
    clone("add", "tiny")
    assert colleague.home in layer_of(clone).parents
    assert layer_of(clone).stat().st_mode & 0o077 == 0


@pytest.mark.huge
def test_an_exported_environment_runs_without_sifman_and_without_its_checkout(project, apptainer, registry):
    project.make_package("first")
    project.declare("env = { SEED = 7 }")
    project("add", "lightning")
    whole, person = project.person.home / "whole.sif", project.person
    project("pull", "-o", whole, ".")
    project.write("demo/__init__.py", "def main(): print('second')")
    script = ["sh", "-c", "demo; fabric; echo $SEED"]
    assert person.call("apptainer", "-q", "exec", "--contain", whole, *script).stdout == "first\nlightning 1\n7\n"
    assert len(json.loads(project("ls", "--json").stdout)) == 2
    assert not (project.folder / "build").exists()

    pushed = project("push", ".", f"oras://{registry.host}/test/project:1").stdout.strip()
    assert person("run", pushed, *script).stdout == "second\nlightning 1\n7\n"

    on_top = project.clone(person)
    on_top.write("sifman.toml", f'[environments.default]\nbase = "{pushed}"\npackages = "requirements.txt"')
    on_top.write("requirements.txt", "lightning\ntiny\n")
    assert on_top.versions("tiny", "lightning", "torch") == ["1", "1", VENDORS_TORCH]
    assert [package["name"] for package in on_top.locked()["packages"]] == ["tiny"]


@pytest.mark.parametrize(
    "command",
    [["path", "."], ["alias", "set", "a", "."], ["build", "--from", ".", "--pip", "x", "--name", "a"]],
    ids=str,
)
@pytest.mark.huge
def test_what_needs_one_sif_says_how_to_get_one(project, command):
    project("sync")
    assert "pull -o" in project(*command, status=1, code="not-a-sif").stderr


@pytest.mark.huge
def test_a_hold_by_hand_covers_both_files(project):
    def count_holds():
        return [len(image["holds"]) for image in json.loads(project("ls", "--json").stdout)]

    project("hold", "--reason", "a paper", ".")
    assert count_holds() == [2, 2]
    project("hold", "--release", ".")
    assert count_holds() == [0, 0]


@pytest.mark.huge
def test_apt_makes_a_derived_base_once(project, registry, apt_repository):
    image = Image(
        [software.apt(), *vendor_layers(file("etc/apt/sources.list", apt_repository))], {"Env": software.PYTHON_ENV}
    )
    project.write("sifman.toml", f'[environments.default]\nbase = "{registry.push("test/apt:1", image)}"\n')
    project.declare('packages = "pyproject.toml"', 'apt = ["greet"]')
    assert "Setting up greet" in project("add", "tiny").stderr
    assert "greet" not in project("add", "lightning").stderr
    project("gc", "--unused-for", "0", "--force")
    assert project("run", ".", "sh", "-c", "greet; fabric").stdout == "from apt\nlightning 1\n"


@pytest.mark.huge
def test_a_base_that_has_left_the_site_is_kept_for_its_layer(project, base):
    site = project.person.home / "site"
    project("store", "init", site, "--site")
    project("pull", base, env={"SIFMAN_STORE": site})
    project("add", "lightning", env={"SIFMAN_SITE_STORES": site})
    project("run", ".", "fabric", env={"SIFMAN_SHARED_MOUNT": "false"})
    assert json.loads(project("gc", "--unused-for", "0", "--force", "--json").stdout)["removed"] == []
    assert project("run", ".", "fabric", env={"SIFMAN_OFFLINE": "1"}).stdout == "lightning 1\n"
