"""Which of the caller's variables the container sees: the job's, but not the host's software or passwords."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from sifman.base.settings import Settings
from sifman.launch.container_image import ContainerImage

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
"""Matches a name that a shell takes for a variable."""
INJECTORS = ("APPTAINERENV_", "SINGULARITYENV_")
"""The prefixes with which a variable outside tells the runtime to set one inside, over the image's value."""
SEARCH_PATHS = ("PYTHONPATH", "PERL5LIB", "R_LIBS", "NODE_PATH", "CLASSPATH")
"""Their absolute entries are the host's software, and their relative ones the project's own code."""
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_GPU_LISTS = (_VISIBLE_DEVICES, "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
"""The variables that say which GPUs a program uses. An image's own value must never stand in for the job's."""
_WILDCARD = re.compile(r"[*?[]")

_REGISTRY_LOGINS = (
    "NGC_API_KEY NGC_CLI_API_KEY DOCKER_USERNAME DOCKER_PASSWORD *_DOCKER_USERNAME *_DOCKER_PASSWORD DOCKER_AUTH_CONFIG"
)
# Each of these two tables maps a reason to patterns for names, which are separated by spaces.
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
    "a registry login": _REGISTRY_LOGINS,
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
    """The value that sifman gives a variable, and the reason in words for the user."""

    value: str
    reason: str


@dataclass
class Variables:
    """How the container's variables differ from what the runtime would make of the caller's. Names are the keys."""

    dropped: dict[str, str] = field(default_factory=dict)
    """The caller's variables that stay out, each with the reason."""
    injected: dict[str, VariableValue] = field(default_factory=dict)
    """The variables that are set over the image's values."""
    unset: list[str] = field(default_factory=list)
    """The variables that are taken away although the image sets them."""
    replaced: dict[str, VariableValue] = field(default_factory=dict)
    """The variables that get another value on the host, so that the image's own value still wins."""
    prepended: dict[str, VariableValue] = field(default_factory=dict)
    """The search paths that get these entries before whatever the image's scripts give them."""
    dropped_entries: dict[str, str] = field(default_factory=dict)
    """The reason for each entry that a search path loses, keyed by the entry."""


def choose_variables(
    environ: Mapping[str, str],
    image: ContainerImage,
    settings: Settings,
    *,
    requested: Mapping[str, str],
    imposed: Mapping[str, VariableValue],
    defaults: Mapping[str, VariableValue],
    certificates: Mapping[str, str | None],
    clean: bool,
) -> Variables:
    """Return which variables to drop and which to set.

    `requested` are the user's `--env`, which outrank all others, and the `imposed` come next. `defaults` apply unless
    the user or the image says otherwise. `certificates` is that field of the mount plan. `clean` says that the runtime
    passes on no variable by itself.
    """
    variables = _sort_callers_variables(environ, image, settings, certificates, clean=clean)
    injected = variables.injected
    for name, default in defaults.items():
        comes_from_host = name in environ and name not in variables.dropped and not clean
        if not (comes_from_host or name in injected or name in image.env or _has_injector(name, environ)):
            injected[name] = default
    injected |= imposed
    injected |= {name: VariableValue(value, "asked for") for name, value in requested.items()}

    for name in _GPU_LISTS:
        if name in image.env and name not in injected and not _has_injector(name, environ):
            variables.unset.append(name)
    for name in (*_GPU_LISTS, *imposed):
        if name in injected and environ.get(name, injected[name].value) != injected[name].value:
            variables.dropped[name] = "overridden"  # or Apptainer 1.1 warns of the two values
    for name in injected:
        variables.dropped |= {prefix + name: "overridden" for prefix in INJECTORS if prefix + name in environ}
    return variables


def is_ruled_by_user(name: str, environ: Mapping[str, str], settings: Settings) -> bool:
    """Return whether the settings, or a variable such as APPTAINERENV_NAME, say what becomes of this variable."""
    return _matches(name, (*settings.drop_env, *settings.keep_env)) or _has_injector(name, environ)


def identity_variables(name: str, digest: str) -> dict[str, str]:
    """Return the variables that tell a program which image it runs in."""
    return {"SIFMAN_IMAGE": name, "SIFMAN_DIGEST": digest}


def is_fabric_variable(name: str) -> bool:
    """Return whether a variable of this name tells MPI or NCCL how to use the network."""
    return not _reason_in(_DROPPED, name) and _matches(name, [*_KEPT["for the fabric"].split(), "OMPI_MCA_*"])


def is_registry_login(name: str) -> bool:
    """Return whether a variable of this name holds a user name, a password or a key for a registry."""
    return _matches(name, _REGISTRY_LOGINS.split())


def _sort_callers_variables(
    environ: Mapping[str, str],
    image: ContainerImage,
    settings: Settings,
    certificates: Mapping[str, str | None],
    *,
    clean: bool,
) -> Variables:
    """Return those of the caller's variables that must be dropped, and those that must be injected to arrive."""
    variables = Variables()
    for name, value in environ.items():
        why_kept, why_dropped = _reasons_to_keep_or_drop(name, settings)
        if name in certificates:
            path_inside = certificates[name]
            if clean or name in image.env or path_inside is None:
                why_dropped = "its file is not in the container"
            else:
                variables.injected[name] = VariableValue(path_inside, "the host's certificates, mounted there")
        elif why_kept and VARIABLE_NAME.fullmatch(name) and _needs_injecting(name, environ, image, clean=clean):
            variables.injected[name] = VariableValue(value, why_kept)
        if why_dropped:
            variables.dropped[name] = why_dropped
    return variables


def _needs_injecting(name: str, environ: Mapping[str, str], image: ContainerImage, *, clean: bool) -> bool:
    """Return whether sifman must set a variable that has to arrive, and cannot leave that to the runtime."""
    if name == _VISIBLE_DEVICES:  # the grant outranks even the user's APPTAINERENV_ variable
        return True
    if _has_injector(name, environ):
        return False
    # An image that sifman did not convert may have scripts that set any variable.
    return clean or name in image.env or not image.converted


def _reasons_to_keep_or_drop(name: str, settings: Settings) -> tuple[str | None, str | None]:
    """Return why a variable is kept, and why it is dropped. At most one is set, and the settings outrank the tables."""
    if _matches(name, settings.drop_env):
        return None, "in the setting drop_env"
    if _matches(name, settings.keep_env):
        return "in the setting keep_env", None
    if name.startswith(INJECTORS):
        return None, None
    if why_dropped := _reason_in(_DROPPED, name):
        return None, why_dropped
    return _reason_in(_KEPT, name), None


def _reason_in(table: Mapping[str, str], name: str) -> str | None:
    return next((reason for reason, patterns in table.items() if _matches(name, patterns.split())), None)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    # fnmatch compiles each pattern that it is given, and all of the tables' would cost a start 15 ms.
    candidates = (pattern for pattern in patterns if name.startswith(_WILDCARD.split(pattern)[0]))
    return any(fnmatchcase(name, pattern) for pattern in candidates)


def _has_injector(name: str, environ: Mapping[str, str]) -> bool:
    """Return whether the caller has set APPTAINERENV_NAME or SINGULARITYENV_NAME for this name."""
    return any(prefix + name in environ for prefix in INJECTORS)
