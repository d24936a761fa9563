"""`sifman jobs`, and jobs on another cluster. Slurm's commands are stand-ins, because the lab has no slurmdbd."""

import json
import os
import time

import pytest

import sifman as api
from sifman.cluster.job_records import KEPT_SECONDS, JobRecords
from sifman.images.job_holds import release_ended_jobs
from sifman.images.manual_holds import hold_by_hand, release_by_hand
from sifman.scheduler.job import Submitted
from sifman.scheduler.job_state import JobState
from sifman.scheduler.slurm import Slurm
from sifman.scheduler.slurm_states import parse_tasks
from tests.lab.errors import fails
from tests.lab.sessions import PULL, new_session

TASK = "JobId=7\n   JobState={} Reason=None\n   Requeue=1 ExitCode=3:0\n"


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Sets what each command prints. With None it fails, as it does for a question about the wrong cluster."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def set_answers(cluster="", **texts):
        for program, text in texts.items():
            (tmp_path / f"{program}.txt").write_text(text or "")
            check = f'case "$*" in *--clusters={cluster}*) ;; *) exit 1;; esac' if cluster else ""
            (tmp_path / program).write_text(f'#!/bin/sh\n{check}\ncat "$0.txt"; exit {int(text is None)}')
            (tmp_path / program).chmod(0o755)

    set_answers(sbatch="7\n", scontrol="ClusterName = a\n", squeue="", sacct=None, sinfo=None)
    return set_answers


def states():
    records = JobRecords(os.environ)
    return [record.state and record.state.value for record in records.with_states(records.all())]


@pytest.mark.parametrize(
    ("squeue", "sacct", "state"),
    [
        ("7_1|FAILED|x\n7_2|RUNNING|x\n7_3|PENDING|x", None, "running"),
        ("7_1|COMPLETED|x\n7_2|COMPLETED|x\n7_3|EXPEDITING|x", None, "pending"),
        ("7_3|COMPLETED|x", None, "ended"),
        ("7_3|COMPLETED|x", "7_1|COMPLETED\n7_2|COMPLETED\n7_3|RUNNING", "completed"),
        ("7_3|COMPLETED|x", "7_1|OUT_OF_MEMORY\n7_2|NODE_FAIL\n7_3|COMPLETED", "out-of-memory"),
        ("70|RUNNING|x", "7_1|COMPLETED\n7_[2-3]|CANCELLED by 1000", "cancelled"),
        ("", "7_1|RUNNING", "ended"),
        (None, "7_1|RUNNING", "running"),
        (None, None, None),
    ],
)
def test_an_arrays_state_comes_from_the_queue_and_the_accounts(answer, squeue, sacct, state):
    answer(squeue=squeue, sacct=sacct)
    found = Slurm(os.environ).states([Submitted(scheduler="slurm", id="7", log="", task_count=3)])
    assert found == ({"7": JobState(state)} if state else {})


def test_a_task_that_is_being_expedited_has_not_ended():
    assert [task.state.is_final for task in parse_tasks(TASK.format("EXPEDITING") + TASK.format("FAILED"))] == [0, 1]


def test_a_record_outlives_the_schedulers_memory_but_not_its_age(answer, image, sifman, store, caplog, monkeypatch):
    api.submit(image, ["wget", "https://me:s3cret@example.org/a"], env={"TOKEN": "s3cret"})
    (file,) = (store / "jobs").iterdir()
    assert "s3cret" not in file.read_text()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    answer(squeue=None)
    assert states() == [None]
    assert "does not answer" in caplog.text
    answer(squeue="7|TIMEOUT|TimeLimit")
    assert states() == ["timeout"]

    (store / "jobs/damaged.json").write_text("{")
    done = sifman("jobs", "7_1", "--json", env={"PATH": ""})
    assert "damaged.json" in done.stderr
    record = json.loads(done.stdout)
    assert (record["state"], record["cluster"], record["image"]) == ("timeout", "a", image)
    later = time.time() + KEPT_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    JobRecords(os.environ).remove_old()
    with fails("no-such-job", "job 7"):
        JobRecords(os.environ).find("7")


def test_a_job_is_submitted_although_it_cannot_be_recorded(answer, image, store, caplog):
    api.pull(image)
    (store / "jobs").touch()
    assert api.submit(image, ["true"]).id == "7"
    assert "will not list job 7" in caplog.text


def test_waiting_holds_and_states_ask_the_cluster_that_has_the_job(answer, image):
    answer(sbatch="7;b\n")
    answer("b", squeue="CLUSTER: b\n7\n7|RUNNING|None\n")
    job = api.submit(image, ["true"], directives={"clusters": "b"})
    release_ended_jobs(new_session())
    assert (len(api.info(image).holds), states()) == (1, ["running"])
    answer("b", squeue="CLUSTER: b\n", scontrol=TASK.format("FAILED"))
    release_ended_jobs(new_session())
    assert (len(api.info(image).holds), job.wait(), states()) == (0, 3, ["failed"])


def test_a_failed_array_names_its_tasks_after_slurm_has_forgotten_them(answer, image, sifman):
    api.submit(image, ["echo", "{}"], each="0-6")
    answer(
        squeue="7_0|COMPLETED|x\n7_1|TIMEOUT|x",
        sacct="7_2|COMPLETED\n7_3|FAILED\n7_[4-6%2]|CANCELLED by 1\n7_0|COMPLETED\n7_1|TIMEOUT",
    )
    assert states() == ["timeout"]
    assert json.loads(sifman("jobs", "7", "--json", env={"PATH": ""}).stdout)["failed_tasks"] == "1,3-6"


def test_releasing_by_hand_spares_a_queued_job_unless_forced(answer, image):
    api.submit(image, ["true"])
    answer(squeue="7")
    hold_by_hand(image, "paper", new_session(), PULL)
    assert [hold.split()[0] for hold in release_by_hand(image, new_session(), everybody=False)] == ["paper"]
    assert [hold.split()[:2] for hold in release_by_hand(image, new_session(), everybody=True)] == [["job", "7"]]
