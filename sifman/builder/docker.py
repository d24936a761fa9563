"""The recipe kind of Dockerfiles. Their steps run one at a time in a sandbox of the base, so the order is Docker's.

`dockerfile` splits the text into instructions, and `stages` works out the steps that this module runs.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError, wrap_os_error
from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.builder.context import BuildContext, make_folder, resolve_in
from sifman.builder.dockerfile import parse_instructions
from sifman.builder.executor import BuildExecutor, BuildResult
from sifman.builder.planning import BuildPlan, PlanInputs, Recipe
from sifman.builder.stages import CopyStep, RunStep, Stage, StageReader, Step, source_paths
from sifman.images.local import LocalImage
from sifman.launch.request import ExecRequest
from sifman.launch.variables import VARIABLE_NAME
from sifman.sif.derive import Changes
from sifman.sif.singularity_metadata import forced_env_script, runscript

_SHELL_VARIABLES = ("HOME", "PWD", "OLDPWD", "SHLVL", "_", "PS1", "TERM", "LANG")
_LAUNCH_PREFIXES = ("APPTAINER", "SINGULARITY", "SLURM", "PYTHONUSERBASE", "LD_PRELOAD", "USER_PATH", "PROMPT_COMMAND")
"""The variables that a container has from the way it was started, and not from its image."""
_STEP_SCRIPT = ".sifman-step"


# 1. Plan.


def plan(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that builds the last stage of a Dockerfile."""
    folder = Path(os.path.abspath(inputs.options.context or recipe.file.parent))
    return plan_text(recipe.text, str(recipe.file), BuildContext.of(recipe.file, folder), inputs)


def plan_text(text: str, name: str, context: BuildContext, inputs: PlanInputs) -> BuildPlan:
    """Return the plan for a Dockerfile's text, which messages call `name`."""
    reader = StageReader(
        context=context,
        given_arguments=inputs.options.arguments,
        used_arguments=inputs.used_arguments,
        open_base=partial(_base_and_config, inputs=inputs),
    )
    stages = reader.read(parse_instructions(text, name))
    if not stages:
        raise SifmanError(f"{name} has no FROM", code="invalid-recipe")
    return BuildPlan(
        fingerprint={"kind": "dockerfile", "stages": [_stage_fingerprint(stage) for stage in stages]},
        bases=[stage.base for stage in stages if stage.base],
        run=partial(_build, context=context, stages=stages),
    )


def _base_and_config(image: str, *, inputs: PlanInputs) -> tuple[LocalImage, ImageConfig]:
    base = inputs.open_base(image)
    config = base.container.config or ImageConfig()
    if not base.container.converted:
        config = config.changed(env=_variables_of(base, inputs))
    return base, config


def _variables_of(base: LocalImage, inputs: PlanInputs) -> dict[str, str]:
    """Start an image whose scripts sifman does not know, and return the variables that come from the image itself."""
    with inputs.open_executor() as executor:
        variables = executor.environment_in(base, ExecRequest(env={"PYTHONUSERBASE": os.devnull}))

    def is_from_image(name: str, value: str) -> bool:
        is_from_caller = name != "PATH" and inputs.session.environ.get(name) == value
        return not (is_from_caller or name in _SHELL_VARIABLES or name.startswith(_LAUNCH_PREFIXES))

    return {name: value for name, value in variables.items() if value and is_from_image(name, value)}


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
        return {"run": list(step.command), "env": dict(step.env), "folder": step.workdir}
    return {
        "copy": list(step.sources),
        "destination": step.destination,
        "mode": step.mode,
        "stage": step.stage,
        "contents": list(step.fingerprints),
    }


# 2. Build.


def _build(executor: BuildExecutor, *, context: BuildContext, stages: Sequence[Stage]) -> BuildResult:
    sandbox = _StageBuilder(executor, context, stages).sandbox_of(len(stages) - 1)
    base, config = stages[-1].base, stages[-1].config
    if not base or base.container.converted:
        return BuildResult(changes=Changes(sandbox), config=config, converted=True)

    # The base's own start-up scripts stay, so what the Dockerfile changes must be written as scripts too.
    scripts = forced_env_script(config.env)
    base_config = base.container.config or ImageConfig()
    if (base_config.entrypoint, base_config.cmd) != (config.entrypoint, config.cmd):
        scripts["/.singularity.d/runscript"] = runscript(config)
    return BuildResult(changes=Changes(sandbox, scripts=scripts), config=config, converted=False)


