"""The recipe kind of Apptainer's definition files.

The runtime builds them. sifman gets the bases, and packs the result.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from glob import glob
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.log import logger
from sifman.base.oci import ImageConfig
from sifman.base.text import excerpt
from sifman.builder.context import fingerprint_of
from sifman.builder.executor import BuildExecutor, BuildResult, StepError, build_bind
from sifman.builder.planning import BuildPlan, OpenBase, PlanInputs, Recipe
from sifman.images.local import LocalImage, open_pinned
from sifman.launch.binds import bind_flags
from sifman.launch.request import ExecRequest
from sifman.sif.derive import Changes

_SECTION = re.compile(
    r"(?im)^[ \t]*%(arguments|setup|files|environment|post|pre|runscript|startscript|test|labels|help|app\w+)\b(.*)$"
)
_HEADER = re.compile(r"(?im)^[ \t]*(bootstrap|from|registry|namespace)[ \t]*:[ \t]*(.*?)[ \t]*(?:#.*)?$")
_STAGE_START = re.compile(r"(?im)^[ \t]*bootstrap[ \t]*:")
_AGENTS_OF_SIFMAN = ("docker", "oras", "localimage", "docker-archive", "oci-archive")
"""The values of `Bootstrap:` for which sifman gets the base. The others are left to the runtime."""
_UNPACKED_RATIO = 3
"""About how many times larger an image is once it is unpacked."""
_SHELL_TRACE = "+ "


@dataclass(frozen=True)
class _DefinitionStage:
    """One stage of a definition file, as the runtime is to see it."""

    text: str
    base: LocalImage | None
    """None if the runtime gets the base itself."""


# 1. Plan.


def plan(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that has the runtime build a definition file."""
    arguments, environ = inputs.options.arguments, inputs.session.environ
    return plan_definition(recipe, arguments, inputs.open_base, inputs.used_arguments, environ)


def plan_definition(
    recipe: Recipe,
    arguments: Mapping[str, str],
    open_base: OpenBase,
    used_arguments: set[str],
    environ: Mapping[str, str],
) -> BuildPlan:
    """Return what `plan` does, without needing a session. `environ` has the variables that %files may use."""
    text = _with_arguments(recipe, arguments, used_arguments)
    starts = [match.start() for match in _STAGE_START.finditer(text)]
    if not starts:
        raise SifmanError(f"{recipe.file} has no 'Bootstrap:' line", code="invalid-recipe")
    ends = [*starts[1:], len(text)]
    stages = [_read_stage(text[start:end], recipe, open_base) for start, end in zip(starts, ends)]

    final_text = "".join(stage.text for stage in stages)
    fingerprint = {
        "kind": "definition",
        "lines": [line.rstrip() for line in final_text.split("\n") if line.strip()],
        "files": _copied_files(final_text, environ),
    }
    return BuildPlan(
        fingerprint=fingerprint,
        bases=[stage.base for stage in stages if stage.base],
        run=partial(_build, recipe=recipe, stages=stages),
    )


def _with_arguments(recipe: Recipe, given: Mapping[str, str], used_arguments: set[str]) -> str:
    """Return the text with each {{ NAME }} filled in. Apptainer before 1.2 and SingularityCE before 4 cannot."""
    values = {}
    for line in _section_lines(recipe.text, "arguments"):
        name, equals, default = line.partition("=")
        if equals:
            values[name.strip()] = default.strip()
    values.update(given)

    def value_of(match: re.Match[str]) -> str:
        name = match[1]
        line_start = recipe.text.rfind("\n", 0, match.start()) + 1
        if recipe.text[line_start:].lstrip().startswith("#"):
            return match[0]
        if name not in values:
            line_number = recipe.text.count("\n", 0, match.start()) + 1
            raise SifmanError(
                f"{recipe.file}, line {line_number}: {name} has no value",
                f"--build-arg {name}=VALUE",
                code="invalid-recipe",
            )
        used_arguments.add(name)
        return values[name]

    text = re.sub(r"\{\{\s*(\w+)\s*\}\}", value_of, recipe.text)
    for body in _section_bodies(text, "arguments"):
        text = re.sub(rf"(?im)^[ \t]*%arguments\b.*(?-i:{re.escape(body)})", "", text, count=1)
    return _SECTION.sub(lambda heading: f"%{heading[1].lower()}{heading[2]}", text)


