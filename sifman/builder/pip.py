"""The recipe kind that adds Python packages to an image, as one new layer."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sifman.base.errors import SifmanError
from sifman.builder import pip_driver
from sifman.builder.executor import BUILD_FOLDER, BuildExecutor, BuildResult, StepError, build_bind
from sifman.builder.pip_requirements import requirement_lines, requirements_fingerprint
from sifman.builder.planning import BuildPlan, PlanInputs, Recipe
from sifman.images.local import LocalImage
from sifman.launch.request import ExecRequest
from sifman.sif.derive import Changes

PIP_ENV = {
    "PYTHONNOUSERSITE": "1",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_WARN_SCRIPT_LOCATION": "0",
    "PIP_REQUIRE_VIRTUALENV": "0",
    "PIP_USER": "0",
}
"""Makes pip install into the image, whatever the user's own packages and settings are."""


def plan(recipe: Recipe | None, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that installs a requirements file and the packages of --pip, with the base's own pip."""
    options = inputs.options
    if not options.base:
        raise SifmanError("Python packages need an image to go into", "--from IMAGE", code="missing-option")
    base = inputs.open_base(options.base)
    python = base.container.which("python", "python3") if base.container.contents else "python3"
    if not python:
        raise SifmanError(f"{base.name} has no Python on its PATH to install packages for", code="missing-in-image")

    lines, pip_arguments = list(options.packages), list(options.packages)
    if recipe:
        lines += requirement_lines(recipe.file)
        pip_arguments = ["-r", str(recipe.file), *pip_arguments]
    if any(re.match(r"(-e|--editable)\b", line) for line in lines):
        raise SifmanError(
            "an editable install (-e) would point outside the image",
            "leave out the -e",
            code="unsupported-recipe",
        )
    return BuildPlan(
        fingerprint={"kind": "pip", "requirements": requirements_fingerprint(lines, Path.cwd())},
        bases=[base],
        run=partial(_install, base=base, python=python, pip_arguments=pip_arguments),
    )


def _install(executor: BuildExecutor, *, base: LocalImage, python: str, pip_arguments: Sequence[str]) -> BuildResult:
    folder = executor.new_folder("pip")
    shutil.copy(pip_driver.__file__, folder / "driver.py")
    for name in ("root", "tmp"):
        (folder / name).mkdir()
    driver = [python, f"{BUILD_FOLDER}/driver.py", f"{BUILD_FOLDER}/root", f"{BUILD_FOLDER}/removed.json"]
    request = ExecRequest(
        command=[*driver, *pip_arguments],
        binds=[build_bind(folder, BUILD_FOLDER)],
        env={**PIP_ENV, "TMPDIR": f"{BUILD_FOLDER}/tmp"},
    )
    try:
        executor.run_in(base, "pip install", request)
    except StepError as error:
        if _could_not_import_pip(error.output):
            raise SifmanError(
                f"the {python} of {base.name} has no pip",
                "a Dockerfile that installs it",
                code="missing-in-image",
            ) from error
        raise
    removed = json.loads((folder / "removed.json").read_bytes())
    return executor.layer_on(base, Changes(folder / "root", removed=removed), env={})


def _could_not_import_pip(output: Sequence[str]) -> bool:
    """Return whether the output ends in Python's ImportError for pip. Python 2 and 3 quote the name differently."""
    return bool(output) and "No module named" in output[-1] and "pip" in output[-1]
