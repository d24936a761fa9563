"""An environment in its checkout: editable code, the folder for editors, and what a name may set off."""

import json

import pytest

from tests.lab.people import need_root
from tests.lab.projects import PACKAGE, both_tools


@both_tools
@pytest.mark.huge
def test_the_project_and_other_folders_are_editable(project):
    project.make_package("before")
    library = project.folder.parent / "our library"
    project.person.write(library / "pyproject.toml", PACKAGE.replace("demo", "numpy").replace("[]", '["tiny"]'))
    project.person.write(library / "numpy/__init__.py", "VERSION = 'ours'")
    project("add", "-e", "../our library")
    project.write("demo/__init__.py", "def main(): print('after')")
    below = project.person.folder(project.folder / "docs/1")
    assert project("run", "default", "demo", cwd=below).stdout == "after\n"
    assert project.versions("numpy", "tiny") == ["ours", "1"]

    project.person.write(
        library / "pyproject.toml", PACKAGE.replace("demo", "numpy").replace("[]", '["metrics"]').replace('"1"', '"2"')
    )
    assert project.versions("metrics") == ["1"]
    project("remove", "numpy")
    assert "numpy" not in project.read("pyproject.toml")
    assert project.versions("numpy") == ["1.26"]


@both_tools
@pytest.mark.huge
def test_a_project_with_only_a_setup_py_works(project):
    old = project.clone(project.person)
    for name in ("sifman.toml", "pyproject.toml"):
        (old.folder / name).unlink()
    old.write(
        "setup.py", "import setuptools; setuptools.setup(name='old', py_modules=['old'], install_requires=['tiny'])"
    )
    old.write("old.py", "VERSION = 'old'")
    old("init", "--from", project.read("sifman.toml").split('"')[1])
    code = "import old, tiny; print(old.VERSION)"
    assert old("run", f"{old.folder}/sifman.toml", "python", "-c", code, cwd=old.person.home).stdout == "old\n"


@pytest.mark.huge
def test_reinstall_finds_a_new_top_level_package(project):
    project.make_package("hello")
    project.write("pyproject.toml", PACKAGE + '[tool.setuptools.packages.find]\ninclude = ["demo", "later"]\n')
    project("sync")
    project.write("later/__init__.py", "VERSION = 'new'")
    show = ["run", ".", "python", "-I", "-c", "import later; print(later.VERSION)"]
    assert "No module named 'later'" in project(*show, status=1).stderr
    project("sync", "--reinstall")
    assert project(*show).stdout == "new\n"


@pytest.mark.huge
def test_a_further_environment_has_its_own_list(project, base):
    project.write("tools.txt", "tiny\n")
    project("init", "--from", base, "--name", "tools", "--packages", "tools.txt")
    project("add", "--environment", "tools", "metrics")
    assert "metrics" in project.read("tools.txt")
    assert "metrics" not in project.read("pyproject.toml")
    assert project.versions("tiny", "metrics", image="tools") == ["1", "1"]
    project("remove", "--environment", "tools", "metrics")
    assert project.read("tools.txt") == "tiny\n"


@pytest.mark.huge
def test_only_the_chosen_extras_and_groups_are_installed(project):
    lists = '[project.optional-dependencies]\nsmall = ["tiny"]\nbig = ["lightning"]\n'
    lists += '[dependency-groups]\ndev = ["metrics"]\n'
    project.write("pyproject.toml", project.read("pyproject.toml") + lists)
    project.declare('extras = ["small"]', 'groups = ["dev"]')
    assert project.versions("tiny", "metrics") == ["1", "1"]
    assert json.loads(project("info", ".", "--json").stdout)["added_packages"] == ["metrics==1", "tiny==1"]


@pytest.mark.huge
def test_the_folder_looks_like_any_environment_and_follows_the_project(project):
    project.make_package("hello")
    project("add", "lightning")
    folder, person = project.folder / ".sifman/default", project.person
    assert project("sync").stdout == f"{folder}\n"
    script = 'before=$PATH; . "$0"; demo; fabric; python -c "import metrics"; deactivate; test "$PATH" = "$before"'
    assert person.call("sh", "-ec", script, folder / "bin/activate").stdout == "hello\nlightning 1\n"
    status = person.call("sh", "-c", "git init -q && git status --short", cwd=project.folder).stdout
    assert ".sifman" not in status

    project.write("pyproject.toml", project.read("pyproject.toml").replace("lightning", "tiny"))
    person.call(folder / "bin/python", "-c", "import tiny")
    assert not (folder / "bin/fabric").exists()


@pytest.mark.huge
def test_pip_in_an_environment_points_to_add_and_sees_no_other_packages(project, base, index):
    project.person("run", base, "python", "-m", "pip", "install", "tiny")
    project("add", "metrics")
    for pip in (["pip"], ["python", "-m", "pip"]):
        assert "sifman add" in project("run", ".", *pip, "install", "tiny", status=1).stderr
    listed = project("run", ".", "pip", "list", "--format=freeze").stdout.split()
    assert {"metrics==1", "numpy==1.26", "tiny==1"} & set(listed) == {"metrics==1", "numpy==1.26"}


