"""An environment in jobs, modules, kernels and services."""

import json
from pathlib import Path

import pytest

from tests.lab.driver import stand_in_driver
from tests.lab.images import digest
from tests.lab.job_logs import header, printed
from tests.lab.packages import TENSORFLOW
from tests.lab.people import wait_for

SHOW = ["python", "-c", "import os, tiny; print(tiny.VERSION, os.environ.get('SEED'))"]


def holds(project):
    return sorted(hold.split()[0] for image in json.loads(project("ls", "--json").stdout) for hold in image["holds"])


@pytest.mark.xdist_group("slurm")
@pytest.mark.huge
def test_a_queued_job_keeps_its_packages_and_holds_them(project, cluster, index):
    person = project.person
    person.env |= cluster
    project.make_package("hello")
    project.declare("env = { SEED = 1 }")
    project("add", "tiny")
    job, log = project(
        "submit", "--set", "hold", "--gpus", "1", "--tasks", "2", ".", "sh", "-c", 'demo; "$@"', "sh", *SHOW
    ).stdout.splitlines()
    lock = digest(project.read("sifman.lock").encode())

    index.add("tiny", "2")
    project.write("sifman.toml", project.read("sifman.toml").replace("SEED = 1", "SEED = 2"))
    project.write("pyproject.toml", project.read("pyproject.toml").replace('demo = "', 'renamed = "'))
    project("add", "tiny>=2")
    project("gc", "--unused-for", "0", "--force")
    assert holds(project) == ["environment", "environment", "job", "job"]
    person.call("scontrol", "release", job)
    wait_for(lambda: not person.call("squeue", "-h").stdout)
    assert sorted(printed(log).splitlines()) == ["1 1", "1 1", "hello", "hello"]
    record = json.loads(project("jobs", job, "--json").stdout)
    assert header(log)["lock"] == record["lock"] == lock
    log = person.shell(record["repeat"].replace("--set=hold", "--wait")).stdout.splitlines()[1]
    assert sorted(printed(log).splitlines()) == ["1 1", "1 1", "hello", "hello"]
    assert holds(project) == ["environment", "environment"]


@pytest.mark.xdist_group("htcondor")
@pytest.mark.huge
def test_htcondor_gets_one_sif_with_everything(project, pool):
    variables, commands = pool
    project.person.env |= {**variables, "PATH": f"{commands}:{project.person.env['PATH']}"}
    project.make_package("hello")
    project.declare("env = { SEED = 1 }")
    project("add", "tiny")
    submit = ["submit", "--scheduler", "htcondor"]
    done = project(*submit, "--wait", ".", "sh", "-c", 'demo; "$@"', "sh", *SHOW)
    assert Path(done.stdout.split("\n")[1]).read_text() == "hello\n1 1\n"
    said = header(done.stdout.split("\n")[1].removesuffix(".out") + ".err")
    assert said["lock"] == digest(project.read("sifman.lock").encode())
    assert said["digest"] == json.loads(project("info", ".", "--json").stdout)["digest"]
    assert "into one SIF" not in project(*submit, "--dry-run", ".", "true").stderr
    project.write("demo/__init__.py", "")
    assert "into one SIF" in project(*submit, "--dry-run", ".", "true").stderr


@pytest.mark.parametrize("scheduler", ["slurm", "htcondor"])
def test_a_locked_submission_leaves_the_lock_file_alone(project, scheduler):
    project("lock")
    project.write("pyproject.toml", project.read("pyproject.toml").replace("[]", '["tiny"]'))
    before = project.files()
    submit = ["submit", "--scheduler", scheduler, "--dry-run", "--locked", ".", "true"]
    project(*submit, status=1, code="lock-out-of-date")
    assert project.files() == before


@pytest.mark.huge
def test_a_project_does_not_take_over_the_kernel_or_module_of_its_namesake(project, index):
    index.add("ipykernel", "6.29", files={"ipykernel.py": "__version__ = '6.29'"})
    project("add", "ipykernel")
    namesake = project.clone(project.person, "elsewhere/my project")
    for verb in ("kernel", "module"):
        for _ in range(2):
            project(verb, "add", ".")
        assert str(project.folder) in namesake(verb, "add", ".", status=1, code="ambiguous-name").stderr


@pytest.mark.huge
def test_a_kernel_follows_the_project_and_a_module_stays_until_it_is_refreshed(project, index):
    person, modules = project.person, project.person.home / "modules"
    project.make_package("hello")
    project.declare("env = { SEED = 1 }")
    assert "try: sifman add ipykernel" in project("kernel", "add", ".", status=1, code="missing-in-image").stderr
    index.add("ipykernel", "6.29", files={"ipykernel.py": "__version__ = '6.29'"})
    project("add", "tiny", "ipykernel")
    kernel = Path(project("kernel", "add", ".").stdout.strip(), "start")
    project("module", "add", ".", "--dir", modules)
    wrappers = modules / ".sifman/my-project@env/bin"

    index.add("tiny", "2")
    project.write("sifman.toml", project.read("sifman.toml").replace("SEED = 1", "SEED = 2"))
    project.write("pyproject.toml", project.read("pyproject.toml").replace("tiny", "tiny>=2"))
    assert person.call(kernel, *SHOW[1:]).stdout == "2 2\n"
    project("gc", "--unused-for", "0", "--force")
    person("module", "refresh", "--keep-image")
    assert person.call(wrappers / "python", *SHOW[1:]).stdout == "1 1\n"

    project.write("sifman.toml", project.read("sifman.toml").replace("SEED = 2", "SEED = 3"))
    person("module", "refresh")
    assert person.call(wrappers / "python", *SHOW[1:]).stdout == "2 3\n"
    assert person.call(wrappers / "demo").stdout == "hello\n"


@pytest.mark.huge
def test_a_service_and_a_shell_have_the_environment(project):
    project.make_package("hello")
    project.declare("env = { SEED = 1 }")
    project("add", "tiny")
    assert project("shell", ".", input=b"demo\n").stdout == "hello\n"
    project("service", "start", "web", ".")
    try:
        assert project.person("service", "exec", "web", "sh", "-c", 'demo; "$@"', "sh", *SHOW).stdout == "hello\n1 1\n"
    finally:
        project("service", "stop", "web")


@pytest.mark.huge
def test_the_device_query_sees_the_environments_framework(project, index, outside):
    index.add("tensorflow", "1", files={"tensorflow.py": TENSORFLOW})
    project("add", "tensorflow")
    stand_in_driver(outside / "driver")
    project.person.env["PATH"] = f"{outside}/driver/bin:{project.person.env['PATH']}"
    frameworks = json.loads(project("gpus", ".", "--json", status=1).stdout)["frameworks"]
    assert {"name": "TensorFlow", "version": "stand-in", "gpus": 2} in frameworks
