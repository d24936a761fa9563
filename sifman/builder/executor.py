"""What the steps of every kind of recipe run with: a scratch folder, containers, and a place for their output."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.base.text import excerpt, format_size
from sifman.builder.fakeroot import Fakeroot
from sifman.container.prepare import ExecOptions, ensure_sandbox, prepare
from sifman.images.local import LocalImage
from sifman.images.pull import PullOptions
from sifman.images.session import Session
from sifman.launch.binds import Bind
from sifman.launch.discovery import find_runtime
from sifman.launch.plan import Plan
from sifman.launch.request import ExecRequest
from sifman.launch.runtime import Runtime
from sifman.launch.starting import start_child
from sifman.launch.trial import run_in_container
from sifman.launch.variables import SEARCH_PATHS
from sifman.sif.assembly import SifParts, read_parts
from sifman.sif.derive import Changes
from sifman.sif.singularity_metadata import forced_env_script

BUILD_FOLDER = "/.sifman/build"
"""Where a step sees the part of the scratch folder that it may write to."""

_QUERY_SECONDS = 300
_KEPT_LINES = 200
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SHOW_ENV = "echo; echo @sifman; cat /proc/self/environ"
_ENV_MARKER = "\n@sifman\n"
"""Parts the variables from whatever the image's own scripts have printed before them."""


@dataclass(frozen=True)
class BuildResult:
    """The files and the configuration of a new image, ready to be written as a SIF."""

    changes: Changes
    config: ImageConfig
    converted: bool
    """Whether `config` says all about how the image starts. If not, the image has start-up scripts of its own."""
    is_as_planned: bool = True
    """False if the recipe's files have changed while it was built, so that its key does not stand for the image."""


class StepError(SifmanError):
    """A step of a build has failed. `output` holds the last lines that it printed, without the empty ones."""

    code = "build-step-failed"

    def __init__(self, step: str, status: int, output: Sequence[str]) -> None:
        message = f"{step} failed with status {status}"
        if output:
            message += f": {excerpt(output[-1], 200)}"
        super().__init__(message)
        self.status = status
        self.output = output


def build_bind(source: Path, destination: str, *, is_writable: bool = True) -> Bind:
    """Return the bind that shows a file or a folder of the build to a step."""
    return Bind(source=str(source), destination=destination, reason="the build", options=() if is_writable else ("ro",))


def parts_of(base: LocalImage) -> SifParts | None:
    """Return the parts of a base's SIF if sifman wrote it, so that its layer segments can serve as they are."""
    is_written_by_sifman = base.stored and base.stored.record.is_written_by_sifman
    parts = read_parts(base.container.path) if is_written_by_sifman else None
    logger.debug("the base is %s", "reused by its layer segments" if parts else "unpacked and packed again")
    return parts


