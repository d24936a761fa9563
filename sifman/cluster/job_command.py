"""A job's command, with what decides how often it runs: a sweep, torchrun, or the directives of a user's script."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt
from sifman.cluster.missing_command import require_program
from sifman.cluster.payloads import JobLaunch
from sifman.cluster.user_script import UserScript, find_user_script
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.scheduler.job import Job
from sifman.scheduler.protocol import Scheduler
from sifman.scheduler.sweep import PLACEHOLDER, Sweep, read_sweep

_TORCHRUN_EXAMPLE = "--torchrun IMAGE train.py"


@dataclass(frozen=True)
class JobCommand:
    """The launch that the user has asked for, with the files that were read for it."""

    launch: JobLaunch
    sweep: Sweep | None
    script: UserScript | None

    def with_directives(self, job: Job, scheduler: Scheduler) -> Job:
        """Return the job with the array of the sweep, and with the directives in the script."""
        if self.sweep:
            job = replace(job, array=self.sweep.array)
        return scheduler.with_script(job, self.script.name, self.script.text) if self.script else job

    def launch_in(self, image: LocalImage, job: Job, session: Session, *, is_checked: bool) -> JobLaunch:
        """Return the launch that the job's node carries out. If it `is_checked`, a missing program is refused."""
        words = list(self.launch.request.command)
        if self.script:
            self.script.warn_of_node_programs(image.container)
            if any(directive.name == "chdir" for directive in job.script_directives):
                words[self.script.position] = os.path.abspath(self.script.name)
        if job.torchrun:
            # The program torchrun belongs to the base's Python, which would not see an environment's packages.
            words = [image.container.which("python3", "python") or "python3", "-m", "torch.distributed.run", *words]
        launch = self.launch.with_command(words)
        is_program_known = not (self.sweep and words and PLACEHOLDER in words[0])
        if is_checked and is_program_known:
            require_program(image, launch.request, session)
        return launch


def read_job_command(job: Job, launch: JobLaunch) -> JobCommand:
    """Return the job's command, or raise an error if it does not go with the job's options."""
    if job.torchrun:
        _require_torchrun_script(job, launch)
    sweep = read_sweep(job)
    assignments = [flag for flag in launch.run_flags if flag.startswith("--env=")]
    if sweep and not any(PLACEHOLDER in word for word in (*launch.request.command, *assignments, *job.inputs)):
        if sweep.lines:
            raise SifmanError(
                f"the command has no {PLACEHOLDER} for --each-line to put the lines in",
                f"python train.py {PLACEHOLDER}",
                code="missing-option",
            )
        logger.warning("the command has no %s, so only SIFMAN_TASK_ID tells its tasks apart", PLACEHOLDER)
    if job.array and not sweep and PLACEHOLDER in launch.request.command:
        logger.warning("--array leaves %s as it is; --each puts the task's number there", PLACEHOLDER)
    return JobCommand(launch=launch, sweep=sweep, script=find_user_script(launch.request.command))


def _require_torchrun_script(job: Job, launch: JobLaunch) -> None:
    if job.tasks or job.tasks_per_node:
        raise SifmanError(
            "--torchrun starts one task on each node, so the number of tasks cannot be given",
            "--torchrun IMAGE --nproc_per_node N train.py, for N processes on each node",
            code="conflicting-options",
        )
    if not launch.request.command:
        raise SifmanError("--torchrun needs a script to run", _TORCHRUN_EXAMPLE, code="missing-option")
    program = launch.request.command[0]
    if re.fullmatch(r"python[0-9.]*|torchrun", os.path.basename(program)):
        raise SifmanError(
            f"--torchrun starts Python by itself, so the script comes first, without {excerpt(program)}",
            _TORCHRUN_EXAMPLE,
            code="invalid-argument",
        )
