"""A sweep: an array whose tasks each get a number, or a line of a file, in the place of {}."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Union

from sifman.base.errors import SifmanError
from sifman.base.limits import COMMAND_BYTES
from sifman.base.text import format_count, format_size
from sifman.base.textfile import read_text
from sifman.scheduler.job import Job, parse_array

PLACEHOLDER = "{}"
_MOST_TASKS = 100_000


@dataclass(frozen=True)
class Template:
    """A word in which each task of a sweep puts its own value in the place of every {}."""

    text: str


Word = Union[str, Template]


@dataclass(frozen=True)
class Sweep:
    """The tasks that `--each` or `--each-line` asks for."""

    array: str
    """Their numbers, in the form of `--array`."""
    lines: Sequence[str] = ()
    """The lines of the file that are not blank, of which task 1 gets the first. `--each` has none."""

    def values(self) -> dict[int, str]:
        """Return what stands for {} in each task, keyed by the task's number."""
        numbers = parse_array(self.array).numbers
        return {number: self.lines[number - 1] if self.lines else str(number) for number in numbers}


def read_sweep(job: Job) -> Sweep | None:
    """Return the job's sweep, if it has one. The file is read now, so that a later edit does not change the job."""
    if job.each is not None and job.each_line is not None:
        raise SifmanError("--each and --each-line exclude each other", code="conflicting-options")
    if job.each is not None:
        sweep = _sweep_of_numbers(job.each, job.array)
    elif job.each_line is not None:
        sweep = _sweep_of_lines(Path(job.each_line), job.array)
    else:
        return None
    if PLACEHOLDER in (job.log or ""):
        raise SifmanError(
            f"--log cannot hold {PLACEHOLDER}",
            "%a on Slurm, which is the task's number; HTCondor numbers the logs by itself",
            code="invalid-argument",
        )
    return sweep


def _sweep_of_numbers(each: str, chosen_tasks: str | None) -> Sweep:
    """Return the sweep over a list of numbers: over all of them, or over those that `--array` has chosen."""
    numbers = parse_array(each, "--each").numbers
    _require_few_enough(len(numbers), "--each")
    if chosen_tasks and (strays := set(parse_array(chosen_tasks).numbers).difference(numbers)):
        raise SifmanError(f"--array: there is no task {min(strays)} in --each {each}", code="invalid-argument")
    return Sweep(array=chosen_tasks or each)


def _sweep_of_lines(file: Path, chosen_tasks: str | None) -> Sweep:
    """Return the sweep over a file's lines: over all of them, or over those that `--array` has chosen."""
    lines = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if len(os.fsencode(line)) > COMMAND_BYTES:
            raise SifmanError(
                f"{file}, line {number}: it is over the limit of {format_size(COMMAND_BYTES)} for one argument",
                code="over-limit",
            )
        if line.strip():
            lines.append(line)
    if not lines:
        raise SifmanError(f"--each-line: {file} has no lines", code="invalid-argument")
    _require_few_enough(len(lines), f"--each-line: {file}")
    if chosen_tasks:
        for number in parse_array(chosen_tasks).numbers:
            if not 1 <= number <= len(lines):
                raise SifmanError(
                    f"--array: there is no task {number}, because {file} has {format_count(len(lines), 'line')}",
                    f"--array 1-{len(lines)}",
                    code="invalid-argument",
                )
    return Sweep(array=chosen_tasks or f"1-{len(lines)}", lines=lines)


def _require_few_enough(count: int, subject: str) -> None:
    if count > _MOST_TASKS:
        raise SifmanError(
            f"{subject} makes {count} tasks, and the limit is {_MOST_TASKS}",
            "several jobs, or more work in each task",
            code="over-limit",
        )
