"""The recipe kind of Dockerfiles: the plan of a build, and what a dry run shows of it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from sifman.base.oci import ImageConfig
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.evaluate import Evaluator
from sifman.builder.dockerfile.execute import execute
from sifman.builder.dockerfile.faults import Faults
from sifman.builder.dockerfile.fingerprints import dockerfile_fingerprint, in_written_order
from sifman.builder.dockerfile.parse import parse_dockerfile
from sifman.builder.dockerfile.remote import RemoteSources
from sifman.builder.dockerfile.scope import Surroundings
from sifman.builder.dockerfile.step_cache import state_after, state_of_base, step_key
from sifman.builder.dockerfile.steps import Stage
from sifman.builder.planning import AbsentBase, BuildPlan, PlanInputs, PlannedStep, Recipe
from sifman.images.local import LocalImage
from sifman.sif.segment_file import read_segment_file

_SHELL_VARIABLES = ("HOME", "PWD", "OLDPWD", "SHLVL", "_", "PS1", "TERM", "LANG")
_LAUNCH_PREFIXES = ("APPTAINER", "SINGULARITY", "SLURM", "PYTHONUSERBASE", "LD_PRELOAD", "USER_PATH", "PROMPT_COMMAND")
"""The variables that a container has from the way it was started, and not from its image."""


def plan(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that builds a Dockerfile's target stage."""
    folder = Path(os.path.abspath(inputs.options.context or recipe.file.parent))
    return plan_text(recipe.text, str(recipe.file), BuildContext.of(recipe.file, folder), inputs)


def plan_text(
    text: str, name: str, context: BuildContext, inputs: PlanInputs, *, runs_triggers: bool = True
) -> BuildPlan:
    """Return the plan for a Dockerfile's text, which messages call `name`."""
    options, faults = inputs.options, Faults(name)
    evaluator = Evaluator(
        surroundings=Surroundings(
            context=context,
            remote_versions=RemoteSources(inputs.session),
            secrets=options.secrets,
            has_network=options.has_network,
            runs_triggers=runs_triggers,
        ),
        arguments=options.arguments,
        open_base=partial(_base_and_config, inputs=inputs),
        faults=faults,
    )
    stages = evaluator.evaluate(parse_dockerfile(text, name, faults), name, options.target)
    inputs.used_arguments.update(evaluator.declared_arguments)

    written = in_written_order(stages)
    with_base = [stage for stage in written if isinstance(stage.base, LocalImage)]
    return BuildPlan(
        fingerprint=dockerfile_fingerprint(written),
        bases=[stage.base for stage in written if isinstance(stage.base, LocalImage)],
        run=partial(execute, stages=stages, context=context, secrets=options.secrets, uses_cache=not options.force),
        origin_index=with_base.index(stages[-1]) if stages[-1] in with_base else None,
        steps=partial(_planned_steps, stages, inputs),
    )


def _base_and_config(image: str, *, downloads: bool, inputs: PlanInputs) -> tuple[LocalImage | AbsentBase, ImageConfig]:
    base = inputs.open_base(image) if downloads and not inputs.options.is_dry_run else inputs.find_base(image)
    if isinstance(base, AbsentBase):
        return base, base.config
    config = base.container.config or ImageConfig()
    if not base.container.converted:
        config = config.changed(env=_variables_of(base, inputs))
    return base, config


def _variables_of(base: LocalImage, inputs: PlanInputs) -> dict[str, str]:
    """Start an image whose scripts sifman does not know, and return the variables that come from the image itself."""
    with inputs.open_executor() as executor:
        variables = executor.own_variables_of(base)

    def is_from_image(name: str, value: str) -> bool:
        is_from_caller = name != "PATH" and inputs.session.environ.get(name) == value
        return not (is_from_caller or name in _SHELL_VARIABLES or name.startswith(_LAUNCH_PREFIXES))

    return {name: value for name, value in variables.items() if value and is_from_image(name, value)}


def _planned_steps(stages: Sequence[Stage], inputs: PlanInputs) -> Iterator[PlannedStep]:
    """Yield what a build would do with each base and each step."""
    session = inputs.session
    states: dict[Stage, str] = {}  # of the stages whose every step is cached
    for stage in stages:
        line = stage.instruction.line
        if stage.parent:
            state = states.get(stage.parent)
            yield PlannedStep(action="stage", line=line, text=f"FROM {stage.parent.name}")
        elif isinstance(stage.base, AbsentBase):
            state = None
            yield PlannedStep(action=stage.base.action, line=line, text=f"FROM {stage.base.name}")
        else:
            state = state_of_base(stage.base, session)
            yield PlannedStep(action="stored", line=line, text=f"FROM {stage.base.name if stage.base else 'scratch'}")

        for step in stage.steps:
            result = None
            with suppress(KeyError):  # it needs a stage that is not cached
                if state and not inputs.options.force:
                    file = session.stores.writable.build_cache.find(step_key(step, state, states))
                    result = read_segment_file(file) if file else None
            state = state_after(state, result) if state and result else None
            yield PlannedStep(
                action="cached" if state else "run", line=step.instruction.line, text=step.instruction.summary
            )
        if state:
            states[stage] = state
