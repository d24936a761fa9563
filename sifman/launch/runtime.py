"""A container runtime: which product and version it is, and so which flags it has."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import sha256_hex, write_json
from sifman.base.folders import cache_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring, logger
from sifman.base.programs import run_command
from sifman.base.text import excerpt

_ANSWER_SECONDS = 60
_ELF_MAGIC = b"\x7fELF"
_VERSION = re.compile(
    r"(?m)^(?P<family>apptainer|singularity)(?P<edition>-ce|-?pro)? version "
    r"v?(?P<major>\d+)\.(?P<minor>\d+)(?:\.(?P<patch>\d+))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Runtime:
    """An installed Apptainer or Singularity, which starts the containers."""

    program: str
    product: str
    """It is apptainer, singularity-ce or singularity. The program's own name does not tell which."""
    version: tuple[int, int, int]
    libexec: str = ""
    """The folder of its helper programs."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """The variables that it needs: its module's, or a PATH that leads to its helpers."""
    configuration: str = ""
    """The text of its apptainer.conf or singularity.conf."""
    control_list_file: str = ""
    """The path of its ecl.toml, with which a site allows only signed images."""
    session_folder: str = ""
    """The empty folder on which it assembles each container."""
    search_path: str = ""
    """The PATH with which it starts."""

    def __str__(self) -> str:
        return f"{self.product} {self.version_text}"

    @property
    def version_text(self) -> str:
        """The version as people write it, such as "1.4.5"."""
        return ".".join(map(str, self.version))

    def since(self, *, singularity: tuple[int, int], apptainer: tuple[int, int] = (1, 0)) -> bool:
        """Return whether the runtime is at least as new as the version that is given for its product."""
        return self.version[:2] >= (apptainer if self.product == "apptainer" else singularity)

    @property
    def prefix(self) -> str:
        """The word with which the names of its own variables start."""
        return "APPTAINER" if self.product == "apptainer" else "SINGULARITY"

    @property
    def has_no_mount(self) -> bool:
        """Whether it has the flag `--no-mount`, which switches off one of its own binds."""
        return self.since(singularity=(3, 7))

    @property
    def has_mount(self) -> bool:
        """Whether it has the flag `--mount`, which takes paths with commas and colons."""
        return self.since(singularity=(3, 9))

    @property
    def has_no_eval(self) -> bool:
        """Whether it has the flag `--no-eval`, without which it expands the values of variables as a shell would."""
        return self.since(singularity=(3, 10), apptainer=(1, 1))

    @property
    def mounts_with_fuse(self) -> bool:
        """Whether it can mount a SIF without privileges, through squashfuse."""
        return self.since(singularity=(4, 1), apptainer=(1, 1))

    @property
    def has_oci_mode(self) -> bool:
        """Whether a site can make another engine the default, which treats mounts and variables differently."""
        return self.product == "singularity-ce" and self.version >= (4, 0)

    @property
    def is_setuid(self) -> bool:
        """Whether it starts an ordinary user's containers with root's privileges."""
        return self.has_setuid_starter and self.directive("allow setuid") != "no"

    @property
    def has_setuid_starter(self) -> bool:
        """Whether its setuid helper is installed. The configuration may still forbid its use."""
        if not self.libexec:
            return False
        with suppress(OSError):  # most installations have none
            status = os.stat(os.path.join(self.libexec, "starter-suid"))
            return bool(status.st_mode & stat.S_ISUID) and status.st_uid == 0
        return False

    def directive(self, name: str) -> str | None:
        """Return a directive's value in the configuration file. As for the runtime, the first line counts."""
        for line in self.configuration.splitlines():
            key, _, value = line.partition("=")
            if key.strip() == name and value.strip():
                return value.strip()
        return None

    def variable(self, name: str, environ: Mapping[str, str]) -> str:
        """Return one of its own variables, such as NO_HOME. Apptainer also reads those of Singularity."""
        return environ.get(f"{self.prefix}_{name}") or environ.get(f"SINGULARITY_{name}", "")


