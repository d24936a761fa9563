"""The text of a Slurm batch script: its #SBATCH lines, and the shell code that starts `sifman run` under srun."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import format_size
from sifman.scheduler.job import TASK_ID, Job
from sifman.scheduler.payload import SifmanPayload
from sifman.scheduler.sbatch_options import SbatchOptions
from sifman.scheduler.sweep import PLACEHOLDER, Sweep, Template, Word

TORCHRUN_VARIABLES = ("PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT")
"""The variables that the script sets for torchrun, which takes them as the defaults of its options."""

_LARGEST_SCRIPT_BYTES = 4_000_000
"""Slurm's default for max_script_size is a little more."""
_MEETING_POINT = """
# Where the ranks meet, and which one each is. Values that are set already stay.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | sed -n 's/^ *NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR="${MASTER_ADDR:-${address:-$first}}"
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
"""
_RANKS = """\
ranked='export RANK="${RANK:-$SLURM_PROCID}" LOCAL_RANK="${LOCAL_RANK:-$SLURM_LOCALID}"
    export NODE_RANK="${NODE_RANK:-$SLURM_NODEID}" WORLD_SIZE="${WORLD_SIZE:-$SLURM_NTASKS}"; exec "$@"'
"""
_LAUNCHERS = """\
# torchrun takes the defaults of its options from the variables that start with PET_.
export PET_MASTER_ADDR="$MASTER_ADDR" PET_MASTER_PORT="$MASTER_PORT" PET_NNODES="$SLURM_JOB_NUM_NODES"
ranked='export NODE_RANK="$SLURM_NODEID" PET_NODE_RANK="$SLURM_NODEID"
    export PET_NPROC_PER_NODE="{workers}"; exec "$@"'
"""
# If one launcher fails, the others would wait for it until their time is up.
_ONE_TASK_ON_EACH_NODE = '--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1'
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
_START_ONCE = """
# As under sbatch, the user's script runs once, with all that the job has on its first node.
exec {run}
"""


def batch_script(job: Job, comment: str, payload: SifmanPayload) -> str:
    """Return the script for sbatch. It needs no options beside its own lines, so it can be submitted by hand."""
    options, sweep = SbatchOptions.of(job), payload.sweep
    lines = ["#!/bin/sh", *options.lines(), "", f"# {comment}"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in payload.env.items()]
    task = line = ""
    if options.has("array"):
        task = "$SLURM_ARRAY_TASK_ID"
        lines.append(f'export {TASK_ID}="{task}"')
    if sweep and sweep.lines:
        line = "$sifman_line"
        lines += _choice_of_line(sweep)
    header = payload.header.shell_commands(node="$SLURM_JOB_NODELIST", task=task, line=line)
    lines += ["", "# The start of the log says what ran.", "(", *(f"    {command}" for command in header), ")"]

    run = " ".join(_quoted(word, line or task) for word in payload.command)
    script = "\n".join(lines) + "\n" + _start(job, options, payload, run)
    if len(os.fsencode(script)) > _LARGEST_SCRIPT_BYTES:
        raise SifmanError(
            f"the job's script is over Slurm's limit of {format_size(_LARGEST_SCRIPT_BYTES)}",
            "several jobs, each with a part of the file of --each-line",
            code="over-limit",
        )
    return script


def _start(job: Job, options: SbatchOptions, payload: SifmanPayload, run: str) -> str:
    """Return the end of the script, which starts the command line `run` as often as the job asks."""
    srun = "srun --export=ALL"
    if job.mpi:
        srun += " " + shlex.quote(f"--mpi={job.mpi}")
    ranked = '/bin/sh -c "$ranked" sifman'
    if job.torchrun:
        granted_gpus = f"${{SLURM_GPUS_ON_NODE:-{job.gpu_count or 1}}}"
        launchers = _LAUNCHERS.format(workers="gpu" if payload.has_whole_nodes else granted_gpus)
        return _MEETING_POINT + launchers + _START.format(srun=f"{srun} {_ONE_TASK_ON_EACH_NODE} {ranked}", run=run)
    if not options.has_several_ranks:
        return _START.format(srun=srun, run=run)
    if job.script_directives and not SbatchOptions.of(replace(job, script_directives=())).counts_tasks:
        logger.warning("the script runs once, on the job's first node; --tasks N would start it N times")
        return _START_ONCE.format(run=run)
    return _MEETING_POINT + _RANKS + _START.format(srun=f"{srun} {ranked}", run=run)


def _choice_of_line(sweep: Sweep) -> list[str]:
    """Return the shell code that gives each task its line. The lines stand in it, so the job needs no other file."""
    cases = [f"    {number}) sifman_line={shlex.quote(line)} ;;" for number, line in sweep.values().items()]
    return [
        'case "$SLURM_ARRAY_TASK_ID" in',
        *cases,
        '    *) echo "sifman: there is no line for task $SLURM_ARRAY_TASK_ID" >&2; exit 125 ;;',
        "esac",
    ]


def _quoted(word: Word, value: str) -> str:
    """Return a word for the shell. In a template, the expression `value` takes the place of each placeholder."""
    if not isinstance(word, Template):
        return shlex.quote(word)
    return f'"{value}"'.join(shlex.quote(piece) if piece else "" for piece in word.text.split(PLACEHOLDER))
