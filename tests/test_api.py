"""The public functions that start programs, build images and submit jobs, called from an ordinary user's script."""

import json
import shlex
from pathlib import Path

import pytest

import sifman as api
from tests.container.test_check import release
from tests.lab.errors import fails
from tests.lab.people import wait_for

PRELUDE = "import json, pathlib, subprocess, sys, sifman\nimage = sys.argv[1]\n"


def script(user, image, code):
    """Run Python with the installed sifman, and return what the code has left in `result`."""
    python = user.program[0].with_name("python")
    return json.loads(user.call(python, "-c", f"{PRELUDE}{code}\nprint(json.dumps(result))", image).stdout)


def test_run_takes_an_image_a_folder_streams_and_python_values(user, image, outside):
    user.write(outside / "input", "bound ")
    user.write(user.home / "sub/input", "in cwd ")
    code = f"""
with open("log", "w") as log:
    done = sifman.run(
        sifman.pull(image),
        ["sh", "-c", 'cat /data/input input -; echo $SEED $OUT $0 >&2; touch /data/new 2>&-', 0.5],
        binds={{pathlib.Path("{outside}"): "/data:ro"}}, env={{"SEED": 1, "OUT": pathlib.Path("o")}}, cwd="sub",
        input="piped ", text=True, stdout=log, stderr=subprocess.STDOUT, check=True,
    )
result = [done.returncode, done.stdout]
"""
    assert script(user, image, code) == [1, None]
    assert (user.home / "log").read_text() == "bound in cwd piped 1 o 0.5\n"


@pytest.mark.huge
def test_a_timeout_ends_all_that_the_program_has_started(user, image):
    code = """
sifman.run(image, ["true"])
try:
    sifman.run(image, ["sh", "-c", "sleep 300 & echo $!; wait"], timeout=4, capture_output=True)
except subprocess.TimeoutExpired as error:
    result = int(error.stdout)
"""
    status = Path(f"/proc/{script(user, image, code)}/status")
    wait_for(lambda: not status.exists() or "zombie" in status.read_text(), seconds=10)


@pytest.mark.parametrize(
    ("arguments", "error", "fact"),
    [
        ({"env": {"SEED": None}}, TypeError, "SEED"),
        ({"binds": "/data"}, TypeError, "binds"),
        ({"binds": {"/tmp": "relative"}}, api.SifmanError, "absolute"),
        ({"cwd": "a\0b"}, api.SifmanError, "NUL"),
        ({"capture_output": True, "stdout": 1}, ValueError, "capture_output"),
    ],
)
def test_a_wrong_argument_of_run_is_named_before_anything_is_pulled(arguments, error, fact):
    with pytest.raises(error, match=fact):
        api.run("no/such:image", ["true"], **arguments)


def test_build_returns_an_image_that_runs(user, image):
    run = "RUN --mount=type=secret,id=a --mount=type=secret,id=b cat /run/secrets/* >> /a; echo $N >> /a; echo said"
    user.write(user.home / "docker/Dockerfile", f"FROM {image} AS app\nARG N\nCOPY a /\n{run}\nFROM scratch\n")
    user.write(user.home / "a", "copied ")
    code = """
options = {"target": "app", "secrets": {"a": pathlib.Path("a"), "b": b"value "}, "network": False, "output": "m.sif"}
built = sifman.build(pathlib.Path("docker/Dockerfile"), name="mine", build_args={"N": 3}, context=".", **options)
runs = [sifman.run(it, ["cat", "/a"], capture_output=True, text=True) for it in (built, "m.sif")]
result = [built.name, *(done.stdout for done in runs)]
"""
    assert script(user, image, code) == ["mine", *["copied copied value 3\n"] * 2]
    with fails("missing-option"):
        api.build(base=image)


def test_check_image_answers_as_the_command_does(sifman, front):
    name = front.push("nvcr.io/api/pytorch:24.10-py3", release("24.10"))
    for driver, level in (("580.95.05", "ok"), ("418.40.04", "fail")):
        verdict = api.check_image(name, driver=driver, gpu="A100")
        shown = sifman("check", "--json", name, "--driver", driver, "--gpu", "A100", status=int(level == "fail"))
        assert json.loads(shown.stdout) == {"verdict": level, "reasons": list(verdict.reasons), "basis": verdict.basis}
        assert (verdict.verdict, verdict.partitions) == (level, {})
    assert api.ls() == []
    with fails("invalid-argument", "arm"):
        api.check_image(name, cpu="arm")


@pytest.mark.parametrize("scheduler", ["slurm", "htcondor"])
def test_submit_writes_the_script_that_the_command_does(sifman, image, home, monkeypatch, scheduler):
    monkeypatch.chdir(home)
    monkeypatch.setenv("PATH", sifman.env["PATH"])
    job = api.submit(image, ["echo", 1], scheduler=scheduler, gpus=2, memory="4GB", time=30, env={"A": 1}, dry_run=True)
    flags = shlex.split(f"--scheduler {scheduler} --gpus 2 --memory 4GB --time 30 --env A=1 --dry-run")
    assert (job.script, job.id) == (sifman("submit", *flags, image, "echo", "1").stdout, None)


@pytest.mark.parametrize(("arguments", "fact"), [({"scheduler": "pbs"}, "pbs"), ({"cpus": "2\n#SBATCH"}, "cpus")])
def test_a_wrong_argument_of_submit_is_named(arguments, fact):
    with fails("invalid-argument", fact):
        api.submit("no/such:image", ["true"], **arguments)


@pytest.mark.xdist_group("slurm")
def test_a_submitted_job_can_be_waited_for(user, cluster, image, outside):
    user.env |= cluster
    user.write(outside / "input", "bound")
    code = f"""
job = sifman.submit(
    sifman.pull(image), ["sh", "-c", "cat /data/input; echo $A $CUDA_VISIBLE_DEVICES; exit 5"], partition="gpu",
    gpus=1, binds={{"{outside}": "/data"}}, env={{"A": 1}}, clean_env=True, directives={{"comment": "a b"}},
)
status = job.wait()
printed = next(line for line in open(job.log) if not line.startswith("sifman: "))
result = [job.scheduler, job.id.isdigit(), status, job.wait(), printed, sifman.info(image).holds]
"""
    assert script(user, image, code) == ["slurm", True, 5, 5, "bound1 0\n", []]
