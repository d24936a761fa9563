"""The paths that a program is likely to use: those in the job's variables, in its command, and behind links."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sifman._launcher.files import links_in
from sifman._launcher.paths import SCANNED_ENTRIES, paths_in_arguments
from sifman.launch.host import Host

CACHE_VARIABLES = (
    r"XDG_CACHE_HOME|(HF|TORCH|KERAS|SENTENCE_TRANSFORMERS)_HOME|(HF_\w+|HUGGINGFACE_HUB|TRANSFORMERS)_CACHE"
    r"|\w+_CACHE_DIR|CUDA_CACHE_PATH|TORCH_EXTENSIONS_DIR|TFDS_DATA_DIR|MPLCONFIGDIR"
)
"""Matches the variables that tell libraries where to keep what they download or compile."""
_FOLDER_VARIABLES = re.compile(
    r"\w*(SCRATCH|TMPDIR)\w*|TE?MP|WORK|PROJECT|PBS_JOBFS|SLURM_SUBMIT_DIR|PBS_O_WORKDIR|XDG_RUNTIME_DIR|"
    + CACHE_VARIABLES,
)
_RUNTIME_PREFIXES = ("APPTAINER", "SINGULARITY")


@dataclass(frozen=True)
class BindRequest:
    """A path that should work inside the container. The planner decides which binds, if any, that takes."""

    path: str
    reason: str
    may_be_new: bool = False
    """Whether it may be an output that does not exist yet. Its folder is then what must be mounted."""


def requests_from_variables(environ: Mapping[str, str]) -> Iterator[BindRequest]:
    """Yield a request for each folder that TMPDIR, SCRATCH, HF_HOME or a variable like them names."""
    for name, value in sorted(environ.items()):
        if _FOLDER_VARIABLES.fullmatch(name) and not name.startswith(_RUNTIME_PREFIXES) and os.path.isabs(value):
            yield BindRequest(value, f"${name}")


def requests_from_arguments(arguments: Sequence[str], workdir: str, host: Host) -> Iterator[BindRequest]:
    """Yield a request for each part of a command's arguments that may be a path."""
    for path in paths_in_arguments(arguments, workdir, host.resolve):
        yield BindRequest(path, "named in the command", may_be_new=True)


def requests_from_links(workdir: str, listed_as: str) -> Iterator[BindRequest]:
    """Yield a request for each link among the first entries of the working directory, which may be listed as "."."""
    for name in links_in(listed_as, SCANNED_ENTRIES):
        yield BindRequest(os.path.join(workdir, name), f"the link {name} in the working directory")
