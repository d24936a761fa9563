"""What a job runs. There is one record for each way in which its container can be started."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Union


@dataclass(frozen=True)
class SifmanPayload:
    """A call of `sifman run` on the job's node, for a scheduler that does not start containers itself."""

    command: Sequence[str]
    env: Mapping[str, str]
    """The variables that lead sifman to the image's store."""


@dataclass(frozen=True)
class GpuLimits:
    """Which GPUs an image can use. A limit that does not apply is empty or None."""

    min_capability: str
    capability_below: str
    min_cuda: tuple[int, int] | None
    """The CUDA version that the driver must support."""


@dataclass(frozen=True)
class ContainerPayload:
    """An image and a command, for a scheduler that starts the container itself."""

    image: Path
    transfer: bool
    """Whether the scheduler must copy the image to the node."""
    command: Sequence[str]
    """It starts with the image's env program, which sets variables literally and over the image's own."""
    passed_variables: Sequence[str]
    """The variables that the scheduler takes from the submitter's environment, so that no value stands in the file."""
    inputs: Sequence[str]
    """The files and folders that the scheduler must copy to the node."""
    gpu_limits: GpuLimits


Payload = Union[SifmanPayload, ContainerPayload]
