"""Against a real Slurm: `gpu` has two nodes with A100s, `old` a GeForce with driver 470, `cpu` no GPU."""

import json
import re
from pathlib import Path

import pytest

from sifman.scheduler import slurm
from sifman.scheduler.job import Submitted, parse_megabytes, parse_time_limit
from sifman.scheduler.slurm import Slurm
from tests.container.test_check import RELEASES, release
from tests.lab.driver import uuid
from tests.lab.errors import fails
from tests.lab.gpu_code import installed, torch
from tests.lab.images import file
from tests.lab.job_logs import header, printed
from tests.lab.mpi import push_mpi_image
from tests.lab.people import wait_for

pytestmark = pytest.mark.xdist_group("slurm")

# The handler starts a program from the image, and reads a file that nothing has read before.
TRAINING = """\
trap 'trap "" TERM USR1; sleep 1; cat /weights > checkpoint; exit 0' TERM USR1
echo > ready
for step in $(seq 600); do sleep 0.1; done
"""
MEETING = """\
import os, socket, time
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
me = "{RANK} {LOCAL_RANK} {NODE_RANK} {SLURMD_NODENAME}".format(**os.environ)
if rank == 0:
    with socket.create_server(address) as server:
        print(sorted([me, *(server.accept()[0].recv(99).decode() for _ in range(size - 1))]))
while rank:
    try:
        socket.create_connection(address).sendall(me.encode())
        break
    except ConnectionRefusedError:
        time.sleep(0.1)
"""


@pytest.fixture
def user(user, cluster):
    user.env |= cluster
    yield user
    user.call("scancel", "--quiet", "--user", user.account.pw_name)
    wait_for(lambda: not user.call("squeue", "-h").stdout)


def finished(user, *arguments, **options):
    """Submit a job, wait for it, and return what it has printed."""
    return printed(user("submit", "--wait", *arguments, **options).stdout.split("\n")[1])


def holds(user):
    return [hold for image in json.loads(user("ls", "--json").stdout) for hold in image["holds"]]


def test_a_job_gets_its_resources_and_its_words_and_returns_its_status(user, image, odd_words):
    folder = user.folder(user.home / "it's 100%j $HOME")
    show = 'printf "<%s>" "$@" "$A" "$SLURM_JOB_NAME"; echo $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK; exit 7'
    flags = ["--gpus", "2", "--cpus", "2", "--memory", "1GB", "--disk", "1GB", "--time", "5m", "-p", "gpu"]
    name = """a "b" it's #$x\\"""
    flags += ["--set", f"error={user.home}/errors", "--name", name, "--set", "comment=x y", "--env", "A=$(id)\n"]
    words = [*odd_words, "line\n#SBATCH --hold"]
    done = user("submit", "--wait", *flags, image, "sh", "-c", show, "sh", *words, cwd=folder, status=7)
    job, log = done.stdout.splitlines()
    assert Path(log).read_text() == ("".join(f"<{word}>" for word in (*words, "$(id)\n", name)) + "0,1 2\n")
    record, said = json.loads(user("jobs", job, "--json").stdout), header(user.home / "errors")
    assert (record["state"], record["name"], record["log"], record["command"][4:]) == ("failed", name, log, words)
    assert said.pop("command").startswith("sh -c 'printf")
    assert said == {
        "image": image,
        "digest": record["digest"],
        "node": "n1",
        "driver": "580.95.05",
        "GPUs": "devices 0,1 granted; the node has NVIDIA A100-SXM4-40GB",
    }
    assert not holds(user)


@pytest.mark.huge
def test_the_printed_script_can_be_submitted_by_hand(user, image):
    name = """a "b" it's #$x\\"""
    env = {"TOKEN": "s3cret", "NGC_API_KEY": "s3cret"}
    command = [image, "sh", "-c", 'echo "$SLURM_JOB_NAME" $SIFMAN_TASK_ID $TOKEN']
    script = user("submit", "--dry-run", "--name", name, "--array", "4", "--env", "TOKEN", *command, env=env).stdout
    assert "s3cret" not in script
    assert "@sha256:" in script
    assert not user.call("squeue", "-h").stdout
    user.call("sbatch", "--wait", "-p", "cpu", user.write(user.home / "job.sh", script), env=env)
    assert printed(next(user.home.glob("sifman-*_4.log"))) == f"{name} 4 s3cret\n"


