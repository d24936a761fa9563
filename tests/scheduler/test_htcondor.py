"""Against a real pool, whose one node has a V100 and an A100 with driver 535."""

import json
import os
import shlex
from pathlib import Path

import pytest

import sifman as api
from sifman.scheduler.htcondor import HTCondor
from sifman.scheduler.job import Submitted
from tests.lab import software
from tests.lab.driver import ngc_pytorch
from tests.lab.images import Image, file, layer
from tests.lab.job_logs import header
from tests.lab.people import wait_for
from tests.lab.trees import make_sif, unsquash

pytestmark = pytest.mark.xdist_group("htcondor")


@pytest.fixture
def user(user, pool):
    variables, commands = pool
    user.env |= {**variables, "PATH": f"{commands}:/usr/bin:/bin"}
    return user


def finished(user, *arguments, **options):
    """Submit a job, wait for it, and return its output."""
    done = user("submit", "--scheduler", "htcondor", "--wait", *arguments, **options)
    return Path(done.stdout.split("\n")[1]).read_text()


def state(user, job):
    return json.loads(user("jobs", job, "--json").stdout)["state"]


def test_a_job_takes_its_files_and_words_along_and_brings_results_back(user, image, odd_words, outside):
    folder = user.folder(user.home / "it's 100% $(HOME)")
    script = 'cat data/in $1 extra > result; shift; printf "<%s>" "$@" "$A" "$B"; cat /etc/os-release; exit 7'
    for name, text in {"job.sh": script, "data/in": "a", "extra": "c"}.items():
        user.write(folder / name, text)
    flags = ["--input", "extra", "--input", "data", "--env", "A=$(id) 'x'", "--env", "B", "--name", "a $(b)"]
    flags += ["--memory", "100MB", "--disk", "100MB", "--cpus", "1", "--time", "10"]
    command = ["job.sh", user.write(outside / "far", "b"), *odd_words]
    out = finished(user, *flags, image, *command, cwd=folder, env={"B": "passed"}, status=7)
    assert out == "".join(f"<{word}>" for word in (*odd_words, "$(id) 'x'", "passed")) + "ID=testimage\n"
    assert (folder / "result").read_text() == "abc"
    (record,) = json.loads(user("jobs", "--json").stdout)
    said = header(record["log"].removesuffix(".out") + ".err")
    assert (said["image"], said["digest"], said["node"]) == (image, record["digest"], os.uname().nodename)
    assert (shlex.split(said["command"]), record["state"]) == (list(map(str, command)), "failed")
    assert json.loads(user("ls", "--json").stdout)[0]["holds"] == []


@pytest.mark.huge
def test_a_job_matches_only_the_gpu_that_can_run_its_image(user, publish):
    show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    new, old = publish(**ngc_pytorch("25.01", "12.8.0", "570.86.10")), publish(Env=["CUDA_VERSION=10.1.243"])
    assert finished(user, "--gpus", "1", "--no-transfer", new, *show) == "GPU-bbbb1111\n"
    assert finished(user, "--gpus", "1", old, *show) == "GPU-aaaa0000\n"
    text = user("submit", "--scheduler=htcondor", "--dry-run", "--gpus=1", publish(Env=["CUDA_VERSION=13.0.0"]), "true")
    assert "MaxSupportedVersion >= 13000" in text.stdout


def test_an_unpacked_folder_runs_as_on_cvmfs_from_a_file_submitted_by_hand(user, outside):
    tree = unsquash(make_sif(Image([software.busybox()]), outside / "x.sif")).rename(outside / "tensorflow:2.15")
    user.write(user.home / "run.sh", "echo task $SIFMAN_TASK_ID on $CUDA_VISIBLE_DEVICES")
    flags = ["--gpus", "1", "--min-capability", "8.0", "--array", "3", "--set", '+JobDurationCategory="Medium"']
    text = user("submit", "--scheduler", "htcondor", "--dry-run", *flags, "--log", "job", tree, "run.sh").stdout
    assert '+JobDurationCategory = "Medium"' in text
    user.call("condor_submit", user.write(user.home / "job.sub", text))
    user.call("condor_wait", "-wait", "60", next(user.home.glob("sifman-*.log")))
    assert (user.home / "job.0.out").read_text() == "task 3 on GPU-bbbb1111\n"


def test_a_waiting_job_holds_its_image_and_a_held_one_ends_the_wait(user, image):
    flags = ["--scheduler=htcondor", "--wait", "--output", "never"]
    done = user("submit", *flags, image, "true", status=1, code="job-held")
    job = done.stdout.split()[0]
    assert f"condor_release {job}" in done.stderr
    assert f"job {job}" in user("rm", image, status=1, code="image-held").stderr
    assert state(user, job) == "held"
    user.call("condor_rm", job)
    wait_for(lambda: not user.call("condor_q", "-af", "ClusterId").stdout.strip())
    user("rm", image)
    assert state(user, job) == "cancelled"