@dataclass
class BuildExecutor:
    """Runs the steps of one build, in a scratch folder that its caller makes and removes."""

    session: Session
    pull_options: PullOptions
    scratch: Path
    echo: Callable[[str], None]
    """Is given each line that a step prints."""
    until_committed: ExitStack = field(default_factory=ExitStack)
    """Holds what a `BuildResult` refers to outside the scratch folder. The caller closes it with that folder."""

    def __post_init__(self) -> None:
        self.session = self.session.with_policy(self.session.policy.with_own_folder(self.scratch))

    @cached_property
    def runtime(self) -> Runtime:
        """The Apptainer or Singularity that runs the steps. It is looked for only when a step needs it."""
        return find_runtime(self.session.settings, self.session.environ)

    @cached_property
    def fakeroot(self) -> Fakeroot:
        """What makes the commands of steps that run as root."""
        return Fakeroot(self.runtime, self.session.environ, self.scratch)

    def new_folder(self, name: str) -> Path:
        """Make a folder in the scratch folder, and return it."""
        folder = self.scratch / name
        folder.mkdir()
        return folder

    def require_space(self, size: int) -> None:
        """Raise an error unless the scratch folder has room for that many more bytes."""
        free = shutil.disk_usage(self.scratch).free
        if size > free:
            raise SifmanError(
                f"the build needs about {format_size(size)} of scratch, "
                f"but {self.scratch.parent} has {format_size(free)}",
                "set TMPDIR or stage_dir to a local disk with room",
                code="no-space",
            )

    def run_step(self, step: str, argv: Sequence[str], *, env: Mapping[str, str], workdir: Path | None = None) -> None:
        """Run a command on the host and echo its output. If it fails, raise a StepError that calls it `step`."""
        self._follow(step, argv[0], partial(subprocess.Popen, argv, env=env, cwd=workdir))

    def run_in(self, image: LocalImage, step: str, request: ExecRequest, *, shares_mount: bool = False) -> None:
        """Run a step in an image as `sifman run` would: read-only, as the user, with their files and pip settings.

        A shared mount is worth having for an image that will be started again soon.
        """
        plan = self._launch_plan(image, request)
        plan = plan if shares_mount else replace(plan, shared_mount=None)
        self._follow(step, plan.runtime.program, partial(start_child, plan))

    def output_in(self, image: LocalImage, request: ExecRequest) -> str:
        """Return what a short command prints in an image, whether it succeeds or not."""
        return run_in_container(self._launch_plan(image, request), _QUERY_SECONDS).out

    def environment_in(self, image: LocalImage, request: ExecRequest, *, script: str = "") -> dict[str, str]:
        """Return the variables that a program in an image would see, after the shell has run `script`."""
        shell = "bash" if script and image.container.which("bash") else "/bin/sh"
        command = [shell, "-c", f"{script}\n{_SHOW_ENV}"]
        output = self.output_in(image, replace(request, command=command, clean_env=True))
        _, marker, listing = output.rpartition(_ENV_MARKER)
        if not marker:
            raise SifmanError(
                f"cannot read the variables of {image.name}: it has no /bin/sh or no cat",
                code="missing-in-image",
            )
        variables = {}
        for assignment in filter(None, listing.split("\0")):
            name, _, value = assignment.partition("=")
            if name == "LD_LIBRARY_PATH":  # the runtime appends its own folder at every start
                value = value.removesuffix("/.singularity.d/libs").rstrip(":")
            variables[name] = value
        return variables

    def own_variables_of(self, image: LocalImage) -> dict[str, str]:
        """Return the variables after an image's own start-up scripts, without the user's packages on the PATH."""
        return self.environment_in(image, ExecRequest(env={"PYTHONUSERBASE": os.devnull}))

    def new_sandbox(self, image: LocalImage, name: str) -> Path:
        """Return an unpacked copy of an image, which steps may change. It lies under `name` in the scratch folder."""
        path = image.container.path
        if path.is_dir():
            with wrap_os_error(f"copy {path}"):
                return Path(shutil.copytree(path, self.scratch / name, symlinks=True))
        return ensure_sandbox(image, self.runtime, self.session, self.new_folder(name))

    def layer_on(self, base: LocalImage, changes: Changes, *, env: Mapping[str, str]) -> BuildResult:
        """Return the base with more files and variables. If sifman wrote it, its layer segments serve as they are."""
        scripts = dict(changes.scripts)
        if env and not base.container.converted:
            scripts.update(forced_env_script(env))
        return BuildResult(
            changes=replace(changes, base=parts_of(base) or self.new_sandbox(base, "base"), scripts=scripts),
            config=(base.container.config or ImageConfig()).changed(env=env),
            converted=base.container.converted,
        )

    def _follow(self, step: str, program: str, start: Callable[..., subprocess.Popen[Any]]) -> None:
        logger.debug("starting the step %s, with %s", step, program)  # the other words may hold a login
        began = time.monotonic()
        with wrap_os_error(f"start {program}"):
            process = start(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, umask=0o022)
        last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        with process:
            assert process.stdout
            try:
                for line in map(_plain_text, process.stdout):
                    self.echo(line.expandtabs())
                    if line.strip():
                        last_lines.append(line.strip())
                process.wait()
            finally:
                process.terminate()
        logger.debug("the step ended with status %d after %.1f s", process.returncode, time.monotonic() - began)
        if process.returncode:
            raise StepError(step, process.returncode, list(last_lines))

    def _launch_plan(self, image: LocalImage, request: ExecRequest) -> Plan:
        # A package that pip found through a search path, as in the project's folder, would be missing from the image.
        settings = self.session.settings
        search_paths = [name for name in SEARCH_PATHS if name not in settings.keep_env]
        session = replace(self.session, settings=replace(settings, drop_env=(*settings.drop_env, *search_paths)))
        options = ExecOptions(gpu=False, check=False, is_build_step=True)
        return prepare(image.pinned_reference, request, options, session, use="found").plan


def _plain_text(line: bytes) -> str:
    """Return a line of output without colours, and with only the last state of a progress bar."""
    return _TERMINAL_CODE.sub("", os.fsdecode(line)).rstrip().rpartition("\r")[2]