def test_an_array_returns_its_highest_status(user, image):
    done = user("submit", "--wait", "-p", "cpu", "--array", "1-3", image, "sh", "-c", "exit $SIFMAN_TASK_ID", status=3)
    assert "not completed: 1-3" in done.stderr
    assert len(list(user.home.glob(Path(done.stdout.split("\n")[1]).name))) == 3


def test_the_image_is_held_until_the_job_has_ended(user, image):
    job = user("submit", "--set", "hold", image, "true").stdout.split()[0]
    assert holds(user) == [f"job {job} (sifman1)"]
    assert f"job {job}" in user("rm", image, status=1, code="image-held").stderr
    user.call("scancel", job)
    user("rm", image)
    refused = user("submit", "-p", "nowhere", image, "true", status=1, code="scheduler-failed")
    assert "invalid partition" in refused.stderr.lower()  # in sbatch's own words
    assert not holds(user)


@pytest.mark.parametrize("how", [[], ["--signal=USR1"], ["--batch", "--signal=USR1"], ["--batch", "--signal=TERM"]])
def test_signals_reach_the_program_which_writes_its_checkpoint(user, publish, how):
    image = publish(file("weights", "trained"), file("train", TRAINING))
    job = user("submit", image, "sh", "/train").stdout.split()[0]
    wait_for((user.home / "ready").exists)
    user.call("scancel", *how, job)
    wait_for(lambda: not user.call("squeue", "-h").stdout)
    assert (user.home / "checkpoint").read_text() == "trained"


def test_the_ranks_of_two_nodes_find_each_other(user, python_image):
    user.write(user.home / "meet.py", MEETING)
    log = finished(user, "--nodes", "2", "--tasks", "4", "--gpus", "1", "--stage", python_image, "meet.py")
    assert "['0 0 0 n1', '1 1 0 n1', '2 0 1 n2', '3 1 1 n2']" in log
    assert "sifman: image" not in log  # the header comes once, and not for each rank
    assert log.count("sifman: unpacking") == 1  # the others may say that they wait for that


@pytest.mark.huge
def test_a_real_mpi_program_runs_on_two_nodes(user, registry):
    log = finished(user, "--nodes", "2", "--gpus", "1", "--mpi", "pmi2", push_mpi_image(registry), "ranks")
    assert sorted(log.splitlines()) == ["rank 0 of 2, sum 1", "rank 1 of 2, sum 1"]


@pytest.mark.huge
def test_an_interactive_job_sees_exactly_its_two_gpus(user, python_image):
    user("pull", python_image)
    sifman = user.program[0]
    lines = f"{sifman} gpus {python_image}; {sifman} run {python_image} sh -c 'echo =$CUDA_VISIBLE_DEVICES='; exit\n"
    screen = user.call("script", "-qec", "srun --gres=gpu:2 --pty bash", "/dev/null", input=lines.encode()).stdout
    assert [uuid(card) in screen for card in range(4)] == [True, True, False, False]
    assert "=0,1=" in screen