class _StageBuilder:
    """Runs the steps of a Dockerfile's stages, each stage in a sandbox of its own."""

    def __init__(self, executor: BuildExecutor, context: BuildContext, stages: Sequence[Stage]) -> None:
        self._executor = executor
        self._context = context
        self._stages = stages
        self._sandboxes: dict[int, Path] = {}

    def sandbox_of(self, number: int) -> Path:
        """Return the files of a stage. It is built when it is first needed, so that an unused one costs nothing."""
        if number not in self._sandboxes:
            stage = self._stages[number]
            logger.debug("building stage %d, which has %d steps", number, len(stage.steps))
            sandbox = self._new_sandbox(stage, f"stage-{number}")
            for step in stage.steps:
                logger.info("%s", step.instruction)
                if isinstance(step, RunStep):
                    self._run(step, sandbox)
                else:
                    self._copy(step, sandbox)
            self._sandboxes[number] = sandbox
        return self._sandboxes[number]

    def _new_sandbox(self, stage: Stage, name: str) -> Path:
        if stage.parent is not None:
            with wrap_os_error("copy an earlier stage"):
                parent = self.sandbox_of(stage.parent)
                return Path(shutil.copytree(parent, self._executor.scratch / name, symlinks=True))
        if stage.base:
            return self._executor.new_sandbox(stage.base, name)
        return self._executor.new_folder(name)

    def _copy(self, step: CopyStep, sandbox: Path) -> None:
        context = self._context if step.stage is None else BuildContext(self.sandbox_of(step.stage))
        with wrap_os_error(f"build {step.instruction}"):
            if not step.sources:
                make_folder(sandbox, step.destination)
            paths = source_paths(step, context)
            logger.debug("%s copies %d paths from %s", step.instruction.location, len(paths), context.root)
            context.copy(paths, sandbox, step.destination, step.mode)

    def _run(self, step: RunStep, sandbox: Path) -> None:
        executor, fakeroot = self._executor, self._executor.fakeroot
        with wrap_os_error(f"build {step.instruction}"):
            _make_mount_points(sandbox, step.workdir)
        # The script goes into a file, because the runtime and its fakeroot script would evaluate arguments again.
        script_file = resolve_in(sandbox, "/tmp") / _STEP_SCRIPT
        script_file.write_bytes(os.fsencode(_script_of(step)))

        left_unmounted = "tmp,cwd,hostfs"
        if executor.runtime.since(singularity=(3, 11), apptainer=(1, 2)):
            left_unmounted += ",bind-paths"
        try:
            argv = fakeroot.command("exec", trial_image=sandbox)
            argv += ["--writable", "--cleanenv", "--no-home", "--pwd", "/"]
            argv += ["--bind", "/etc/hosts"]  # the image's own is empty
            argv += ["--no-mount", left_unmounted, str(sandbox), "/bin/sh", f"/tmp/{_STEP_SCRIPT}"]
            executor.run_step(str(step.instruction), argv, env=fakeroot.environment(), workdir=executor.scratch)
        finally:
            fakeroot.take_back(sandbox)
            script_file.unlink(missing_ok=True)


def _make_mount_points(sandbox: Path, workdir: str) -> None:
    """Make the folders and files that a RUN needs. The runtime cannot make mount points in a writable sandbox."""
    for folder in ("/proc", "/sys", "/dev", "/root", "/etc", "/var/tmp", "/tmp", workdir):
        make_folder(sandbox, folder)
    for name in ("resolv.conf", "hosts", "passwd", "group"):
        file = resolve_in(sandbox, f"/etc/{name}")
        if not file.exists() and file.parent.exists():
            file.touch()


def _script_of(step: RunStep) -> str:
    """Return the shell script that runs a step's command, with its variables and in its workdir."""
    env = {
        "HOME": "/root",
        "PIP_ROOT_USER_ACTION": "ignore",
        **{name: value for name, value in step.env.items() if VARIABLE_NAME.fullmatch(name)},
    }
    if "LD_LIBRARY_PATH" in env:  # the fakeroot library is there
        env["LD_LIBRARY_PATH"] += ":/.singularity.d/libs"
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in env.items())
    return f"umask 022; {exports}cd {shlex.quote(step.workdir)} && exec {shlex.join(step.command)}\n"
