"""What every kind of build works with: a scratch folder, containers to run steps in, and their output."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import ignoring
from sifman.base.oci import Config
from sifman.base.process_id import user_name
from sifman.base.programs import find_program, run_command
from sifman.base.text import excerpt, format_size
from sifman.build.keys import Fingerprint
from sifman.container.prepare import ExecOptions, ensure_sandbox, prepare
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.binds import BIND_VARIABLES
from sifman.launch.discovery import find_runtime
from sifman.launch.mount_method import find_mount_method
from sifman.launch.plan import ExecRequest, Plan
from sifman.launch.runtime import Runtime
from sifman.launch.trial import run_in_container
from sifman.launch.variables import INJECTORS, SEARCH_PATHS, is_registry_login
from sifman.sif.assembly import read_parts
from sifman.sif.derive import Changes
from sifman.sif.singularity_metadata import forced_env_script

_SECONDS = 300
_SHOW_ENV = "echo; echo @sifman; cat /proc/self/environ"


@dataclass(frozen=True)
class BuildResult:
    changes: Changes
    config: Config
    converted: bool
    """Whether `config` says all about how the image starts."""


@dataclass(frozen=True)
class BuildPlan:
    """A recipe that has been read and found sound. Nothing has run yet."""

    fingerprint: Fingerprint
    bases: Sequence[LocalImage]
    run: Callable[[BuildExecutor], BuildResult]


Bases = Callable[[str], LocalImage]
"""Gets the image that a recipe starts from."""


class StepError(SifmanError):
    code = "build-step-failed"

    def __init__(self, step: str, status: int, tail: Sequence[str]) -> None:
        super().__init__(
            f"{step} failed with status {status}" + "".join(f": {excerpt(line, 200)}" for line in tail[-1:])
        )
        self.status, self.tail = status, tail


@dataclass
class BuildExecutor:
    session: Session
    scratch: Path
    echo: Callable[[str], None]
    _roots: dict[str, tuple[list[str], list[str]]] = field(default_factory=dict)

    @cached_property
    def runtime(self) -> Runtime:
        return find_runtime(self.session.settings, os.environ)

    def folder(self, name: str) -> Path:
        (self.scratch / name).mkdir()
        return self.scratch / name

    def require_space(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.scratch).free):
            raise SifmanError(
                f"the build needs about {format_size(size)} of scratch, "
                f"but {self.scratch.parent} has {format_size(free)}",
                "set TMPDIR or stage_dir to a local disk with room",
                code="no-space",
            )

    def call(self, step: str, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> None:
        tail: deque[str] = deque(maxlen=200)
        pipe = subprocess.PIPE
        with wrap_os_error(f"start {argv[0]}"):
            process = subprocess.Popen(
                argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=subprocess.STDOUT, umask=0o022
            )
        with process:
            try:
                for raw in process.stdout or ():
                    line = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", os.fsdecode(raw)).rstrip().rpartition("\r")[2]
                    self.echo(line.expandtabs())
                    tail.extend(filter(None, [line.strip()]))
                process.wait()
            finally:
                process.terminate()
        if process.returncode:
            raise StepError(step, process.returncode, list(tail))

    def run_in(self, base: LocalImage, step: str, request: ExecRequest) -> None:
        """As `sifman run` would: read-only, as the user, with their files and their pip settings."""
        plan = self._plan(base, request)
        self.call(step, plan.argv, plan.environment)

    def ask_in(self, base: LocalImage, request: ExecRequest) -> str:
        return run_in_container(self._plan(base, request), _SECONDS).out

    def environment_in(self, base: LocalImage, request: ExecRequest, before: str = "") -> dict[str, str]:
        """What a program would find, after some lines of shell."""
        shell = "bash" if before and base.container.which("bash") else "/bin/sh"
        shown = self.ask_in(base, replace(request, command=[shell, "-c", f"{before}\n{_SHOW_ENV}"], clean_env=True))
        if "\n@sifman\n" not in shown:
            raise SifmanError(
                f"cannot read the variables of {base.name}: it has no /bin/sh or no cat", code="missing-in-image"
            )
        pairs = (item.partition("=") for item in shown.rpartition("\n@sifman\n")[2].split("\0") if item)
        return {
            name: value.removesuffix("/.singularity.d/libs").rstrip(":") if name == "LD_LIBRARY_PATH" else value
            for name, _, value in pairs
        }

    def unpacked(self, base: LocalImage, name: str) -> Path:
        """A copy that may be changed."""
        path = base.container.path
        if path.is_dir():
            with wrap_os_error(f"copy {path}"):
                return Path(shutil.copytree(path, self.scratch / name, symlinks=True))
        return ensure_sandbox(base, self.runtime, self.session, self.folder(name))

    def over(self, base: LocalImage, changes: Changes, env: Mapping[str, str]) -> BuildResult:
        """The base with more files and variables. Its stored runs serve as they are, if sifman made them."""
        converted = base.container.converted
        under = read_parts(base.container.path) if base.stored and base.stored.record.is_written_by_sifman else None
        scripts = dict(changes.scripts) if converted or not env else {**changes.scripts, **forced_env_script(env)}
        config = (base.container.config or Config()).changed(env=env)
        return BuildResult(
            replace(changes, under=under or self.unpacked(base, "base"), scripts=scripts), config, converted
        )

    def as_root(self, verb: str, trial: Path | None) -> list[str]:
        """The start of a command line in which the user counts as root. `trial` is an image to try the ways on."""
        if str(trial) not in self._roots:
            ways = self._ways_to_root()
            working = (way for way in ways if not trial or len(ways) == 1 or self._works(way, trial))
            self._roots[str(trial)] = next(working, ways[0])
        before, flags = self._roots[str(trial)]
        flags = flags if verb == "exec" or os.geteuid() != 0 else []
        return [*before, self.runtime.program, "--quiet", verb, *flags, *self._native_mode(verb)]

    def _native_mode(self, verb: str) -> list[str]:
        """Return the flag that turns off SingularityCE's OCI mode: 4.0 has one for starts, and 4.1 for builds too."""
        has_mode = self.runtime.has_oci_mode and (verb != "build" or self.runtime.version >= (4, 1))
        return ["--no-oci"] if has_mode else []

    def root_environment(self) -> dict[str, str]:
        """The user's mounts and variables for the runtime are not part of a recipe."""
        environ = {**os.environ, **self.runtime.environment}
        unwanted = (*INJECTORS, *BIND_VARIABLES, "APPTAINER_MOUNT", "SINGULARITY_MOUNT", "LD_PRELOAD")
        kept = {
            name: value
            for name, value in environ.items()
            if not name.startswith(unwanted) and not is_registry_login(name)
        }
        return {**kept, f"{self.runtime.prefix}_TMPDIR": str(self.scratch), "USER_PATH": environ.get("PATH", "")}

    def reclaim(self, root: Path) -> None:
        """With a range of user ids, a step can leave files that the user cannot read or remove."""
        if os.geteuid() != 0 and _has_id_range(self.runtime) and root.exists():
            mine = "find / -xdev ! -user 0 -exec chown -h 0:0 {} +"
            run_command(
                [*self.as_root("exec", root), "--writable", "--contain", str(root), "/bin/sh", "-c", mine],
                _SECONDS,
                env=self.root_environment(),
            )

    def _ways_to_root(self) -> list[tuple[list[str], list[str]]]:
        if os.geteuid() == 0:
            return [([], list(find_mount_method(self.runtime).flags))]
        ranged = _has_id_range(self.runtime)
        if self.runtime.product != "apptainer":
            return [([], ["--fakeroot"]) if ranged else (["unshare", "--map-root-user", "--mount"], [])]
        flags = ["--fakeroot"] if ranged else ["--fakeroot", "--ignore-subuid"]
        # The host's fakeroot library, which package managers need, loads only in an image with a similar libc.
        return [([], flags), ([], [*flags, "--ignore-fakeroot-command"])]

    def _works(self, way: tuple[list[str], list[str]], trial: Path) -> bool:
        unsquash = ["--unsquash"] if trial.is_file() and find_mount_method(self.runtime).why_not_mountable else []
        argv = [
            *way[0],
            self.runtime.program,
            "exec",
            *way[1],
            *unsquash,
            *self._native_mode("exec"),
            "--contain",
            str(trial),
            "/bin/sh",
            "-c",
            "true",
        ]
        return run_command(argv, _SECONDS, env=self.root_environment()).status == 0

    def _plan(self, base: LocalImage, request: ExecRequest) -> Plan:
        # A package that pip found in the project's folder would be missing from the image.
        settings = replace(self.session.settings, drop_env=(*self.session.settings.drop_env, *self._search_paths()))
        session = replace(self.session, settings=settings)
        return prepare(base.pinned_reference, request, ExecOptions(gpu=False, check=False), session, use="found").plan

    def _search_paths(self) -> list[str]:
        return [name for name in SEARCH_PATHS if name not in self.session.settings.keep_env]


def _has_id_range(runtime: Runtime) -> bool:
    with ignoring(OSError):
        owners = re.findall(r"(?m)^([^:\n]+):", Path("/etc/subuid").read_text(errors="replace"))
        return bool(
            {user_name(), str(os.getuid())} & set(owners)
            and (runtime.is_setuid or find_program("newuidmap", os.environ))
        )
    return False
