"""Slurm: the batch script, submitting it, and waiting for its end."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt, format_duration
from sifman.scheduler.commands import call, is_unknown_job
from sifman.scheduler.job import TASK_ID, Job, Submitted, array_tasks, megabytes, require_one_line, seconds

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
_WAITING = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT")
_LONGEST_POLL = 10
SILENCE_SECONDS = 3600
"""How long `wait` goes on while the controller does not answer."""
_OF_A_JOB = (
    r"SLURM_(?!CONF|JWT$|CLUSTERS$)\w+|SLURMD_\w+|SRUN_\w+|PMIX?_(?!MCA_)\w+|(CUDA|ROCR|HIP)_VISIBLE_DEVICES"
    rf"|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_ADDR|{TASK_ID}"
)


def script(job: Job, about: str, run: Sequence[str], env: Mapping[str, str]) -> str:
    directives = list(_directives(job))
    lines = ["#!/bin/sh", *(f"#SBATCH {line}" for line in directives), "", f"# {about}"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    if any(line.startswith(("--array", "-a")) for line in directives):
        lines.append(f'export {TASK_ID}="$SLURM_ARRAY_TASK_ID"')
    several = any(re.match(r"(--nodes|--ntasks[\w-]*|-N|-n)[= ]?(?!1$)[0-9]", line) for line in directives)
    srun = shlex.join(["srun", "--export=ALL", *[f"--mpi={job.mpi}"] * bool(job.mpi)])
    start = _START.format(srun=srun + ' /bin/sh -c "$ranked" sifman' * several, run=shlex.join(run))
    return "\n".join(lines) + "\n" + _RENDEZVOUS * several + start


def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without what belongs to the job that we are in, such as Jupyter's or salloc's.

    A new job inherits it all. Its srun would take the outer job's tasks, CPUs and GPUs for its own.
    """
    outer = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")
    if not outer:
        return dict(environ)
    kept = {name: value for name, value in environ.items() if not re.fullmatch(_OF_A_JOB, name)}
    folder = kept.get("TMPDIR", "")
    if folder == environ.get("SLURM_TMPDIR") or outer in re.findall("[0-9]+", os.path.basename(folder.rstrip("/"))):
        kept.pop("TMPDIR", None)  # it goes when the outer job ends
    return kept


def wants_gpus(job: Job) -> bool:
    return bool(job.gpu_count) or any(re.match(r"--(gres=\"?gpu|gpus)|-G", line) for line in _directives(job))


def partitions_of(job: Job) -> list[str]:
    """Empty for the default one."""
    given = [line.partition("=")[2].strip('"') for line in _directives(job) if line.startswith("--partition=")]
    named = given[-1] if given else os.environ.get("SBATCH_PARTITION", "")
    return [name for name in named.split(",") if name]


def submit(text: str, job: Job, environ: Mapping[str, str]) -> Submitted:
    # Variables such as SBATCH_PARTITION would outrank the script's lines, so these go on the command line too.
    flags = [word for line in _directives(job) for word in shlex.split(line)]
    answer = call(["sbatch", "--parsable", *flags], env=environ, input=os.fsencode(text))
    found = re.search(r"(?m)^([0-9]+)(;\S+)?$", answer)
    if not found:
        raise SifmanError(f"sbatch gave no job id: {excerpt(answer)}", code="scheduler-failed")
    pattern = [flag.partition("=")[2] for flag in flags if flag.startswith("--output=")][-1]
    is_array = any(flag.startswith(("--array", "-a")) for flag in flags)
    name = [flag.partition("=")[2] for flag in flags if flag.startswith("--job-name=")][-1]
    values = {"%": "%", "A": found[1], "j": "*" if is_array else found[1], "x": name}
    log = re.sub(r"%[0-9]*(.)", lambda field: values.get(field[1], "*"), pattern)
    return Submitted("slurm", found[1], os.path.abspath(log))


