"""Which holds of jobs are released, against a stand-in for condor_q that lists job 1."""

import os

import pytest

import sifman as api
from sifman.images.job_holds import release_ended_jobs, release_job
from sifman.scheduler.htcondor import HTCondor
from tests.lab.sessions import new_session

HERE = os.uname().nodename


@pytest.fixture
def session(tmp_path, monkeypatch):
    (tmp_path / "condor_q").write_text("#!/bin/sh\necho 1")
    (tmp_path / "condor_q").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return new_session()


def test_a_hold_goes_only_if_its_own_scheduler_says_that_the_job_has_ended(session, image):
    digest, holds = api.pull(image).digest, session.stores.writable.holds
    queued, ended = f"htcondor {HERE} 1", f"htcondor {HERE} 2"
    unknown = {"htcondor elsewhere 2", f"future {HERE} 1", f"future {HERE} 2", "damaged"}
    for job in (queued, ended, *unknown):
        holds.add(digest, job, "a job", job)

    release_ended_jobs(session)
    assert {hold.job for hold in holds.on(digest).values()} == {queued, *unknown}
    release_job(session, HTCondor(session.environ), "1")
    assert {hold.job for hold in holds.on(digest).values()} == unknown