@pytest.mark.huge
@pytest.mark.parametrize("limit", [[], ["--array", "1-5%2"]], ids=["at once", "materialized late"])
def test_each_line_stays_one_word_and_takes_its_own_file_along(user, image, outside, limit):
    files = ["a $(task) 'b'.txt", str(user.write(outside / "far", "far"))]
    lines = [*files, ' "q", $HOME # \\', "-n", ")"]
    user.write(user.home / files[0], "near")
    user.write(user.home / "lines", "\n".join(lines))
    show = 'printf "<%s>" "$SIFMAN_TASK_ID" "$1" "$A" "$SIFMAN_IMAGE" "$SIFMAN_DIGEST"; cat -- "$2" 2>/dev/null; true'
    flags = ["--scheduler=htcondor", "--wait", "--each-line", "lines", "--env", "A={}{}", *limit]
    job = user("submit", *flags, image, "sh", "-c", show, "sh", "x{}y", "{}").stdout.split()[0]
    record = json.loads(user("jobs", job, "--json").stdout)
    for process, (line, content) in enumerate(zip(lines, ["near", "far", "", "", ""])):
        expected = f"<{process + 1}><x{line}y><{line}{line}><{image}><{record['digest']}>{content}"
        assert (user.home / f"sifman-{job}.{process}.out").read_text() == expected
        assert header(user.home / f"sifman-{job}.{process}.err")["line"] == line.lstrip()
    assert record["state"] == "completed"


@pytest.mark.huge
def test_each_number_chooses_the_files_and_the_state_outlives_the_event_log(user, image):
    for number in (2, 4):
        user.write(user.home / f"in-{number}", f"input {number}")
    flags = ["--scheduler=htcondor", "--each", "2,4", "--input", "in-{}", "--output", "out-{}"]
    job = user("submit", *flags, image, "sh", "-c", "cat in-* > out-{}; touch other").stdout.split()[0]
    wait_for(lambda: user.call("condor_history", job, "-af", "ProcId").stdout.count("\n") == 2)
    assert [(user.home / f"out-{number}").read_text() for number in (2, 4)] == ["input 2", "input 4"]
    assert not (user.home / "other").exists()
    (user.home / f"sifman-{job}.log").unlink()
    assert state(user, job) == "completed"


@pytest.mark.huge
def test_the_node_fetches_an_image_and_an_input_from_the_federation(user, outside):
    image = f"osdf://{make_sif(Image([software.busybox()]), outside / 'x.sif')}"
    data = f"pelican://example.org{user.write(outside / 'data', 'fetched')}"
    show = 'cat data; echo " $SIFMAN_IMAGE"; grep ^ProjectName .job.ad'
    out = finished(user, "--input", data, "--account", "Lab_1", image, "sh", "-c", show)
    assert out == f'fetched {image}\nProjectName = "Lab_1"\n'
    assert f" {image} -- " in user("jobs", "--json").stdout


def test_a_large_image_that_travels_gets_a_warning(tmp_path, caplog):
    file = make_sif(Image([software.busybox()]), tmp_path / "x.sif")
    api.submit(file, ["true"], scheduler="htcondor", dry_run=True)
    os.truncate(file, 1_200_000_000)
    api.submit(file, ["true"], scheduler="htcondor", transfer=False, dry_run=True)
    assert not caplog.text
    api.submit(file, ["true"], scheduler="htcondor", dry_run=True)
    assert "1.2 GB" in caplog.text
    assert "osdf://" in caplog.text


def test_the_survey_reads_the_machine_ads(user, publish):
    assert "535.104.05" in user("survey", "--scheduler", "htcondor").stdout
    report = json.loads(user("check", "--json", publish(**ngc_pytorch("25.01", "12.2.0", "535.54.03"))).stdout)
    verdicts = {name: partition["verdict"] for name, partition in report["partitions"].items()}
    assert verdicts == {"a100": "ok", "v100": "fail"}
    image = publish(**ngc_pytorch("25.09", "13.0.1", "580.82.07"))
    refused = user("submit", "--scheduler=htcondor", "--gpus=1", image, status=1, code="incompatible")
    assert "this pool" in refused.stderr


def test_files_that_a_layer_deleted_do_not_travel(sifman, registry, home):
    secret = bytes(range(256))
    layers = [software.busybox(), layer(file("key", secret)), layer(file(".wh.key"))]
    text = sifman("submit", "--scheduler=htcondor", "--dry-run", registry.push("test/key:1", Image(layers)), "true")
    (copy,) = home.glob("*.sif")
    assert f"container_image = {copy}\n" in text.stdout
    assert b'"hidden": 0' in copy.read_bytes()


@pytest.mark.parametrize(
    ("flags", "word", "code", "facts"),
    [
        ([], "a\nb", "text-would-change", ["argument", "line break"]),
        ([], "$$(Memory)", "text-would-change", ["'$$(Memory)'", "expands"]),
        (["--set", "queue"], "x", "invalid-argument", ["--set", "'queue'"]),
        (["--input", "nothing"], "x", "no-such-file", ["--input", "nothing"]),
        (["--output", "a,b"], "x", "unusable-path", ["'a,b'", "comma"]),
        (["--nodes", "2"], "x", "conflicting-options", ["--nodes", "for Slurm, "]),
        (["--bind", "/tmp"], "x", "conflicting-options", ["--bind", "HTCondor"]),
    ],
)
def test_what_a_submit_file_cannot_hold_is_refused_by_name(sifman, image, flags, word, code, facts):
    done = sifman("submit", "--scheduler=htcondor", "--dry-run", *flags, image, "echo", word, status=1, code=code)
    assert [fact for fact in facts if fact not in done.stderr] == []


def test_the_failed_tasks_have_the_users_numbers(tmp_path):
    ends = [f"005 (007.00{task}.000) x\n\t(1) Normal termination (return value {task % 2})\n...\n" for task in range(4)]
    (tmp_path / "events").write_text("".join(ends))
    job = Submitted("htcondor", "7", "", task_count=4, array="10-40:10%2", event_log=str(tmp_path / "events"))
    assert HTCondor({}).failed_tasks(job) == [20, 40]