@pytest.mark.huge
def test_after_a_survey_the_login_node_judges_for_each_partition(user, front):
    for name in RELEASES:
        front.push(f"nvcr.io/survey/pytorch:{name}-py3", release(name))
    newest = "nvcr.io/survey/pytorch:25.09-py3"
    assert "survey -p old" in user("check", "--for-partition", "old", newest, status=1, code="not-surveyed").stderr
    assert "srun --partition=old --gres=gpu:1" in user("survey", "--dry-run").stderr
    assert "470.57.02" in user("survey").stdout
    report = json.loads(user("check", "--json", newest).stdout)
    verdicts = {name: partition["verdict"] for name, partition in report["partitions"].items()}
    assert (report["verdict"], verdicts) == ("warn", {"gpu": "ok", "old": "fail", "cpu": "warn"})
    user("check", "--for-partition", "old", newest, status=1)
    assert user("tags", "nvcr.io/survey/pytorch", "--fits", "--for-partition", "old").stdout.count(" fail ") == 3
    assert "22.12-py3 is" in user("pull", "--fits", "--for-partition", "old", "nvcr.io/survey/pytorch:*").stderr
    front.reset()
    refused = user("submit", "-p", "old", "--gpus", "1", newest, status=1, code="incompatible")
    assert "partition old" in refused.stderr
    assert not front.downloads(release("25.09").layers[1].digest)
    assert "not run in the partition old" in user("pull", newest).stderr
    user("submit", "--gpus", "1", "--min-capability", "9.0", newest, "true", status=1, code="incompatible")
    assert finished(user, "--gpus", "1", newest, "cat", "/release") == "25.09"


@pytest.mark.huge
def test_a_failure_that_rests_on_the_contents_is_only_a_warning(user, publish):
    user("survey")
    image = publish(*installed(torch()))
    assert "in the partition old from unknown to fail" in user("pull", image).stderr
    assert "PyTorch 2.14.1" in user("check", "--for-partition", "old", image, status=1).stdout
    assert (
        "may not run in the partition old" in user("submit", "--wait", "-p", "old", "--gpus", "1", image, "true").stderr
    )
    assert "granted no GPU" in finished(user, image, "true")


@pytest.mark.huge
def test_a_survey_does_not_wait_for_a_full_partition(user):
    user.call("sbatch", "-p", "cpu", "--exclusive", "--wrap", "sleep 100")
    wait_for(lambda: user.call("squeue", "-h", "-t", "running").stdout)
    done = user("survey", "-p", "cpu,old", "--timeout", "2", status=1)
    assert re.search(r"cpu is not surveyed: .*start.* 2 seconds", done.stderr)
    assert [partition["name"] for partition in json.loads(user("survey", "--show", "--json").stdout)] == ["old"]
    assert "sifman-survey" not in user.call("squeue", "-h", "-t", "pending", "-o", "%j").stdout


@pytest.mark.parametrize(
    ("flags", "code", "facts"),
    [
        (["--name", "a\nb"], "text-would-change", ["job-name", "line break"]),
        (["--set", "comment=a\n#SBATCH --hold"], "text-would-change", ["comment", "line break"]),
        (["--time", "soon"], "invalid-argument", ["--time", "'soon'"]),
        (["--memory", "lots"], "invalid-argument", ["--memory", "'lots'"]),
        (["--gpus", "many"], "invalid-argument", ["--gpus", "'many'"]),
        (["--array", "5-1"], "invalid-argument", ["--array", "'5-1'"]),
        (["--input", "data"], "conflicting-options", ["--input", "for HTCondor, "]),
    ],
)
def test_what_a_script_cannot_hold_is_refused_by_name(sifman, image, flags, code, facts):
    message = sifman("submit", "--dry-run", *flags, image, "true", status=1, code=code).stderr
    assert [fact for fact in facts if fact not in message] == []


def test_times_and_sizes_as_people_type_them():
    times = {"30": 1800, "30:00": 1800, "1:30:00": 5400, "1-0": 86400, "1-12:30": 131400, "2h": 7200, "90m": 5400}
    assert {text: parse_time_limit(text) for text in times} == times
    sizes = {"500": 500, "4GB": 4096, "4 G": 4096, "1.5gib": 1536}
    assert {text: parse_megabytes("", text) for text in sizes} == sizes


