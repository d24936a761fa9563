"""`sifman.submit`, and its result."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from sifman.api.arguments import AnyImage, AnyPath, Binds, Word, image_text, request_of, text_of, texts_of
from sifman.api.syncing import sync_options
from sifman.base.errors import SifmanError
from sifman.cluster.payloads import JobLaunch
from sifman.cluster.submit import JobScript, submit_job, wait_for_job
from sifman.container.prepare import ExecOptions
from sifman.container.pull_warning import pull_with_warnings
from sifman.environments.for_jobs import sync_and_prepare_job
from sifman.images.session import Session
from sifman.scheduler.job import Job, Submitted
from sifman.scheduler.table import scheduler_for_jobs


class SubmittedJob:
    """A batch job. After a dry run, it has a `script`, but its `id` and its `log` are None."""

    def __init__(self, script: JobScript, submitted: Submitted | None) -> None:
        self._script = script
        self._submitted = submitted
        self.scheduler: str = script.scheduler.name
        self.script: str = script.text
        self.id: str | None = submitted.id if submitted else None
        self.log: str | None = submitted.log if submitted else None
        """The path of the job's output. For an array, a * in it stands for the task."""
        self.returncode: int | None = None
        """The job's exit status, once `wait` has returned."""

    def wait(self) -> int:
        """Wait until the job has ended, and return its exit status."""
        if not self._submitted:
            raise SifmanError("a dry run has submitted no job to wait for", code="conflicting-options")
        if self.returncode is None:
            self.returncode = wait_for_job(self._script, self._submitted)
        return self.returncode

    def __repr__(self) -> str:
        return f"SubmittedJob(scheduler={self.scheduler!r}, id={self.id!r}, log={self.log!r})"


def submit(
    image: AnyImage,
    command: Sequence[Word] = (),
    *,
    scheduler: str | None = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    dependency: str | None = None,
    gres: str | None = None,
    gpus: int | str | None = None,
    min_capability: float | str | None = None,
    cpus: int | None = None,
    memory: int | str | None = None,
    disk: int | str | None = None,
    time: int | str | None = None,
    nodes: int | None = None,
    tasks: int | None = None,
    ntasks_per_node: int | None = None,
    mpi: str | None = None,
    torchrun: bool = False,
    array: str | None = None,
    each: str | None = None,
    each_line: AnyPath | None = None,
    name: str | None = None,
    log: AnyPath | None = None,
    inputs: Sequence[AnyPath] = (),
    outputs: Sequence[AnyPath] = (),
    transfer: bool | None = None,
    directives: Sequence[str] | Mapping[str, Word] = (),
    binds: Binds = (),
    env: Mapping[str, Word] | None = None,
    gpu: bool | None = None,
    cuda_compat: bool | None = None,
    check: bool | None = None,
    entrypoint: bool = False,
    clean_env: bool = False,
    stage: bool = False,
    runtime_args: Sequence[str] = (),
    presets: Sequence[str] = (),
    wait: bool = False,
    dry_run: bool = False,
) -> SubmittedJob:
    """Pull `image` here, submit a Slurm or HTCondor job that runs `command` in it, and return the job.

    The options are those of `sifman submit`, where `directives` is --set. As in `run`, `check` is the check of the
    image against the GPUs, and a job that fails is no error.
    """
    if isinstance(directives, Mapping):
        directives = [f"{key}={text_of(value, 'a value of directives')}" for key, value in directives.items()]
    job = Job(
        name=_optional_text(name, "name"),
        partition=_optional_text(partition, "partition"),
        account=_optional_text(account, "account"),
        qos=_optional_text(qos, "qos"),
        constraint=_optional_text(constraint, "constraint"),
        dependency=_optional_text(dependency, "dependency"),
        gres=_optional_text(gres, "gres"),
        gpus=_optional_text(gpus, "gpus"),
        min_capability=_optional_text(min_capability, "min_capability"),
        cpus=_count(cpus, "cpus"),
        memory=_optional_text(memory, "memory"),
        disk=_optional_text(disk, "disk"),
        time=_optional_text(time, "time"),
        nodes=_count(nodes, "nodes"),
        tasks=_count(tasks, "tasks"),
        tasks_per_node=_count(ntasks_per_node, "ntasks_per_node"),
        mpi=_optional_text(mpi, "mpi"),
        torchrun=bool(torchrun),
        array=_optional_text(array, "array"),
        each=_optional_text(each, "each"),
        each_line=_optional_text(each_line, "each_line"),
        log=_optional_text(log, "log"),
        inputs=tuple(texts_of(inputs, "inputs")),
        outputs=tuple(texts_of(outputs, "outputs")),
        transfer=transfer,
        directives=texts_of(directives, "directives"),
    )
    request = request_of(
        command,
        binds=binds,
        env=env,
        entrypoint=entrypoint,
        clean_env=clean_env,
        runtime_args=runtime_args,
        presets=presets,
    )
    launch = JobLaunch.spelt_out(request, ExecOptions(gpu=gpu, compat=cuda_compat, check=check, stage=stage))
    session, options = Session.open(os.environ), pull_with_warnings()
    chosen = scheduler_for_jobs(scheduler, session.environ)
    script = sync_and_prepare_job(image_text(image), job, launch, chosen, session, sync_options(options))
    submitted = SubmittedJob(script, None if dry_run else submit_job(script, options))
    if wait and not dry_run:
        submitted.wait()
    return submitted


def _optional_text(value: Word | None, subject: str) -> str | None:
    return None if value is None else text_of(value, subject)


def _count(value: int | None, subject: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise SifmanError(f"{subject} must be a whole number above zero, not {value!r}", code="invalid-argument")
    return value
