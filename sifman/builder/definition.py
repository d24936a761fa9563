"""The recipe kind of Apptainer's definition files.

The runtime builds them. sifman gets the bases, and packs the result.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.base.policy import Policy
from sifman.base.text import excerpt
from sifman.builder.definition_arguments import filled_stages
from sifman.builder.definition_file import SOURCE_FIELD, Section, source_of_stage, split_sections
from sifman.builder.definition_sources import copied_files
from sifman.builder.executor import BuildExecutor, BuildResult, StepError, build_bind
from sifman.builder.planning import BuildOptions, BuildPlan, OpenBase, PlanInputs, Recipe
from sifman.images.local import LocalImage, open_pinned
from sifman.launch.binds import bind_flags
from sifman.sif.derive import Changes

_AGENTS_OF_SIFMAN = ("docker", "oras", "localimage", "docker-archive", "oci-archive")
"""The values of `Bootstrap:` for which sifman gets the base. The others are left to the runtime."""
_UNPACKED_RATIO = 3
"""About how many times larger an image is once it is unpacked."""
_SHELL_TRACE = "+ "
_FAILED_TEST = "failed to execute %test script"
"""Only these words of the runtime tell a failed test from another failed step."""


@dataclass(frozen=True)
class _DefinitionStage:
    """One stage of a definition file, as the runtime is to see it."""

    text: str
    sections: Sequence[Section]
    base: LocalImage | None
    """None if the runtime gets the base itself."""


# 1. Plan.


def plan(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that has the runtime build a definition file."""
    environ, policy = inputs.session.environ, inputs.session.policy
    return plan_definition(recipe, inputs.options, inputs.open_base, inputs.used_arguments, environ, policy)


def plan_definition(
    recipe: Recipe,
    options: BuildOptions,
    open_base: OpenBase,
    used_arguments: set[str],
    environ: Mapping[str, str],
    policy: Policy = Policy(),  # noqa: B008  (it is frozen)
) -> BuildPlan:
    """Return what `plan` does, without needing a session. `environ` has the variables that %files may use."""
    texts = filled_stages(recipe.text, recipe.file, options.arguments, used_arguments)
    if not texts:
        raise SifmanError(f"{recipe.file} has no 'Bootstrap:' line", code="invalid-recipe")
    stages = [_read_stage(text, recipe, open_base, policy) for text in texts]
    sections = [section for stage in stages for section in stage.sections]

    fingerprint: dict[str, object] = {
        "kind": "definition",
        "lines": [line.rstrip() for stage in stages for line in stage.text.split("\n") if line.strip()],
        "files": copied_files(sections, environ),
    }
    skips_test = not options.runs_tests and any(section.name == "test" for section in sections)
    if skips_test:  # an image whose test never ran must not answer a build that asks for the test
        fingerprint["tested"] = False
    return BuildPlan(
        fingerprint=fingerprint,
        bases=[stage.base for stage in stages if stage.base],
        run=partial(_build, recipe=recipe, stages=stages, skips_test=skips_test),
    )


def _read_stage(text: str, recipe: Recipe, open_base: OpenBase, policy: Policy) -> _DefinitionStage:
    """Return the stage without its %arguments, and with a header that names a local file if sifman can get its base."""
    header, sections = split_sections(text)
    sections = [section for section in sections if section.name != "arguments"]
    body = "".join(map(str, sections))
    source = source_of_stage(header)
    agent, image = source.agent, source.image
    if agent not in _AGENTS_OF_SIFMAN:
        if agent != "scratch":
            policy.require_allowed(None, f"'Bootstrap: {excerpt(agent)}' in {recipe.file}")
        return _DefinitionStage(text=header + body, sections=sections, base=None)
    if not image:
        raise SifmanError(f"{recipe.file}: 'Bootstrap: {agent}' needs a 'From:' line", code="invalid-recipe")

    if agent == "localimage" and os.path.exists(image):
        image = os.path.abspath(image)
    base = open_base(f"{agent}:{image}" if agent.endswith("-archive") else image)
    other_fields = SOURCE_FIELD.sub("", header).strip()
    local_header = f"Bootstrap: localimage\nFrom: {base.container.path}\n{other_fields}\n"
    return _DefinitionStage(text=f"{local_header}\n{body}\n", sections=sections, base=base)


# 2. Build.


def _build(
    executor: BuildExecutor, *, recipe: Recipe, stages: Sequence[_DefinitionStage], skips_test: bool
) -> BuildResult:
    base_bytes = sum(stage.base.container.path.stat().st_size for stage in stages if stage.base)
    executor.require_space(_UNPACKED_RATIO * base_bytes)
    file, sandbox = executor.scratch / "recipe.def", executor.scratch / "root"
    file.write_bytes(os.fsencode("".join(stage.text for stage in stages)))

    base, fakeroot = stages[-1].base, executor.fakeroot
    argv = fakeroot.command("build", trial_image=base.container.path if base else None)
    if skips_test:
        argv.append("--notest")
    argv += [*_own_temporary_folders(executor), "--sandbox", str(sandbox), str(file)]
    try:
        executor.run_step(str(recipe.file), argv, env=fakeroot.environment())
    except StepError as error:
        raise _named_failure(error, recipe) from error
    finally:
        fakeroot.take_back(sandbox)
    config = _config_of(sandbox, stages[-1], executor)
    return BuildResult(changes=Changes(sandbox, definition=recipe.text), config=config, converted=False)


def _own_temporary_folders(executor: BuildExecutor) -> list[str]:
    """Return the flags that give %post a /tmp and a /var/tmp of its own.

    The runtime would mount the host's, and many recipes end in `rm -rf /tmp/*`.
    """
    if not executor.runtime.since(singularity=(3, 8)):
        logger.warning("with %s, %%post sees this node's /tmp, and can delete your files there", executor.runtime)
        return []
    flags = []
    for name, destination in (("tmp", "/tmp"), ("var-tmp", "/var/tmp")):
        folder = executor.new_folder(name)
        folder.chmod(0o1777)  # a package manager downloads as another user
        flags += bind_flags(build_bind(folder, destination), executor.runtime)
    return flags


def _named_failure(error: StepError, recipe: Recipe) -> StepError:
    """Return the error with the name of the step that failed. The shell of %post prints each command that it runs."""
    output = error.output
    if output and _FAILED_TEST in output[-1]:
        failure = StepError(f"%test in {recipe.file}", error.status, output)
        failure.hint = "--no-test, if the test needs something that this node lacks, such as a GPU"
        return failure
    commands = [line.removeprefix(_SHELL_TRACE) for line in output if line.startswith(_SHELL_TRACE)]
    step = f"'{excerpt(commands[-1])}' in {recipe.file}" if commands else str(recipe.file)
    return StepError(step, error.status, output)


def _config_of(sandbox: Path, stage: _DefinitionStage, executor: BuildExecutor) -> ImageConfig:
    """Return the base's configuration, with the values that the variables of %environment have in the built image."""
    config = ImageConfig()
    if stage.base and stage.base.container.config:
        config = stage.base.container.config
    script = "".join(section.body for section in stage.sections if section.name == "environment")
    names = re.findall(r"\b([A-Za-z_]\w*)=", script)
    if not names or not os.path.lexists(sandbox / "bin/sh"):
        return config
    built = open_pinned(str(sandbox), executor.session, executor.pull_options)
    variables = executor.own_variables_of(built)
    return config.changed(env={name: variables[name] for name in names if name in variables})
