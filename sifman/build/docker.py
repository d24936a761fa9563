"""Building a Dockerfile one step at a time, in an unpacked copy of its base, so that the order is Docker's."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.oci import Config
from sifman.build.context import Context, inside, make_folder
from sifman.build.dockerfile import instructions
from sifman.build.executor import Bases, BuildExecutor, BuildPlan, BuildResult
from sifman.build.recipes import Recipe
from sifman.build.stages import CopyStep, Reader, RunStep, Stage, Step, matched
from sifman.images.local import LocalImage
from sifman.launch.variables import NAME
from sifman.sif.derive import Changes
from sifman.sif.singularity_metadata import forced_env_script, runscript


def plan_dockerfile(
    recipe: Recipe,
    folder: Path,
    arguments: Mapping[str, str],
    bases: Bases,
    used: set[str],
    environment_of: Callable[[LocalImage], Mapping[str, str]],
) -> BuildPlan:
    def base(image: str) -> tuple[LocalImage, Config]:
        pinned = bases(image)
        config = pinned.container.config or Config()
        return pinned, config if pinned.container.converted else config.changed(env=environment_of(pinned))

    context = Context.of(recipe.file, folder)
    stages = Reader(context, arguments, used, base).read(instructions(recipe.text, str(recipe.file)))
    if not stages:
        raise SifmanError(f"{recipe.file} has no FROM", code="invalid-recipe")
    last = stages[-1]

    def run(executor: BuildExecutor) -> BuildResult:
        root = _Builder(executor, context, stages).root_of(len(stages) - 1)
        if not last.base or last.base.container.converted:
            return BuildResult(Changes(root), last.config, converted=True)
        old = last.base.container.config or Config()
        scripts = forced_env_script(last.config.env)
        if (old.entrypoint, old.cmd) != (last.config.entrypoint, last.config.cmd):
            scripts["/.singularity.d/runscript"] = runscript(last.config)
        return BuildResult(Changes(root, scripts=scripts), last.config, converted=False)

    fingerprint = {"kind": "dockerfile", "stages": [_stage_fingerprint(stage) for stage in stages]}
    return BuildPlan(fingerprint, [stage.base for stage in stages if stage.base], run)


def _stage_fingerprint(stage: Stage) -> dict[str, object]:
    config = stage.config
    return {
        "config": {
            "entrypoint": list(config.entrypoint),
            "cmd": list(config.cmd),
            "env": dict(config.env),
            "labels": dict(config.labels),
            "working_dir": config.working_dir,
            "fields": dict(config.fields),
        },
        "steps": [_step_fingerprint(step) for step in stage.steps],
        "parent": stage.parent,
        "name": stage.name,
        "user": stage.user,
    }


def _step_fingerprint(step: Step) -> dict[str, object]:
    if isinstance(step, RunStep):
        return {"run": list(step.command), "env": dict(step.env), "folder": step.folder}
    return {
        "copy": list(step.sources),
        "destination": step.destination,
        "mode": step.mode,
        "stage": step.stage,
        "contents": list(step.fingerprints),
    }


class _Builder:
    def __init__(self, executor: BuildExecutor, context: Context, stages: Sequence[Stage]) -> None:
        self._workshop, self._context, self._stages = executor, context, stages
        self._roots: dict[int, Path] = {}

    def root_of(self, number: int) -> Path:
        """Built when first needed, so that an unused stage costs nothing."""
        if number not in self._roots:
            root = self._start(self._stages[number], f"stage-{number}")
            for step in self._stages[number].steps:
                logger.info("%s", step.instruction)
                if isinstance(step, RunStep):
                    self._run(step, root)
                else:
                    self._copy(step, root)
            self._roots[number] = root
        return self._roots[number]

    def _start(self, stage: Stage, name: str) -> Path:
        if stage.parent is not None:
            with wrap_os_error("copy an earlier stage"):
                return Path(shutil.copytree(self.root_of(stage.parent), self._workshop.scratch / name, symlinks=True))
        return self._workshop.unpacked(stage.base, name) if stage.base else self._workshop.folder(name)

    def _copy(self, step: CopyStep, root: Path) -> None:
        context = self._context if step.stage is None else Context(self.root_of(step.stage))
        with wrap_os_error(f"build {step.instruction}"):
            if not step.sources:
                make_folder(root, step.destination)
            context.copy(matched(step, context), root, step.destination, step.mode)

    def _run(self, step: RunStep, root: Path) -> None:
        executor = self._workshop
        with wrap_os_error(f"build {step.instruction}"):
            for folder in ("/proc", "/sys", "/dev", "/root", "/etc", "/var/tmp", "/tmp", step.folder):
                make_folder(root, folder)
            # The runtime cannot make mount points in a writable tree, and the image's own /etc/hosts is empty.
            for point in (inside(root, f"/etc/{name}") for name in ("resolv.conf", "hosts", "passwd", "group")):
                if not point.exists() and point.parent.exists():
                    point.touch()
        env = {
            "HOME": "/root",
            "PIP_ROOT_USER_ACTION": "ignore",
            **{name: value for name, value in step.env.items() if NAME.fullmatch(name)},
        }
        if "LD_LIBRARY_PATH" in env:  # the fakeroot library is there
            env["LD_LIBRARY_PATH"] += ":/.singularity.d/libs"
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in env.items())
        script = f"umask 022; {exports}cd {shlex.quote(step.folder)} && exec {shlex.join(step.command)}\n"
        # In a file, because the runtime and its fakeroot script would evaluate arguments again.
        file = inside(root, "/tmp") / ".sifman-step"
        file.write_bytes(os.fsencode(script))
        flags = ["--writable", "--cleanenv", "--no-home", "--pwd", "/", "--bind", "/etc/hosts"]
        flags += [
            "--no-mount",
            "tmp,cwd,hostfs" + ",bind-paths" * executor.runtime.since(singularity=(3, 11), apptainer=(1, 2)),
        ]
        try:
            argv = [*executor.as_root("exec", root), *flags, str(root), "/bin/sh", "/tmp/.sifman-step"]
            executor.call(str(step.instruction), argv, executor.root_environment(), executor.scratch)
        finally:
            executor.reclaim(root)
            file.unlink(missing_ok=True)
