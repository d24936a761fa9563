"""A job as the user asks for it, whatever the scheduler."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.amounts import parse_period, parse_size
from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

TASK_ID = "SIFMAN_TASK_ID"
_MOST_TASKS = 1_000_000


@dataclass(frozen=True)
class Job:
    name: str | None = None
    partition: str | None = None
    account: str | None = None
    gpus: str | None = None
    """[TYPE:]COUNT, for each node."""
    min_capability: str | None = None
    cpus: int | None = None
    memory: str | None = None
    disk: str | None = None
    time: str | None = None
    nodes: int | None = None
    tasks: int | None = None
    mpi: str | None = None
    array: str | None = None
    log: str | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    transfer: bool | None = None
    directives: Sequence[str] = ()

    @property
    def gpu_count(self) -> int:
        found = re.fullmatch(r"(?:gpu:)?(?:[\w.-]+:)?([0-9]{1,4})", (self.gpus or "0").strip(), re.ASCII)
        if not found:
            raise SifmanError(
                f"--gpus: '{excerpt(self.gpus or '')}' is not a number, or a type and a number (a100:2)",
                code="invalid-argument",
            )
        return int(found[1])


@dataclass(frozen=True)
class Submitted:
    scheduler: str
    id: str
    log: str
    """For an array, * stands for the task."""


def megabytes(option: str, text: str) -> int:
    """As both schedulers count: 4GB is 4096 MB, and a bare number is MB."""
    try:
        return (
            int(text)
            if text.strip().isdecimal()
            else -(-parse_size(re.sub(r"(?i)(?<=[kmgtp])i?b\s*$", "", text)) >> 20)
        )
    except ValueError as error:
        raise SifmanError(f"{option}: '{excerpt(text)}' is not a size such as 4GB", code="invalid-argument") from error


def seconds(text: str) -> int:
    """Slurm's forms, where a bare number is minutes; or a period such as 2h or 30m."""
    found = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7})(?::([0-9]{1,2}))?(?::([0-9]{1,2}))?", text.strip())
    if found:
        days, first, second, third = (int(part or 0) for part in found.groups())
        return ((days * 24 + first) * 60 + second) * 60 + third if found[1] or found[4] else first * 60 + second
    try:
        return parse_period(re.sub(r"(?i)(?<=[0-9 ])m$", "min", text.strip()))
    except ValueError as error:
        raise SifmanError(
            f"--time: '{excerpt(text)}' is not a time such as 30:00, 1-12:00:00 or 2h", code="invalid-argument"
        ) from error


def array_tasks(text: str) -> tuple[list[int], int | None]:
    """The numbers in Slurm's form, such as 0-9:2,20%4, and how many may run at once."""
    ranges, percent, limit = text.replace(" ", "").partition("%")
    parts = [re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?", item) for item in ranges.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1, int(part[3] or 1)) for part in parts if part]
    is_limit = re.fullmatch("[1-9][0-9]{0,6}", limit)
    if len(spans) < len(parts) or not all(spans) or sum(map(len, spans)) > _MOST_TASKS or (percent and not is_limit):
        raise SifmanError(
            f"--array: '{excerpt(text)}' is not a list of tasks such as 0-9, 1,3,5 or 0-99%4", code="invalid-argument"
        )
    return list(dict.fromkeys(task for span in spans for task in span)), int(limit) if percent else None


def require_one_line(what: str, text: str, where: str) -> str:
    if re.search(r"[\n\r\0]", text):
        raise SifmanError(
            f"{what} '{excerpt(text)}' has a line break, which {where} cannot hold", code="text-would-change"
        )
    return text