def identify_runtime(program: str, variables: Mapping[str, str], environ: Mapping[str, str]) -> Runtime:
    """Return the runtime that a program is, or raise an error if sifman cannot use it.

    `variables` are those that the program needs over `environ`, such as its module's.
    """
    environ = {**environ, **variables}
    outputs = _self_description(program, environ)
    match = _VERSION.search(outputs["version"])
    if not match:
        raise SifmanError(
            f"{program} is not a runtime that sifman knows: its --version says '{excerpt(outputs['version'])}'",
            "set SIFMAN_RUNTIME to apptainer 1.0 or singularity 3.6, or a later one",
            code="unsupported-runtime",
        )
    family = match["family"].lower()
    built_in = dict(re.findall(r"(?m)^(?:APPTAINER_|SINGULARITY_)?(\w+)=(.+)$", outputs["buildcfg"]))
    runtime = Runtime(
        program=program,
        product=f"{family}-ce" if match["edition"] else family,
        version=(int(match["major"]), int(match["minor"]), int(match["patch"] or 0)),
        libexec=os.path.join(built_in["LIBEXECDIR"], family, "bin") if "LIBEXECDIR" in built_in else "",
        control_list_file=os.path.join(built_in["CONFDIR"], "ecl.toml") if "CONFDIR" in built_in else os.devnull,
        session_folder=built_in.get("SESSIONDIR", ""),
        environment=variables,
        search_path=environ.get("PATH", ""),
    )
    if not runtime.since(singularity=(3, 6)):
        raise SifmanError(
            f"{program} is {runtime}, and sifman needs 3.6 or later",
            "sifman runtime install",
            code="unsupported-runtime",
        )
    file = runtime.variable("CONFIG_FILE", environ) or built_in.get("CONF_FILE", os.devnull)
    return replace(runtime, configuration=_read_configuration(runtime, file))


def _read_configuration(runtime: Runtime, file: str) -> str:
    """Return the text of the runtime's configuration file, or "" if that cannot be read."""
    logger.debug("%s has its configuration in %s, and its helpers in '%s'", runtime, file, runtime.libexec)
    with ignoring(OSError):  # the runtime itself will say what is wrong with it
        return os.fsdecode(Path(file).read_bytes())
    return ""


def _self_description(program: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the program's output for `--version` and, if that names a runtime, for `buildcfg`.

    Asking takes as long as starting a container, so the output is cached for as long as the program is unchanged.
    """
    status = os.stat(program)
    key = f"{os.path.realpath(program)} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
    cache = cache_folder(environ) / "runtimes" / f"{sha256_hex(key)[:32]}.json"
    with ignoring(OSError, SifmanError), suppress(FileNotFoundError):
        cached = JsonObject.parse(cache.read_bytes(), str(cache))
        return {name: cached.get(name, str) for name in ("version", "buildcfg")}

    logger.debug("asking %s what it is, because the cache %s does not say", program, cache)
    outputs = {"version": _output_of(program, "--version", environ)}
    if _VERSION.search(outputs["version"]):
        outputs["buildcfg"] = _output_of(program, "buildcfg", environ)
        with ignoring(OSError), open(program, "rb") as file:
            if file.read(len(_ELF_MAGIC)) == _ELF_MAGIC:  # a script may lead elsewhere tomorrow
                cache.parent.mkdir(parents=True, exist_ok=True)
                write_json(cache, outputs)
    return outputs


def _output_of(program: str, argument: str, environ: Mapping[str, str]) -> str:
    result = run_command([program, argument], _ANSWER_SECONDS, env=environ)
    if result.status is None:
        raise SifmanError(f"{program} {argument} gave no answer in {_ANSWER_SECONDS} seconds", code="runtime-failed")
    return (result.out or result.err).strip()
