"""Sweeps, torchrun and users' batch scripts, against a real Slurm."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.lab import software
from tests.lab.images import Image, file, layer
from tests.lab.job_logs import header, printed
from tests.lab.people import wait_for
from tests.lab.pytorch import TRAINING, pytorch_image
from tests.scheduler import test_slurm
from tests.scheduler.test_slurm import finished

pytestmark = pytest.mark.xdist_group("slurm")
user = test_slurm.user

BATCH_SCRIPT = """\
#!/bin/sh
#SBATCH -p gpu -N 2   # two nodes
#SBATCH --ntasks=4 --gres=gpu:1
#SBATCH -J "my job"
#SBATCH --output logs/%x-%j.out
echo "$SLURM_JOB_PARTITION $SLURM_JOB_NUM_NODES $SLURM_NTASKS $CUDA_VISIBLE_DEVICES $1"
"""


def record_of(user, job):
    return json.loads(user("jobs", job, "--json").stdout)


def drain(user):
    wait_for(lambda: not user.call("squeue", "-h").stdout)


def test_each_line_is_one_word_as_it_was_at_the_submission(user, image):
    lines = ["""-n it's "$HOME" `id` {} \\ *""", " é; exit 3 "]
    listing = user.write(user.home / "lines", "\N{BYTE ORDER MARK}" + "\r\n\r\n".join(lines) + "\r\n")
    command = ["sh", "-c", 'printf "<%s>" "$SIFMAN_TASK_ID" "$A" "$@"', "sh", "{}", "a{}b{}"]
    flags = ["-p", "cpu", "--set", "hold", "--clean-env", "--env", "A={}"]
    job = user("submit", "--each-line", "lines", *flags, image, *command).stdout.split()[0]
    listing.write_text("edited\n")
    assert record_of(user, job)["state"] == "held"
    user.call("scontrol", "release", job)
    drain(user)
    for number, line in enumerate(lines, 1):
        log = user.home / f"sifman-{job}_{number}.log"
        assert printed(log) == f"<{number}><{line}><{line}><a{line}b{line}>"
        assert (header(log)["task"], header(log)["line"]) == (str(number), line.lstrip())
    record = record_of(user, job)
    assert record["state"] == "completed"
    (kept,) = (word.partition("=")[2] for word in shlex.split(record["repeat"]) if word.startswith("--each-line="))
    assert Path(kept).read_text().splitlines() == lines


@pytest.mark.huge
def test_each_puts_in_the_number_and_array_leaves_the_braces(user, image):
    job = user("submit", "--wait", "-p", "cpu", "--each", "3-7:4", image, "echo", "--seed={}").stdout.split()[0]
    assert [printed(user.home / f"sifman-{job}_{number}.log") for number in (3, 7)] == ["--seed=3\n", "--seed=7\n"]
    job = user("submit", "--wait", "-p", "cpu", "--array", "3", image, "echo", "{}").stdout.split()[0]
    assert printed(user.home / f"sifman-{job}_3.log") == "{}\n"


@pytest.mark.huge
def test_thousands_of_lines_go_up_to_the_clusters_limit(user, image):
    user.write(user.home / "lines", "".join(f"sample {number}\n" for number in range(1, 4002)))
    command = ["--each-line", "lines", "-p", "cpu", image, "echo", "{}"]
    refused = user("submit", *command, status=1, code="scheduler-failed").stderr
    assert re.search(r"task 4001, .* limit is 4000", refused)
    job = user("submit", "--array", "1-4000%1", "--set", "hold", *command).stdout.split()[0]
    user.call("scontrol", "release", f"{job}_4000")
    log = user.home / f"sifman-{job}_4000.log"
    wait_for(lambda: log.exists() and log.read_text().endswith("granted\nsample 4000\n"))
    user.call("scancel", job)
    drain(user)
    assert record_of(user, job)["state"] == "cancelled"


