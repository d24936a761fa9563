"""Which of the caller's variables the container sees: the job's, but not the host's software or passwords."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from sifman.base.settings import Settings
from sifman.launch.container_image import ContainerImage

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
INJECTORS = ("APPTAINERENV_", "SINGULARITYENV_")
SEARCH_PATHS = ("PYTHONPATH", "PERL5LIB", "R_LIBS", "NODE_PATH", "CLASSPATH")
"""Their absolute entries are the host's software, and their relative ones the project's own code."""
_VISIBLE = "CUDA_VISIBLE_DEVICES"

_KEPT = {
    "the job's GPUs": "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_MPS_* NVIDIA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES "
    "HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK",
    "from the scheduler": "SLURM_* SLURMD_* PBS_* LSB_* SGE_* NSLOTS _CONDOR_* OMP_NUM_THREADS TMPDIR *SCRATCH",
    "from the MPI launcher": "PMI_* PMIX_* OMPI_* MPI_LOCAL* PALS_* RANK LOCAL_RANK NODE_RANK WORLD_SIZE "
    "LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT",
    "for the fabric": "FI_* UCX_* NCCL_* OFI_NCCL_* MPICH_* MPIR_CVAR_* SLINGSHOT_* PSM2_* PSM3_* GLOO_SOCKET_IFNAME",
    "the site's proxy": "http_proxy https_proxy ftp_proxy all_proxy no_proxy HTTP_PROXY HTTPS_PROXY FTP_PROXY "
    "ALL_PROXY NO_PROXY",
}
_DROPPED = {
    "a registry login": "NGC_API_KEY NGC_CLI_API_KEY DOCKER_USERNAME DOCKER_PASSWORD *_DOCKER_USERNAME "
    "*_DOCKER_PASSWORD DOCKER_AUTH_CONFIG",
    "the host's Python": "PYTHONPATH PYTHONHOME PYTHONSTARTUP PYTHONUSERBASE PYTHONEXECUTABLE PYTHONPLATLIBDIR "
    "PYTHONNOUSERSITE VIRTUAL_ENV VIRTUAL_ENV_* PYENV_* PIP_PREFIX PIP_TARGET JUPYTER_PATH EBPYTHONPREFIXES",
    "the host's conda": "CONDA_* _CONDA_* _CE_CONDA _CE_M MAMBA_*",
    "the host's R": "R_HOME R_LIBS R_LIBS_* R_PROFILE R_PROFILE_* R_ENVIRON R_ENVIRON_*",
    "the host's libraries": "LD_PRELOAD LD_AUDIT LOCPATH GCONV_PATH",
    "the host's software": "PERL5LIB PERL_LOCAL_LIB_ROOT JAVA_HOME CLASSPATH JULIA_LOAD_PATH NODE_PATH "
    "CUDA_HOME CUDA_PATH CUDA_ROOT OPAL_PREFIX MPI_HOME CC CXX FC CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH "
    "LIBRARY_PATH LD_RUN_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH MANPATH",
    "about the host's copy of a fabric library": "NCCL_HOME NCCL_ROOT NCCL_DIR NCCL_VERSION UCX_HOME UCX_ROOT UCX_DIR "
    "UCX_VERSION MPICH_HOME MPICH_ROOT MPICH_DIR MPICH_VERSION MPICH_CC MPICH_CXX MPICH_FC",
    "the host's shell": "BASH_FUNC_* BASH_ENV ENV PROMPT_COMMAND which_declare",
    "the host's modules": "MODULEPATH* MODULES* LOADEDMODULES* _LMFILES_* LMOD_* __LMOD_* __MODULES_* _ModuleTable* "
    "EBROOT* EBVERSION* EBDEVEL*",
}


@dataclass(frozen=True)
class VariableValue:
    value: str
    reason: str


@dataclass
class Variables:
    dropped: dict[str, str] = field(default_factory=dict)
    """With the reason."""
    injected: dict[str, VariableValue] = field(default_factory=dict)
    """Set over the image's values."""
    unset: list[str] = field(default_factory=list)
    """Taken away although the image sets them."""
    replaced: dict[str, VariableValue] = field(default_factory=dict)
    """Given another value on the host, so that the image's own value still wins."""
    prepended: dict[str, VariableValue] = field(default_factory=dict)
    """Search paths that get these entries before whatever the image's scripts give them."""
    dropped_entries: dict[str, str] = field(default_factory=dict)
    """The entries that a search path loses, with the reason."""


def choose_variables(
    environ: Mapping[str, str],
    asked: Mapping[str, str],
    defaults: Mapping[str, VariableValue],
    certificates: Mapping[str, str | None],
    target: ContainerImage,
    settings: Settings,
    *,
    clean: bool,
) -> Variables:
    """`defaults` apply unless the user or the image says otherwise."""
    chosen = Variables()
    for name, value in environ.items():
        kept, dropped = _verdict(name, settings)
        if name in certificates and (clean or name in target.env or certificates[name] is None):
            dropped = "its file is not in the container"
        elif name in certificates:
            chosen.injected[name] = VariableValue(certificates[name] or "", "the host's certificates, mounted there")
        elif kept and NAME.fullmatch(name):
            # The rest arrive by themselves, unless the image has scripts that sifman does not know.
            needed = clean or name in target.env or not target.converted or name == _VISIBLE
            if needed and (name == _VISIBLE or not _is_injected(name, environ)):
                chosen.injected[name] = VariableValue(value, kept)
        if dropped:
            chosen.dropped[name] = dropped

    for name, default in defaults.items():
        from_host = name in environ and name not in chosen.dropped and not clean
        if not (from_host or name in chosen.injected or name in target.env or _is_injected(name, environ)):
            chosen.injected[name] = default
    chosen.injected |= {name: VariableValue(value, "asked for") for name, value in asked.items()}
    if _VISIBLE in target.env and _VISIBLE not in chosen.injected and not _is_injected(_VISIBLE, environ):
        chosen.unset.append(_VISIBLE)
    for name in chosen.injected:
        chosen.dropped |= {prefix + name: "overridden" for prefix in INJECTORS if prefix + name in environ}
    return chosen


def is_ruled_by_user(name: str, environ: Mapping[str, str], settings: Settings) -> bool:
    """Return whether the settings, or a variable such as APPTAINERENV_NAME, say what becomes of this one."""
    return _matches(name, (*settings.drop_env, *settings.keep_env)) or _is_injected(name, environ)


def is_registry_login(name: str) -> bool:
    return _matches(name, _DROPPED["a registry login"].split())


def _verdict(name: str, settings: Settings) -> tuple[str | None, str | None]:
    """Why a variable is kept, or why it is dropped. The settings outrank the built-in lists."""
    if _matches(name, settings.drop_env):
        return None, "in the setting drop_env"
    if _matches(name, settings.keep_env):
        return "in the setting keep_env", None
    if name.startswith(INJECTORS):
        return None, None
    dropped = next((reason for reason, patterns in _DROPPED.items() if _matches(name, patterns.split())), None)
    kept = next((reason for reason, patterns in _KEPT.items() if _matches(name, patterns.split())), None)
    return (None, dropped) if dropped else (kept, None)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Compiling a pattern is slow, so a name must first show its longest stretch without wildcards."""
    fitting = (pattern for pattern in patterns if _literal(pattern) in name)
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in fitting)


@functools.cache
def _literal(pattern: str) -> str:
    return max(pattern.replace("?", "*").split("*"), key=len)


def _is_injected(name: str, environ: Mapping[str, str]) -> bool:
    return any(prefix + name in environ for prefix in INJECTORS)
