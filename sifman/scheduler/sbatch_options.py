"""A job's options for sbatch: those of its script, outranked by those of `sifman submit`, and those by `--set`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.log import warn_once
from sifman.base.process_id import user_name
from sifman.base.text import excerpt
from sifman.scheduler.job import (
    PLAIN_WORD,
    Directive,
    Job,
    parse_array,
    parse_megabytes,
    parse_time_limit,
    require_one_line,
)
from sifman.scheduler.sbatch_lines import parse_set

_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))
"""The groups of options that ask for one thing in different ways. sbatch refuses two of one group."""


@dataclass(frozen=True)
class SbatchOptions:
    """Options for sbatch, each under its long name. Of two with one name, the later counts."""

    directives: Sequence[Directive]

    @classmethod
    def of(cls, job: Job) -> SbatchOptions:
        """Return all the options of a job."""
        typed = cls([*_from_flags(job), *map(parse_set, job.directives)])
        kept = _not_outranked(job, typed)
        # Slurm takes one list of generic resources, so --gpus joins the script's other ones.
        resources = filter(None, [_gpu_resource(job), job.gres or cls(kept).value("gres")])
        derived = {"output": _log_pattern(job, cls(kept), typed), "gres": ",".join(resources)}
        return cls(
            [
                *(directive for directive in kept if directive.name not in derived),
                *(Directive(name, value) for name, value in derived.items() if value and not typed.has(name)),
                *typed.directives,
            ]
        )

    def has(self, name: str) -> bool:
        """Return whether there is an option of this name."""
        return any(directive.name == name for directive in self.directives)

    def value(self, name: str) -> str:
        """Return the value that sbatch uses for an option. It is empty if there is no such option."""
        return {directive.name: directive.value for directive in self.directives}.get(name) or ""

    def words(self) -> list[str]:
        """Return the options as words of sbatch's command line."""
        return [_spelt(name, value) for name, value in self.directives]

    def lines(self) -> list[str]:
        """Return the options as #SBATCH lines."""
        return [f"#SBATCH {_spelt(name, value and _quoted(name, value))}" for name, value in self.directives]

    @property
    def gpu_requests(self) -> list[str]:
        """Each request for GPUs, as [TYPE:]COUNT or TYPE. A request for one GPU of any type may be empty."""
        resources = filter(_is_gpu, self.value("gres").split(","))
        requests = [resource.partition(":")[2] for resource in resources]
        requests += [request for name in _GPU_OPTIONS for request in self.value(name).split(",") if request]
        return [request for request in requests if request.rpartition(":")[2] != "0"]

    @property
    def counts_tasks(self) -> bool:
        """Whether an option says how many tasks there are."""
        return any(directive.name.startswith("ntasks") for directive in self.directives)

    @property
    def has_several_ranks(self) -> bool:
        """Whether srun may start more than one process."""
        names = {directive.name for directive in self.directives if re.fullmatch("nodes|ntasks.*", directive.name)}
        return any(self.value(name) not in ("1", "1-1") for name in names)

    def log_path(self, job_id: str) -> str:
        """Return the path of a job's output, with a * for each field of the pattern that is not known yet."""
        fields = {"%": "%", "A": job_id, "x": self.value("job-name"), "u": user_name()}
        if not self.has("array"):
            fields["j"] = job_id

        def filled(match: re.Match[str]) -> str:
            text = fields.get(match[2], "*")
            return text.zfill(int(match[1] or 0)) if match[2] in "Aj" and text != "*" else text

        name = re.sub(r"%([0-9]{0,2})(.)", filled, self.value("output"))
        return os.path.abspath(os.path.join(self.value("chdir"), name))