@pytest.mark.huge
def test_only_an_environments_name_builds_or_applies_anything(project, base, front, index):
    project.write("data/input", "read")
    project.declare('env = { SEED = "$(id)" }', 'binds = ["data:/data:ro"]')
    project.declare("[environments.ubuntu]", f'base = "{base}"', 'env = { SEED = "theirs" }')
    project.declare("[environments.broken]", "apt = 1")
    show = ["sh", "-c", "echo $SEED; cat /data/input; true"]
    assert project("run", base, *show).stdout == "\n"
    assert "means the image" in project("run", "ubuntu", "true", status=125).stderr
    assert not (project.folder / "sifman.lock").exists()

    assert project("run", ".", *show).stdout == "$(id)\nread"
    assert project("run", "--env", "SEED=mine", ".", *show).stdout == "mine\nread"
    project("sync", "ubuntu")
    assert project("run", "ubuntu", *show).stdout == "theirs\n"
    assert "[environments.broken]" in project("run", "broken", "true", status=125, code="invalid-project").stderr


def test_a_projects_variable_cannot_widen_the_jobs_gpus(project):
    project.declare('env = { CUDA_VISIBLE_DEVICES = "0,1" }')
    in_job = {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0"}
    assert "CUDA_VISIBLE_DEVICES" in project("run", ".", "true", env=in_job, status=125).stderr


@pytest.mark.huge
def test_of_many_ranks_one_builds(project):
    project.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["lightning"]')
    results = project.person.at_once(*[["run", ".", "fabric"]] * 4, cwd=project.folder)
    assert [status for status, _ in results] == [0] * 4
    assert sum("syncing the environment" in said for _, said in results) == 1


@pytest.mark.huge
def test_adds_at_the_same_time_all_count(project):
    results = project.person.at_once(["add", "tiny"], ["add", "metrics"], cwd=project.folder)
    assert [status for status, _ in results] == [0, 0]
    assert project.versions("tiny", "metrics") == ["1", "1"]


@pytest.mark.parametrize("package", ["nothing", "broken"])
@pytest.mark.huge
def test_a_failed_add_changes_nothing(project, index, package):
    index.add_source("broken", "1", preamble="raise SystemExit('no compiler')")
    project("add", "tiny")
    before = project.files()
    message = project("add", "metrics", package, status=1).stderr
    assert package in message
    assert project.files() == before
    assert project("run", ".", "python", "-c", "import tiny").stderr == ""


@pytest.mark.huge
def test_a_colleague_runs_a_checkout_that_only_its_owner_can_write(project, people, equip):
    need_root("a second account")
    project.make_package("hello")
    project("add", "lightning")
    colleague = equip(people("sifman2"))
    assert colleague("run", ".", "sh", "-c", "demo; fabric", cwd=project.folder).stdout == "hello\nlightning 1\n"


def test_check_finds_a_base_that_is_one_of_the_projects_images(project, base):
    project.write("sifman.toml", f'[images]\nvendor = "{base}"\n[environments.default]\nbase = "vendor"\n')
    node = ["--driver", "470.57.02", "--gpu", "GeForce RTX 3090", "--json"]
    checked = project("check", ".", *node, status=1)
    assert checked.stdout == project("check", base, *node, status=1).stdout


@pytest.mark.huge
def test_check_and_info_download_and_build_nothing(project):
    node = ["--driver", "470.57.02", "--gpu", "GeForce RTX 3090", "--json"]
    assert json.loads(project("check", ".", *node, status=1).stdout)["verdict"] == "fail"
    assert "try: sifman sync" in project("info", ".", status=1, code="not-synced").stderr
    assert json.loads(project("ls", "--json").stdout) == []
    project("add", "lightning")
    assert json.loads(project("check", ".", *node, status=1).stdout)["verdict"] == "fail"
    details = json.loads(project("info", ".", "--json").stdout)
    assert (details["added_packages"], details["cuda"]) == (["lightning==1", "metrics==1"], "12.2")


@pytest.mark.huge
def test_the_python_api_syncs_first(project, installed):
    project.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["lightning"]')
    code = (
        "import sifman; sifman.run('.', ['fabric']); sifman.pull('.', output='x.sif'); sifman.run('x.sif', ['fabric'])"
    )
    assert (
        project.person.call(installed.with_name("python"), "-c", code, cwd=project.folder).stdout == "lightning 1\n" * 2
    )


def test_a_misspelt_name_gets_the_nearest(sifman, image, front, home):
    sifman.write(home / "sifman.toml", f'[environments.training]\nbase = "{image}"')
    sifman("alias", "set", "production", image)
    assert "try: training, if" in sifman("run", "trainig", "true", status=125).stderr
    assert "try: training, if" in sifman("check", "trainig", status=1).stderr
    assert "try: production, if" in sifman("info", "producton", status=1).stderr


def test_a_script_may_activate_the_environment_that_it_runs_in(project):
    project("add", "lightning")
    script = ". .sifman/default/bin/activate; timeout 20 fabric"
    assert project("run", ".", "sh", "-c", script).stdout == "lightning 1\n"