@pytest.mark.huge
def test_cancelling_an_arrays_last_task_leaves_the_others_running(user, image):
    script = "touch ready-$SIFMAN_TASK_ID; until [ -e go ]; do sleep 0.1; done; touch done-$SIFMAN_TASK_ID"
    job = user("submit", "--array", "1-3", image, "sh", "-c", script).stdout.split()[0]
    wait_for(lambda: len(list(user.home.glob("ready-*"))) == 3)
    user.call("scancel", f"{job}_3")
    wait_for(lambda: f"{job}_3" not in user.call("squeue", "-h").stdout)
    user.write(user.home / "go", "")
    wait_for(lambda: not user.call("squeue", "-h").stdout)
    assert sorted(path.name for path in user.home.glob("done-*")) == ["done-1", "done-2"]


@pytest.mark.huge
def test_a_signal_for_the_last_tasks_script_reaches_that_task_alone(user, image):
    script = "trap 'touch got-$SIFMAN_TASK_ID' USR1; touch ready-$SIFMAN_TASK_ID; until [ -e go ]; do sleep 0.1; done"
    job = user("submit", "--array", "1-2", image, "sh", "-c", script).stdout.split()[0]
    wait_for(lambda: len(list(user.home.glob("ready-*"))) == 2)
    user.call("scancel", "--batch", "--signal=USR1", f"{job}_2")
    wait_for((user.home / "got-2").exists)
    user.write(user.home / "go", "")
    wait_for(lambda: not user.call("squeue", "-h").stdout)
    assert [path.name for path in user.home.glob("got-*")] == ["got-2"]


@pytest.mark.parametrize("flags", [[], ["--set", "exclusive"]], ids=["", "exclusive"])
@pytest.mark.parametrize("outer", ["salloc -n 2 --gres=gpu:1", "srun -n 1 -c 2 --gres=gpu:1"])
def test_a_job_submitted_inside_another_is_its_own(user, image, outer, flags):
    user("pull", image)
    show = "echo once $SLURM_JOB_PARTITION $SLURM_NTASKS $CUDA_VISIBLE_DEVICES$SLURM_GPUS_ON_NODE >> runs"
    user.call(*outer.split(), *user.program, "submit", "--wait", "-p", "cpu", *flags, image, "sh", "-c", show)
    assert (user.home / "runs").read_text() == "once cpu 1\n"


def test_only_the_outer_jobs_own_variables_are_left_behind():
    mine = {"SLURM_CONF": "/c", "SBATCH_ACCOUNT": "a", "PMIX_MCA_gds": "hash", "SEED": "1"}
    outer = {"SLURM_JOB_ID": "7", "SRUN_CPUS_PER_TASK": "2", "PMI_RANK": "0", "RANK": "0", "TMPDIR": "/local/job-7"}
    assert Slurm.outside_job(mine | outer) == mine
    assert Slurm.outside_job(mine | outer | {"TMPDIR": "/scratch/77"}) == mine | {"TMPDIR": "/scratch/77"}
    assert Slurm.outside_job({"SLURM_MPI_TYPE": "pmix"}) == {"SLURM_MPI_TYPE": "pmix"}


def slurm_whose_scontrol_fails(folder, complaint):
    (folder / "scontrol").write_text(f"#!/bin/sh\necho {complaint} >&2; exit 1")
    (folder / "scontrol").chmod(0o755)
    return Slurm({"PATH": str(folder)})


def test_waiting_for_a_silent_controller_says_so_and_ends(tmp_path, monkeypatch, caplog):
    scheduler = slurm_whose_scontrol_fails(tmp_path, "Unable to contact slurm controller")
    monkeypatch.setattr(slurm, "SILENCE_SECONDS", 0)
    with fails("scheduler-silent", "job 7"):
        scheduler.wait(Submitted(scheduler="slurm", id="7", log="log"))
    assert "waiting for job 7" in caplog.text


def test_waiting_for_a_forgotten_job_ends_at_once(tmp_path):
    scheduler = slurm_whose_scontrol_fails(tmp_path, "slurm_load_jobs error: Invalid job id specified")
    with fails("job-forgotten", "job 7"):
        scheduler.wait(Submitted(scheduler="slurm", id="7", log="log"))
