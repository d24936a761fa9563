"""What a container needs as one rank of an MPI job: the launcher's folders, and shared memory with its neighbours."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from sifman.launch.bind_requests import BindRequest
from sifman.launch.variables import VariableValue

_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
_PMIX_FOLDER = re.compile(r"PMIX_\w*(TMPDIR|BASE_PATH|NSDIR|PROCDIR)")
_WITHOUT_ACCESS_TO_NEIGHBOURS = {
    "UCX_POSIX_USE_PROC_LINK": "n",
    "FI_SHM_DISABLE_CMA": "1",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "MV2_SMP_USE_CMA": "0",
    "PSM2_KASSIST_MODE": "none",
    "PSM3_KASSIST_MODE": "none",
}
"""With these, each library copies through /dev/shm, and does not reach into another process or its descriptors."""


def is_rank(environ: Mapping[str, str]) -> bool:
    """Return whether an MPI launcher has started this process."""
    return any(name in environ for name in _RANK_VARIABLES)


def requests_of_launcher(environ: Mapping[str, str]) -> Iterator[BindRequest]:
    """Yield a request for each folder through which PMIx talks to a rank. Without them, each rank is a job alone."""
    for name, value in sorted(environ.items()):
        if _PMIX_FOLDER.fullmatch(name) and os.path.isabs(value):
            yield BindRequest(os.path.normpath(value), f"${name}")


def shared_memory_defaults() -> dict[str, VariableValue]:
    """Return the variables with which ranks share memory although each has a user namespace of its own."""
    reason = "ranks in separate user namespaces can share memory only this way"
    return {name: VariableValue(value, reason) for name, value in _WITHOUT_ACCESS_TO_NEIGHBOURS.items()}
