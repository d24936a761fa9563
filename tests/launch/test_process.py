"""Signals, descriptors, the terminal and the exit status are the program's."""

import os
import signal
import subprocess

import pytest

from tests.lab.images import file
from tests.lab.people import signal_every_process, wait_for
from tests.lab.tools import need

# The handler starts a program from the image, and reads a file that nothing has read before.
TRAINING = """\
trap 'trap "" TERM USR1; sleep 0.5; cat /weights > checkpoint; exit 0' TERM USR1
echo > ready
for step in $(seq 600); do sleep 0.1; done
"""


@pytest.fixture
def trainer(publish):
    return publish(file("weights", "trained"), file("train", TRAINING))


def test_the_exit_status_is_the_programs(anyone, image):
    assert anyone.shell(f"sifman run {image} sh -c 'exit 42'; echo $?").stdout == "42\n"
    assert anyone.shell(f"sifman run {image} sh -c 'kill -SEGV $$'; echo $?").stdout == "139\n"


def test_pipes_pass_through_and_sigpipe_is_at_its_default(anyone, image):
    assert anyone("run", image, "cat", input=b"\0\xff").stdout == os.fsdecode(b"\0\xff")
    done = anyone.shell(f"sifman run {image} yes | head -1; echo ${{PIPESTATUS[0]}}")
    assert done.stdout == "y\n141\n"


def test_a_launchers_descriptor_stays_open(anyone, image):
    anyone.shell(f"PMI_FD=7 sifman run --clean-env {image} sh -c 'echo hello >&$PMI_FD' 7>pmi")
    assert (anyone.home / "pmi").read_text() == "hello\n"


def test_the_shell_has_the_terminal(anyone, image):
    line = f"{anyone.program[0]} shell {image}"
    typed = b"test -t 0 && test -t 1 && cat /etc/os-release; exit 3\n"
    assert "ID=testimage" in anyone.call("script", "-qec", line, "/dev/null", input=typed, status=3).stdout


def test_a_warm_run_is_silent(anyone, image):
    anyone("run", image, "true")
    assert anyone("run", image, "true").stderr == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("reach", ["process", "group", "every process"])
def test_a_checkpoint_is_finished_after_a_signal(anyone, trainer, number, reach):
    with anyone.start(*anyone.program, "run", trainer, "sh", "/train", start_new_session=True) as process:
        wait_for((anyone.home / "ready").exists)
        send = {"process": os.kill, "group": os.killpg, "every process": signal_every_process}[reach]
        send(process.pid, number)
        assert process.wait(60) == 0, process.stderr.read()
    assert (anyone.home / "checkpoint").read_text() == "trained"


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("how", [[], ["--signal=USR1"]], ids=["cancel", "warn"])
def test_a_checkpoint_is_finished_after_scancel(user, trainer, cluster, how):
    user.env |= cluster
    user("pull", trainer)
    with user.start(need("srun"), "--job-name=train", *user.program, "run", trainer, "sh", "/train") as process:
        wait_for((user.home / "ready").exists)
        job = user.call("squeue", "-h", "-n", "train", "-t", "running", "-o", "%i").stdout.strip()
        user.call("scancel", *how, job)
        process.communicate(timeout=60)
    wait_for(lambda: not subprocess.check_output(["squeue", "-h"], env={**os.environ, **cluster}))
    assert (user.home / "checkpoint").read_text() == "trained"


@pytest.mark.xdist_group("slurm")
def test_a_real_job_gets_its_grant_and_no_more(user, publish, cluster):
    user.env |= cluster
    image = publish(Env=["CUDA_VISIBLE_DEVICES=5"])
    run = [
        *user.program,
        "run",
        "--clean-env",
        image,
        "sh",
        "-c",
        "echo $CUDA_VISIBLE_DEVICES $SLURM_PROCID $(ls /.singularity.d/libs)",
    ]
    assert user.call(need("srun"), "--gres=gpu:2", *run).stdout == "0,1 0 libcuda.so.1\n"
    done = user.call("srun", *run)
    assert done.stdout == "0\n"
    assert "this Slurm job was granted no GPU" in done.stderr


def test_a_planned_start_loads_nothing_that_only_a_download_needs(user, image):
    user("run", image, "true")
    profile = user("run", image, "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in profile.splitlines()}
    assert "sifman.container.prepare" in loaded
    assert loaded & {"requests", "urllib3", "ssl", "tqdm", "sifman.images.download", "sifman.scheduler"} == set()


@pytest.mark.parametrize("flags", [[], ["--runtime-arg=--writable-tmpfs"]], ids=["", "with fuse-overlayfs"])
def test_a_checkpoint_is_finished_with_the_helpers_in_libexec(user, apptainer, trainer, flags):
    user.setup = apptainer.packaged(user)
    with user.start(*user.program, "run", *flags, trainer, "sh", "/train") as process:
        wait_for((user.home / "ready").exists)
        signal_every_process(process.pid, signal.SIGTERM)
        assert process.wait(60) == 0, process.stderr.read()
    assert (user.home / "checkpoint").read_text() == "trained"


def test_with_a_setuid_runtime_a_sandbox_saves_the_checkpoint(user, apptainer, trainer):
    apptainer.make_setuid(user)
    assert user("run", trainer, "cat", "/proc/self/uid_map").stdout.split() == ["0", "0", "4294967295"]
    with user.start(*user.program, "run", "--stage", trainer, "sh", "/train") as process:
        wait_for((user.home / "ready").exists)
        signal_every_process(process.pid, signal.SIGTERM)
        assert process.wait(60) == 0, process.stderr.read()
    assert (user.home / "checkpoint").read_text() == "trained"