def _from_flags(job: Job) -> list[Directive]:
    """Return the options for the flags of `sifman submit`, apart from the log and the generic resources."""
    if job.array:
        parse_array(job.array)  # only to refuse a faulty list: Slurm reads the text itself
    values = {
        "job-name": job.name,
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "constraint": job.constraint,
        "dependency": job.dependency,
        "cpus-per-task": job.cpus,
        "mem": f"{parse_megabytes('--memory', job.memory)}M" if job.memory else None,
        "tmp": f"{parse_megabytes('--disk', job.disk)}M" if job.disk else None,
        "time": _clock_time(parse_time_limit(job.time)) if job.time else None,
        "nodes": job.nodes,
        "ntasks": job.tasks,
        "ntasks-per-node": job.tasks_per_node,
        "array": job.array.replace(" ", "") if job.array else None,
    }
    return [Directive(name, str(value)) for name, value in values.items() if value]


def _not_outranked(job: Job, typed: SbatchOptions) -> list[Directive]:
    """Return those options of the job's script about which the command line says nothing."""
    outranked = {directive.name for directive in typed.directives}
    for group in _RIVALS:
        if outranked.intersection(group):
            outranked.update(group)
    resources = f"{job.gres or ''},{typed.value('gres')}".split(",")
    are_gpus_typed = job.gpus is not None or any(map(_is_gpu, resources)) or any(map(typed.has, _GPU_OPTIONS))
    if not are_gpus_typed:
        return [directive for directive in job.script_directives if directive.name not in outranked]
    return [
        Directive(name, _without_gpus(value or "") if name == "gres" else value)
        for name, value in job.script_directives
        if name not in (*outranked, *_GPU_OPTIONS)
    ]


def _gpu_resource(job: Job) -> str:
    """Return the generic resource for `--gpus`. It is empty if that asks for none."""
    if not job.gpus or not job.gpu_count:
        return ""
    if any(map(_is_gpu, (job.gres or "").split(","))):
        raise SifmanError("--gpus and --gres both ask for GPUs", "one of them", code="conflicting-options")
    return f"gpu:{job.gpus.strip().removeprefix('gpu:')}"


def _is_gpu(resource: str) -> bool:
    return resource.partition(":")[0].removeprefix("gres/") == "gpu"


def _without_gpus(resources: str) -> str:
    return ",".join(resource for resource in resources.split(",") if not _is_gpu(resource))


def _log_pattern(job: Job, in_script: SbatchOptions, typed: SbatchOptions) -> str:
    """Return the value for `--output`.

    Slurm puts the working directory before a relative name, and then reads % and backslashes in all of it. So a
    working directory that has a % is written out, with the % doubled.
    """
    is_array = job.array or in_script.has("array")
    default = "sifman-%A_%a.log" if is_array else "sifman-%j.log"
    if is_array and job.log and not re.search("%[0-9]*[aj]", job.log):
        warn_once(f"all tasks will write into {excerpt(job.log)}; a %a in that name gives each its own log")
    name = job.log or in_script.value("output") or default
    workdir = os.path.abspath(typed.value("chdir") or in_script.value("chdir"))
    absolute = os.path.join(workdir.replace("%", "%%"), name)
    if "\\" in absolute:
        raise SifmanError(
            f"the log {excerpt(absolute)} has a backslash, which Slurm drops",
            "--log, with an absolute path",
            code="unusable-path",
        )
    # Without the folder, the job would fail without a word.
    for folder in map(os.path.dirname, (name, in_script.value("error"))):
        if folder and "%" not in folder and not os.path.isdir(os.path.join(workdir, folder)):
            raise SifmanError(f"the folder {folder} for the job's log does not exist", code="no-such-file")
    return absolute if "%" in workdir else name


def _spelt(name: str, value: str | None) -> str:
    if len(name) == 1:
        return f"-{name}{value or ''}"
    return f"--{name}" if value is None else f"--{name}={value}"


def _quoted(name: str, value: str) -> str:
    require_one_line(f"the {name}", value, "an #SBATCH line")
    if re.fullmatch(PLAIN_WORD, value):
        return value
    return '"' + re.sub(r'([\\"])', r"\\\1", value) + '"'


def _clock_time(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
