"""A job as the user asks for it, whatever the scheduler, and how its sizes, times and arrays are read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import NamedTuple

from sifman.base.amounts import parse_period, parse_size
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

TASK_ID = "SIFMAN_TASK_ID"
"""The variable in which each task of an array finds its number."""
PLAIN_WORD = r"[\w%@:,./+=-]+"
"""The pattern of a word that needs no quotes in a batch script or a submit file."""
_MOST_TASKS = 1_000_000
_MEGABYTE = 1 << 20
_OPTION_OF_LIST = {"inputs": "--input", "outputs": "--output", "directives": "--set"}


class Directive(NamedTuple):
    """One option in a scheduler's own language. Its name has no dashes before it."""

    name: str
    value: str | None = None


@dataclass(frozen=True)
class Job:
    """What the options of `sifman submit` ask of the scheduler. Each text is as the user typed it."""

    name: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    dependency: str | None = None
    gpus: str | None = None
    """The GPUs for each node, as [TYPE:]COUNT."""
    gres: str | None = None
    min_capability: str | None = None
    cpus: int | None = None
    memory: str | None = None
    disk: str | None = None
    time: str | None = None
    nodes: int | None = None
    tasks: int | None = None
    tasks_per_node: int | None = None
    mpi: str | None = None
    torchrun: bool = False
    array: str | None = None
    each: str | None = None
    each_line: str | None = None
    log: str | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    transfer: bool | None = None
    directives: Sequence[str] = ()
    """The values of `--set`, which are in the scheduler's own language."""
    script_directives: Sequence[Directive] = ()
    """The directives in the script that the job runs, which all options outrank. Only this field is no option."""

    def as_flags(self) -> list[str]:
        """Return the flags of `sifman submit` that ask for this job."""
        flags = []
        for field in OPTION_FIELDS:
            value, option = getattr(self, field), option_of(field)
            if field in _OPTION_OF_LIST:
                flags += [f"{option}={text}" for text in value]
            elif isinstance(value, bool) and self.is_given(field):
                flags.append(option if value else f"--no-{field}")
            elif self.is_given(field):
                flags.append(f"{option}={value}")
        return flags

    def is_given(self, field: str) -> bool:
        """Return whether the option for a field was given."""
        return bool(getattr(self, field) != getattr(Job, field))

    @property
    def gpu_count(self) -> int:
        """How many GPUs `--gpus` asks for on each node."""
        match = re.fullmatch(r"(?:gpu:)?(?:[\w.-]+:)?([0-9]{1,4})", (self.gpus or "0").strip(), re.ASCII)
        if not match:
            raise SifmanError(
                f"--gpus: '{excerpt(self.gpus or '')}' is not a number, or a type and a number (a100:2)",
                code="invalid-argument",
            )
        return int(match[1])


OPTION_FIELDS = tuple(field.name for field in fields(Job) if field.name != "script_directives")
"""The fields of `Job` that stand for options."""


@dataclass(frozen=True)
class Submitted:
    """A job that a scheduler has accepted. A job's record stores these fields."""

    scheduler: str
    id: str
    log: str
    """The path of the job's output. For an array, a * in it stands for the task."""
    cluster: str = ""
    """The cluster to which the job was sent, if the scheduler has named one. Otherwise it is this machine's."""
    task_count: int = 1
    """How many tasks its array has."""
    array: str = ""
    """The list of those tasks, if the scheduler numbers them in a way of its own."""
    event_log: str = ""
    """The file in which the scheduler notes what becomes of the job, if it keeps one."""


@dataclass(frozen=True)
class TaskArray:
    """The tasks of an array job."""

    numbers: Sequence[int]
    most_at_once: int | None
    """How many of them may run at the same time, if the user has set a limit."""


def option_of(field: str) -> str:
    """Return the option of `sifman submit` for which a field of `Job` stands."""
    if field == "tasks_per_node":
        return "--ntasks-per-node"
    return _OPTION_OF_LIST.get(field, f"--{field.replace('_', '-')}")


def parse_megabytes(option: str, text: str) -> int:
    """Return a size in whole megabytes, as the schedulers count them: 4GB is 4096 MB, and a bare number is MB."""
    try:
        if text.strip().isdecimal():
            return int(text)
        size = parse_size(re.sub(r"(?i)(?<=[kmgtp])i?b\s*$", "", text))  # without its B, a unit is a power of 1024
    except ValueError as error:
        raise SifmanError(f"{option}: '{excerpt(text)}' is not a size such as 4GB", code="invalid-argument") from error
    return (size + _MEGABYTE - 1) // _MEGABYTE


def parse_time_limit(text: str) -> int:
    """Return the seconds in a period such as 2h or 30m, or in one of Slurm's forms, where a bare number is minutes."""
    if match := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7})(?::([0-9]{1,2}))?(?::([0-9]{1,2}))?", text.strip()):
        days, first, second, third = (int(part or 0) for part in match.groups())
        starts_with_hours = match[1] is not None or match[4] is not None
        if starts_with_hours:  # DAYS-HOURS[:MINUTES[:SECONDS]], or HOURS:MINUTES:SECONDS
            return ((days * 24 + first) * 60 + second) * 60 + third
        return first * 60 + second  # MINUTES[:SECONDS]
    try:
        return parse_period(re.sub(r"(?i)(?<=[0-9 ])m$", "min", text.strip()))
    except ValueError as error:
        raise SifmanError(
            f"--time: '{excerpt(text)}' is not a time such as 30:00, 1-12:00:00 or 2h", code="invalid-argument"
        ) from error


def parse_array(text: str, option: str = "--array") -> TaskArray:
    """Return the tasks that a list in Slurm's form stands for, such as 0-9:2,20%4. An error names the `option`."""
    task_list, has_limit, limit = text.replace(" ", "").partition("%")
    ranges = [_task_range(part) for part in task_list.split(",")]
    is_limit_valid = not has_limit or re.fullmatch("[1-9][0-9]{0,6}", limit)
    if not all(ranges) or sum(map(len, ranges)) > _MOST_TASKS or not is_limit_valid:
        raise SifmanError(
            f"{option}: '{excerpt(text)}' is not a list of tasks such as 0-9, 1,3,5 or 0-99%4", code="invalid-argument"
        )
    return TaskArray(
        numbers=list(dict.fromkeys(number for numbers in ranges for number in numbers)),
        most_at_once=int(limit) if has_limit else None,
    )


def format_array(numbers: Iterable[int]) -> str:
    """Return the list in Slurm's form that stands for these tasks, such as 2,5-9."""
    # Within a run of consecutive numbers, each is the same distance from its position.
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda it: it[1] - it[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def require_one_line(label: str, text: str, destination: str) -> None:
    """Refuse a text with a line break. For the message, `label` names the text and `destination` where it would go."""
    if re.search(r"[\n\r\0]", text):
        raise SifmanError(
            f"{label} '{excerpt(text)}' has a line break, which {destination} cannot hold", code="text-would-change"
        )


def _task_range(text: str) -> range:
    """Return the numbers in FIRST[-LAST[:STEP]]. The range is empty if the text has another form."""
    match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?", text)
    if not match:
        return range(0)
    first, last, step = match.groups()
    return range(int(first), int(last or first) + 1, int(step or 1))