@pytest.mark.huge
def test_a_batch_script_gets_its_resources_and_runs_once_unless_tasks_are_given(user, image):
    user.write(user.home / "job.sbatch", BATCH_SCRIPT)
    assert "logs" in user("submit", image, "job.sbatch", status=1, code="no-such-file").stderr
    user.folder(user.home / "logs")
    job, log = user("submit", "--wait", image, "job.sbatch", "word").stdout.splitlines()
    assert (log, printed(log)) == (f"{user.home}/logs/my job-{job}.out", "gpu 2 4 0 word\n")
    assert header(log)["node"] == "n[1-2]"
    flags = ["--partition", "old", "--nodes", "1", "--tasks", "2", "--gpus", "2", "--log", "mine"]
    assert finished(user, *flags, image, "job.sbatch", "word") == "old 1 2 0,1 word\n" * 2


@pytest.mark.huge
def test_a_batch_script_may_choose_its_folder_and_be_an_array(user, image):
    user.folder(user.home / "work")
    user.write(user.home / "job.sh", "#SBATCH -D work -a 1-2 -pcpu\necho $SIFMAN_TASK_ID $(basename $(pwd))\n")
    job, logs = user("submit", "--wait", image, "sh", "job.sh").stdout.splitlines()
    assert logs == f"{user.home}/work/sifman-{job}_*.log"
    assert [printed(logs.replace("*", number)) for number in "12"] == ["1 work\n", "2 work\n"]


@pytest.mark.huge
def test_sbatchs_own_spellings_reach_slurm(user, image):
    first = user("submit", "--set", "hold", image, "true").stdout.split()[0]
    flags = f"--gres gpu:2 --mem 1G --cpus-per-task 2 --ntasks-per-node 1 -N 2 -J mine --dependency afterok:{first}"
    job = user("submit", *flags.split(), image, "true").stdout.split()[0]
    shown = user.call("scontrol", "show", "job", job).stdout
    facts = ["gres:gpu:2", "MinMemoryNode=1G", "CPUs/Task=2", "NumNodes=2", "JobName=mine", f"=afterok:{first}"]
    assert [fact for fact in facts if fact not in shown] == []
    assert record_of(user, job)["state"] == "pending"


@pytest.mark.huge
def test_the_repeated_job_runs_the_same_image_and_the_record_has_no_secret(user, registry):
    name = registry.push("test/repeated:1", Image([software.busybox(), layer(file("which", "old"))]))
    folder = user.folder(user.home / "it's here")
    user.write(folder / "vars", "B=s3cret-b\n")
    flags = ["-p", "cpu", "--env", "A=s3cret-a", "--env-file", "vars", "--bind", "vars:/vars", "--time", "5"]
    command = ["sh", "-c", 'cat /which /vars\necho "$A $B $SLURM_JOB_NAME"']
    job, log = user("submit", "--wait", *flags, name, *command, cwd=folder).stdout.splitlines()
    records = user.home / ".local/share/sifman/jobs"
    assert [(path.stat().st_mode & 0o077, "s3cret" in path.read_text()) for path in records.iterdir()] == [(0, False)]
    assert "s3cret" not in str(header(log))

    registry.push("test/repeated:1", Image([software.busybox(), layer(file("which", "new"))]))
    user("update", name)
    repeat = user("jobs", job).stdout.splitlines()[-1]
    assert "A: " in user.shell(repeat, status=127).stderr
    again = user.shell(repeat, env={"A": "s3cret-a"}).stdout.splitlines()[1]
    drain(user)
    assert printed(again) == printed(log) == "oldB=s3cret-b\ns3cret-a s3cret-b repeated\n"
    assert [line.split()[:3] for line in user("jobs").stdout.splitlines()][:2] == [
        ["ID", "NAME", "STATE"],
        [job, "repeated", "completed"],
    ]


@pytest.mark.huge
def test_torchrun_joins_real_pytorch_on_two_nodes(user, registry):
    image = registry.push("test/pytorch:cpu", pytorch_image())
    user.write(user.home / "train.py", TRAINING)
    log = finished(user, "--nodes", "2", "--gpus", "2", "--clean-env", "--torchrun", image, "train.py", "--lr", "3e-4")
    assert sorted(re.findall(r"(?m)^rank .*$", log)) == [
        f"rank {rank} of 4 on node {rank // 2} (n{rank // 2 + 1}): the mean of the ranks is 1.5, and lr is 0.0003"
        for rank in range(4)
    ]
    log = finished(user, "-p", "cpu", "--torchrun", image, "--nproc_per_node", "2", "train.py")
    assert len(re.findall(r"(?m)^rank . of 2 on node 0 ", log)) == 2
