"""The text of a Slurm batch script: its #SBATCH lines, and the shell code that starts `sifman run` under srun."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt
from sifman.scheduler.job import (
    PLAIN_WORD,
    TASK_ID,
    Job,
    parse_array,
    parse_megabytes,
    parse_time_limit,
    require_one_line,
)
from sifman.scheduler.payload import SifmanPayload

_RENDEZVOUS = """
# Where the ranks meet, and which one each is. Values that are set already stay.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | sed -n 's/^ *NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR="${MASTER_ADDR:-${address:-$first}}"
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
ranked='export RANK="${RANK:-$SLURM_PROCID}" LOCAL_RANK="${LOCAL_RANK:-$SLURM_LOCALID}"
    export WORLD_SIZE="${WORLD_SIZE:-$SLURM_NTASKS}"; exec "$@"'
"""
_START = """
# A signal for this script alone (--signal=B:..., scancel --batch) goes on to the program.
job=$SLURM_JOB_ID
# The id of an array's last task also stands for the whole array.
[ "$job" != "${{SLURM_ARRAY_JOB_ID:-}}" ] || job="$SLURM_ARRAY_JOB_ID"_"$SLURM_ARRAY_TASK_ID"
for signal in TERM INT HUP USR1 USR2; do
    trap "scancel --quiet --signal=$signal $job" "$signal"
done

[ -z "${{SLURM_CPUS_PER_TASK:-}}" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
{srun} \\
    {run} &
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
exit "$status"
"""


def batch_script(job: Job, comment: str, payload: SifmanPayload) -> str:
    """Return the script for sbatch. It needs no options beside its own lines, so it can be submitted by hand."""
    options = sbatch_options(job)
    lines = ["#!/bin/sh", *(f"#SBATCH {option}" for option in options), "", f"# {comment}"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in payload.env.items()]
    if is_array(options):
        lines.append(f'export {TASK_ID}="$SLURM_ARRAY_TASK_ID"')
    script = "\n".join(lines) + "\n"

    srun = "srun --export=ALL"
    if job.mpi:
        srun += " " + shlex.quote(f"--mpi={job.mpi}")
    if _has_several_ranks(options):
        script += _RENDEZVOUS
        srun += ' /bin/sh -c "$ranked" sifman'
    return script + _START.format(srun=srun, run=shlex.join(payload.command))


def sbatch_options(job: Job) -> list[str]:
    """Return the job's options, each quoted for an #SBATCH line. The user's directives come last, and so they win."""
    if job.array:
        parse_array(job.array)  # only to refuse a faulty list: Slurm reads the text itself
    values = {
        "job-name": job.name,
        "output": _log_pattern(job),
        "partition": job.partition,
        "account": job.account,
        "gres": f"gpu:{job.gpus.strip().removeprefix('gpu:')}" if job.gpus and job.gpu_count else None,
        "cpus-per-task": job.cpus,
        "mem": f"{parse_megabytes('--memory', job.memory)}M" if job.memory else None,
        "tmp": f"{parse_megabytes('--disk', job.disk)}M" if job.disk else None,
        "time": _clock_time(parse_time_limit(job.time)) if job.time else None,
        "nodes": job.nodes,
        "ntasks": job.tasks,
        "array": job.array.replace(" ", "") if job.array else None,
    }
    options = [f"--{key}={_quoted(key, str(value))}" for key, value in values.items() if value]
    return options + [_option_from(directive) for directive in job.directives]


def is_array(options: Sequence[str]) -> bool:
    """Return whether these options of sbatch make an array job."""
    return any(option.startswith(("--array", "-a")) for option in options)


def _has_several_ranks(options: Sequence[str]) -> bool:
    return any(re.match(r"(--nodes|--ntasks[\w-]*|-N|-n)[= ]?(?!1$)[0-9]", option) for option in options)


def _option_from(directive: str) -> str:
    """Return the option for a value of `--set`, which may be spelt `qos=high`, `--qos high` or `#SBATCH -q high`."""
    match = re.fullmatch(r"(?:#SBATCH\s+)?(-{0,2})([A-Za-z][\w-]*)(?:(?:\s*=\s*|\s+)(.*))?", directive.strip(), re.S)
    if not match:
        raise SifmanError(
            f"--set: '{excerpt(directive)}' is not an option of sbatch", "--set qos=high", code="invalid-argument"
        )
    dashes, key, value = match.groups()
    if dashes == "-" or len(key) == 1:
        flag, separator = f"-{key}", " "
    else:
        flag, separator = f"--{key}", "="
    return flag if value is None else flag + separator + _quoted(key, value)


def _log_pattern(job: Job) -> str:
    """Return the value for `--output`.

    Slurm puts the working directory before a relative name, and then reads % and backslashes in all of it. So a
    working directory that has a % is written out, with the % doubled.
    """
    name = job.log or ("sifman-%A_%a.log" if job.array else "sifman-%j.log")
    workdir = os.getcwd()
    absolute = os.path.join(workdir.replace("%", "%%"), name)
    if "\\" in absolute:
        raise SifmanError(
            f"the log {excerpt(absolute)} has a backslash, which Slurm drops",
            "--log, with an absolute path",
            code="unusable-path",
        )
    folder = os.path.dirname(name) or "."
    if "%" not in folder and not os.path.isdir(folder):  # the job would fail without a word
        raise SifmanError(f"--log: the folder {folder} does not exist", code="no-such-file")
    return absolute if "%" in workdir else name


def _quoted(key: str, value: str) -> str:
    require_one_line(f"the {key}", value, "an #SBATCH line")
    if re.fullmatch(PLAIN_WORD, value):
        return value
    return '"' + re.sub(r'([\\"])', r"\\\1", value) + '"'


def _clock_time(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