def _section_bodies(text: str, name: str) -> list[str]:
    """Return the body of each section of that name, except `%files from STAGE`, whose sources are not on the host."""
    headings = list(_SECTION.finditer(text))
    ends = [*(heading.start() for heading in headings[1:]), len(text)]
    return [
        _STAGE_START.split(text[heading.end() : end])[0]
        for heading, end in zip(headings, ends)
        if heading[1].lower() == name and "from" not in heading[2]
    ]


def _section_lines(text: str, name: str) -> list[str]:
    """Return the lines of those sections, without empty ones and comments."""
    lines = (line.strip() for body in _section_bodies(text, name) for line in body.split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def _read_stage(text: str, recipe: Recipe, open_base: OpenBase) -> _DefinitionStage:
    """Return the stage, with a header that names a local file if sifman can get its base."""
    first_section = _SECTION.search(text)
    header_end = first_section.start() if first_section else len(text)
    header, sections = text[:header_end], text[header_end:]
    fields = {key.lower(): value for key, value in _HEADER.findall(header)}
    agent = fields["bootstrap"].lower()
    if agent not in _AGENTS_OF_SIFMAN:
        return _DefinitionStage(text=text, base=None)
    if not fields.get("from"):
        raise SifmanError(f"{recipe.file}: 'Bootstrap: {agent}' needs a 'From:' line", code="invalid-recipe")

    image = "/".join(filter(None, (fields.get("registry"), fields.get("namespace"), fields["from"])))
    if agent == "localimage" and os.path.exists(image):
        image = os.path.abspath(image)
    base = open_base(f"{agent}:{image}" if agent.endswith("-archive") else image)
    other_fields = _HEADER.sub("", header).strip()
    local_header = f"Bootstrap: localimage\nFrom: {base.container.path}\n{other_fields}\n"
    return _DefinitionStage(text=f"{local_header}\n{sections}\n", base=base)


def _copied_files(text: str, environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the path and the hash of each source in %files. As the runtime does, it looks in the working directory."""
    files = []
    for line in (*_section_lines(text, "files"), *_section_lines(text, "appfiles")):
        try:
            source = shlex.split(line)[0]
        except ValueError:  # a quote is not closed
            source = line.split()[0]
        for path in sorted(glob(expand_variables(source, environ))):
            files.append((path, fingerprint_of(Path(path))))
    return files


# 2. Build.


def _build(executor: BuildExecutor, *, recipe: Recipe, stages: Sequence[_DefinitionStage]) -> BuildResult:
    base_bytes = sum(stage.base.container.path.stat().st_size for stage in stages if stage.base)
    executor.require_space(_UNPACKED_RATIO * base_bytes)
    file, sandbox = executor.scratch / "recipe.def", executor.scratch / "root"
    file.write_bytes(os.fsencode("".join(stage.text for stage in stages)))

    base, fakeroot = stages[-1].base, executor.fakeroot
    argv = fakeroot.command("build", trial_image=base.container.path if base else None)
    argv += [*_own_temporary_folders(executor), "--sandbox", str(sandbox), str(file)]
    try:
        executor.run_step(str(recipe.file), argv, env=fakeroot.environment())
    except StepError as error:
        raise StepError(_failed_step(error.output, recipe), error.status, error.output) from error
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


def _failed_step(output: Sequence[str], recipe: Recipe) -> str:
    """Return what to call the step that failed. The runtime's shell prints each command before it runs it."""
    commands = [line.removeprefix(_SHELL_TRACE) for line in output if line.startswith(_SHELL_TRACE)]
    return f"'{excerpt(commands[-1])}' in {recipe.file}" if commands else str(recipe.file)


def _config_of(sandbox: Path, stage: _DefinitionStage, executor: BuildExecutor) -> ImageConfig:
    """Return the base's configuration, with the values that the variables of %environment have in the built image."""
    config = ImageConfig()
    if stage.base and stage.base.container.config:
        config = stage.base.container.config
    names = re.findall(r"\b([A-Za-z_]\w*)=", "".join(_section_bodies(stage.text, "environment")))
    if not names or not os.path.lexists(sandbox / "bin/sh"):
        return config
    built = open_pinned(str(sandbox), executor.session, executor.pull_options)
    variables = executor.environment_in(built, ExecRequest(env={"PYTHONUSERBASE": os.devnull}))
    return config.changed(env={name: variables[name] for name in names if name in variables})
