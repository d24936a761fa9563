"""A container runtime: which product and version it is, and so which flags it has."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.files import sha256_hex, write_json
from sifman.base.folders import cache_folder
from sifman.base.json_object import JsonObject
from sifman.base.log import ignoring
from sifman.base.programs import run_command
from sifman.base.text import excerpt

_SECONDS = 60
_VERSION = re.compile(r"(?m)^(apptainer|singularity)(-ce|-?pro)? version v?(\d+)\.(\d+)(?:\.(\d+))?", re.IGNORECASE)


@dataclass(frozen=True)
class Runtime:
    program: str
    product: str
    """apptainer, singularity-ce or singularity. The program's own name does not tell."""
    version: tuple[int, int, int]
    libexec: str = ""
    """The folder of its helper programs."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that it needs: its module's, or a PATH that leads to its helpers."""
    configuration: str = ""
    """The text of its apptainer.conf or singularity.conf."""
    search_path: str = ""
    """The PATH with which it starts."""

    def __str__(self) -> str:
        return f"{self.product} {'.'.join(map(str, self.version))}"

    def since(self, *, singularity: tuple[int, int], apptainer: tuple[int, int] = (1, 0)) -> bool:
        return self.version[:2] >= (apptainer if self.product == "apptainer" else singularity)

    @property
    def prefix(self) -> str:
        """What the names of its own variables start with."""
        return "APPTAINER" if self.product == "apptainer" else "SINGULARITY"

    @property
    def has_no_mount(self) -> bool:
        return self.since(singularity=(3, 7))

    @property
    def has_mount(self) -> bool:
        return self.since(singularity=(3, 9))

    @property
    def has_no_eval(self) -> bool:
        return self.since(singularity=(3, 10), apptainer=(1, 1))

    @property
    def mounts_with_fuse(self) -> bool:
        return self.since(singularity=(4, 1), apptainer=(1, 1))

    @property
    def has_oci_mode(self) -> bool:
        """Whether a site can make another engine the default, which treats mounts and variables differently."""
        return self.product == "singularity-ce" and self.version >= (4, 0)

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

    @property
    def is_setuid(self) -> bool:
        """Whether it starts an ordinary user's containers with root's privileges."""
        return self.has_setuid_starter and self.directive("allow setuid") != "no"

    @property
    def has_setuid_starter(self) -> bool:
        with ignoring(OSError):
            status = os.stat(os.path.join(self.libexec, "starter-suid"))
            return bool(self.libexec and status.st_mode & stat.S_ISUID and status.st_uid == 0)
        return False


def identify(program: str, environment: Mapping[str, str], environ: Mapping[str, str]) -> Runtime:
    environ = {**environ, **environment}
    answers = _answers(program, environ)
    found = _VERSION.search(answers["version"])
    if not found:
        raise SifmanError(
            f"{program} is not a runtime that sifman knows: its --version says '{excerpt(answers['version'])}'",
            "set SIFMAN_RUNTIME to apptainer 1.0 or singularity 3.6, or a later one",
            code="unsupported-runtime",
        )
    family = found[1].lower()
    version = (int(found[3]), int(found[4]), int(found[5] or 0))
    libexec = re.search(r"(?m)^LIBEXECDIR=(.+)$", answers["buildcfg"])
    helpers = os.path.join(libexec[1], family, "bin") if libexec else ""
    runtime = Runtime(
        program,
        family + ("-ce" if found[2] else ""),
        version,
        helpers,
        environment,
        search_path=environ.get("PATH", ""),
    )
    if not runtime.since(singularity=(3, 6)):
        raise SifmanError(
            f"{program} is {runtime}, and sifman needs 3.6 or later",
            "sifman runtime install",
            code="unsupported-runtime",
        )
    built_in = re.search(r"(?m)^\w+_CONF_FILE=(.+)$", answers["buildcfg"])
    file = runtime.variable("CONFIG_FILE", environ) or (built_in[1] if built_in else os.devnull)
    with ignoring(OSError):  # the runtime itself will say what is wrong with it
        return replace(runtime, configuration=os.fsdecode(Path(file).read_bytes()))
    return runtime


def _answers(program: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Asking takes as long as starting a container, so the answers are kept while the program is unchanged."""
    status = os.stat(program)
    key = f"{os.path.realpath(program)} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
    cache = cache_folder(environ) / "runtimes" / f"{sha256_hex(key)[:32]}.json"
    with ignoring(OSError, SifmanError):
        known = JsonObject.parse(cache.read_bytes(), str(cache))
        return {name: known.get(name, str) for name in ("version", "buildcfg")}

    answers = {"version": _ask(program, "--version", environ)}
    if _VERSION.search(answers["version"]):
        answers["buildcfg"] = _ask(program, "buildcfg", environ)
        with ignoring(OSError), open(program, "rb") as file:
            if file.read(4) == b"\x7fELF":  # a script may lead elsewhere tomorrow
                cache.parent.mkdir(parents=True, exist_ok=True)
                write_json(cache, answers)
    return answers


def _ask(program: str, question: str, environ: Mapping[str, str]) -> str:
    answer = run_command([program, question], _SECONDS, env=environ)
    if answer.status is None:
        raise SifmanError(f"{program} {question} gave no answer in {_SECONDS} seconds", code="runtime-failed")
    return (answer.out or answer.err).strip()
