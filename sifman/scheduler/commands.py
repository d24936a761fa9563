"""Calling the schedulers' commands."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence

from sifman.base.errors import SifmanError
from sifman.base.log import ignoring
from sifman.base.programs import find_program, run_command
from sifman.base.text import excerpt

_SECONDS = 120
BRIEF_SECONDS = 5


def call(
    argv: Sequence[str], *, env: Mapping[str, str] = os.environ, input: bytes = b"", seconds: float = _SECONDS
) -> str:
    if not find_program(argv[0], env):
        raise SifmanError(
            f"there is no {argv[0]} on PATH", "a login node of the cluster, or --scheduler", code="no-scheduler"
        )
    answer = run_command(argv, seconds, env=env, input=input)
    if answer.status != 0:
        said = " ".join(re.sub(rf"(?m)^{argv[0]}: (error: )?", "", answer.err).split()) or answer.complaint
        raise SifmanError(f"{argv[0]} failed: {excerpt(said, 400)}", code="scheduler-failed")
    return answer.out


def is_unknown_job(error: SifmanError) -> bool:
    return "Invalid job id" in str(error)


def slurm_cluster() -> str | None:
    return slurm_settings().get("ClusterName")


@functools.cache
def slurm_settings() -> Mapping[str, str]:
    with ignoring(SifmanError):
        return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", call(["scontrol", "show", "config"], seconds=BRIEF_SECONDS)))
    return {}
