"""What a job runs. There is one record for each way in which its container can be started."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Union

from sifman.scheduler.log_header import LogHeader
from sifman.scheduler.sweep import Sweep, Word


@dataclass(frozen=True)
class SifmanPayload:
    """A call of `sifman run` on the job's node, for a scheduler that does not start containers itself."""

    command: Sequence[Word]
    env: Mapping[str, str]
    """The variables that lead sifman to the image's store."""
    header: LogHeader
    sweep: Sweep | None
    """What takes the place of the placeholders in the command, if it has any."""
    has_whole_nodes: bool
    """Whether the job has its nodes' GPUs although the scheduler grants none."""


@dataclass(frozen=True)
class GpuLimits:
    """Which GPUs an image can use. A limit that does not apply is empty or None."""

    min_capability: str
    capability_below: str
    min_cuda: tuple[int, int] | None
    """The CUDA version that the driver must support."""


@dataclass(frozen=True)
class ContainerTask:
    """What one start of a container runs, and the files that travel with it."""

    arguments: Sequence[str]
    """The arguments of the image's env program: assignments of variables, and then the command."""
    inputs: Sequence[str]
    """The files, folders and addresses that the scheduler must copy to the node."""
    outputs: Sequence[str]
    """The only paths that come back. If there are none, all new files do."""
    line: str = ""
    """The task's line, with `--each-line`."""


@dataclass(frozen=True)
class ContainerPayload:
    """An image and a command, for a scheduler that starts the container itself."""

    image: str
    """The image's path, or an address from which the node fetches it."""
    transfer: bool
    """Whether the scheduler must copy the image to the node."""
    env_program: str
    """The image's env program, which sets variables literally and over the image's own."""
    tasks: Sequence[ContainerTask]
    """One for each task of a sweep, in the order of its array. Any other job has one, which all its tasks share."""
    passed_variables: Sequence[str]
    """The variables that the scheduler takes from the submitter's environment, so that no value stands in the file."""
    gpu_limits: GpuLimits
    header: LogHeader | None
    """It is None if the image has no shell to print it."""


Payload = Union[SifmanPayload, ContainerPayload]