def wait(job: Submitted) -> int:
    """The highest status of its tasks. Slurm forgets each one some minutes after its end."""
    worst, pause, silent_since = None, 0.2, None
    while True:
        try:
            shown = call(["scontrol", "show", "job", job.id])
            silent_since = None
        except SifmanError as error:
            if is_unknown_job(error):
                raise SifmanError(
                    f"Slurm has forgotten job {job.id}", f"sacct -j {job.id}", code="job-forgotten"
                ) from error
            if silent_since is None:  # the controller is busy, or restarting
                silent_since = time.monotonic()
                logger.warning("%s; still waiting for job %s", error, job.id)
            elif time.monotonic() - silent_since > SILENCE_SECONDS:
                message = (
                    f"Slurm has not answered for {format_duration(SILENCE_SECONDS)}, and job {job.id} may still run"
                )
                raise SifmanError(message, f"squeue -j {job.id}", code="scheduler-silent") from error
            shown = ""
        tasks = re.findall(r"(?m)^ +JobState=(\w+).*\n(?:.*\n)*? +Requeue=.* ExitCode=([0-9]+):([0-9]+)", shown)
        waiting = [state for state, *_ in tasks if state in _WAITING or state.startswith(("REQUEUE", "RES"))]
        for state, code, signal in (task for task in tasks if task[0] not in waiting):
            status = int(code) or (128 + int(signal) % 128 if int(signal) else int(state != "COMPLETED"))
            worst = max(worst or 0, status)
        if worst is not None and tasks and not waiting:
            return worst
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_POLL)


def _directives(job: Job) -> Iterator[str]:
    if job.array:
        array_tasks(job.array)
    values = {
        "job-name": job.name,
        "output": _log(job),
        "partition": job.partition,
        "account": job.account,
        "gres": f"gpu:{job.gpus.strip().removeprefix('gpu:')}" if job.gpus and job.gpu_count else None,
        "cpus-per-task": job.cpus,
        "mem": job.memory and f"{megabytes('--memory', job.memory)}M",
        "tmp": job.disk and f"{megabytes('--disk', job.disk)}M",
        "time": job.time and _clock(seconds(job.time)),
        "nodes": job.nodes,
        "ntasks": job.tasks,
        "array": job.array and job.array.replace(" ", ""),
    }
    yield from (f"--{key}={_quoted(key, str(value))}" for key, value in values.items() if value)
    for directive in job.directives:
        found = re.fullmatch(
            r"(?:#SBATCH\s+)?(-{0,2})([A-Za-z][\w-]*)(?:(?:\s*=\s*|\s+)(.*))?", directive.strip(), re.S
        )
        if not found:
            raise SifmanError(
                f"--set: '{excerpt(directive)}' is not an option of sbatch", "--set qos=high", code="invalid-argument"
            )
        flag = f"-{found[2]}" if found[1] == "-" or len(found[2]) == 1 else f"--{found[2]}"
        value = "" if found[3] is None else _quoted(found[2], found[3])
        yield flag + ("=" if flag.startswith("--") else " ") + value if value else flag


def _log(job: Job) -> str:
    """Slurm puts the working directory before a relative name, and then reads % and backslashes in all of it."""
    name = job.log or ("sifman-%A_%a.log" if job.array else "sifman-%j.log")
    whole = os.path.join(os.getcwd().replace("%", "%%"), name)
    if "\\" in whole:
        raise SifmanError(
            f"the log {excerpt(whole)} has a backslash, which Slurm drops",
            "--log, with an absolute path",
            code="unusable-path",
        )
    if "%" not in os.path.dirname(name) and not os.path.isdir(folder := os.path.dirname(name) or "."):
        raise SifmanError(
            f"--log: the folder {folder} does not exist", code="no-such-file"
        )  # the job would fail without a word
    return whole if "%" in os.getcwd() else name


def _quoted(key: str, value: str) -> str:
    require_one_line(f"the {key}", value, "an #SBATCH line")
    return value if re.fullmatch(r"[\w%@:,./+=-]+", value) else '"' + re.sub(r'([\\"])', r"\\\1", value) + '"'


def _clock(total: int) -> str:
    return f"{total // 3600}:{total // 60 % 60:02}:{total % 60:02}"
