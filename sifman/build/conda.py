"""A conda environment as an image, activated for every command."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sifman.base import rattler
from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt, format_count, nearest
from sifman.build.executor import BuildExecutor, BuildPlan, BuildResult
from sifman.build.pip import PIP_ENV, WORK, requirement_lines, with_local_files
from sifman.build.recipes import Recipe
from sifman.gpu.tables import dotted, version
from sifman.images.local import LocalImage
from sifman.launch.binds import Bind
from sifman.launch.envfile import require_name
from sifman.launch.plan import ExecRequest
from sifman.sif.derive import Changes

DEFAULT_BASE = "docker.io/library/debian:12-slim"
PREFIX = "/opt/environment"
_KEYS = ("name", "channels", "dependencies", "variables", "prefix")
_OLDEST_GLIBC = "2.17"
_ACTIVATE = f"""\
export CONDA_PREFIX={PREFIX} PATH={PREFIX}/bin:$PATH
for sifman_script in {PREFIX}/etc/conda/activate.d/*.sh; do
    if [ -f "$sifman_script" ]; then . "$sifman_script" >&2; fi
done
"""


@dataclass(frozen=True)
class Environment:
    name: str | None
    channels: Sequence[str]
    specs: Sequence[str]
    pip: Sequence[str]
    variables: Mapping[str, str]


def read_environment(recipe: Recipe) -> Environment:
    try:
        # Every value stays text: a version 3.10 must not become 3.1.
        fields = yaml.load(recipe.text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{recipe.file}, line {mark.line + 1}" if mark else recipe.file
        raise SifmanError(
            f"{where}: this is not YAML: {getattr(error, 'problem', None) or 'it is malformed'}", code="invalid-recipe"
        ) from error
    if not isinstance(fields, dict):
        raise SifmanError(f"{recipe.file} is not a conda environment: it has no 'dependencies:'", code="invalid-recipe")
    fields = {str(key).lower(): value for key, value in fields.items()}
    if unknown := [key for key in fields if key not in _KEYS]:
        match = nearest(unknown[0], _KEYS, 1, cutoff=0)[0]
        raise SifmanError(
            f"{recipe.file} has no key '{excerpt(unknown[0])}'; the nearest is '{match}'", code="invalid-recipe"
        )

    def texts(value: Any, key: str) -> list[str]:
        if not isinstance(value or [], list) or not all(isinstance(item, str) for item in value or []):
            raise SifmanError(
                f"{recipe.file}: '{key}' should be a list, with '- ' before each item", code="invalid-recipe"
            )
        return [item.strip() for item in value or [] if item.strip()]

    listed = fields.get("dependencies")
    sections = [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
    if other := [key for section in sections for key in section if key.lower() != "pip"]:
        raise SifmanError(
            f"{recipe.file}: '{excerpt(other[0])}:' is not a package or the pip: section", code="invalid-recipe"
        )
    specs = texts([item for item in listed if item not in sections] if sections and listed else listed, "dependencies")
    pip = [line for section in sections for value in section.values() for line in texts(value, "pip")]
    variables, name = fields.get("variables") or {}, fields.get("name")
    if not specs and not pip:
        raise SifmanError(f"{recipe.file} lists no dependencies", code="invalid-recipe")
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise SifmanError(f"{recipe.file}: 'variables' should hold lines of NAME: VALUE", code="invalid-recipe")
    for variable in variables:
        require_name(variable, f"{recipe.file}: ")
    channels = texts(fields.get("channels"), "channels")
    return Environment(name if isinstance(name, str) else None, channels, specs + ["pip"] * bool(pip), pip, variables)


def plan_conda(
    recipe: Recipe, environment: Environment, base: LocalImage, cuda: str | None, mirror: str | None
) -> BuildPlan:
    """`cuda` is the newest version that the GPU nodes' driver runs."""
    if base.container.find(PREFIX) is PathKind.FOLDER:
        raise SifmanError(
            f"{base.name} has a conda environment from sifman already",
            "--from, with that image's base",
            code="unsupported-recipe",
        )
    if "defaults" in environment.channels:
        logger.warning("left out the channel 'defaults', which has licence terms; to use it, write its address")
    named = [name for name in environment.channels if name not in ("defaults", "nodefaults")] or ["conda-forge"]
    named += [spec.partition("::")[0] for spec in environment.specs if "::" in spec]
    channels = list(dict.fromkeys(mirror if mirror and name == "conda-forge" else name for name in named))
    specs = [spec.removeprefix("conda-forge::") if mirror else spec for spec in environment.specs]
    folder = recipe.file.parent
    lines = [
        re.sub(r"^(-r|-c) *(?:file:)?([^/\s].*)", lambda found: f"{found[1]} {folder / found[2]}", line)
        for line in environment.pip
    ]
    nested = [inner for line in lines if re.match("-[rc] ", line) for inner in requirement_lines(Path(line[3:]))]

    def run(executor: BuildExecutor) -> BuildResult:
        work, prefix = executor.folder("work"), executor.folder("environment")
        found = re.search(r"(?m)^ldd .* ([0-9]+\.[0-9]+)$", executor.ask_in(base, ExecRequest(["ldd", "--version"])))
        machine = rattler.SolverTarget(found[1] if found else _OLDEST_GLIBC, cuda)
        logger.info("solving for %s", f"CUDA {cuda}" if cuda else "no GPU; --driver or --for-partition names one")

        def announce(packages: Sequence[rattler.Package]) -> None:
            executor.require_space(4 * sum(item.size for item in packages))
            logger.info("installing %s", format_count(len(packages), "conda package"))

        packages = rattler.install(
            specs, prefix, channels=channels, cache=work / "cache", inside=(PREFIX, machine), solved=announce
        )
        binds = [Bind(str(prefix), PREFIX, "the build"), Bind(str(work), WORK, "the build")]
        request = ExecRequest(binds=binds, env={**PIP_ENV, "TMPDIR": WORK, "PREFIX": PREFIX})
        (work / "requirements.txt").write_text("".join(f"{line}\n" for line in lines))
        shell = "bash" if base.container.which("bash") else "/bin/sh"
        for step, script in _steps(prefix, packages, folder if lines else None):
            executor.run_in(
                base,
                step,
                ExecRequest([shell, "-c", _ACTIVATE + script, "sifman", str(folder)], binds=binds, env=request.env),
            )
        frozen = (work / "frozen").read_text().splitlines() if lines else []
        record = ["@EXPLICIT", *(item.address for item in packages), *(f"# pip: {line}" for line in frozen)]
        (prefix / "packages.txt").write_text("\n".join([*record, ""]))
        env = {**_activation(executor, base, ExecRequest(binds=binds)), **_cuda_of(packages), **environment.variables}
        return executor.over(base, Changes(prefix, PREFIX), env)

    fingerprint = {
        "kind": "conda",
        "channels": channels,
        "specs": sorted(specs),
        "pip": list(with_local_files([*environment.pip, *nested], folder)),
        "variables": dict(environment.variables),
        "cuda": cuda,
    }
    return BuildPlan(fingerprint, [base], run)


def _steps(prefix: Path, packages: Sequence[rattler.Package], folder: Path | None) -> list[tuple[str, str]]:
    steps = []
    for item in packages:
        if (prefix / (script := f"bin/.{item.name}-post-link.sh")).exists():
            names = shlex.join([f"PKG_NAME={item.name}", f"PKG_VERSION={item.version}"])
            steps.append((f"the post-link script of {item.name}", f"export {names}; . {PREFIX}/{script}"))
    if folder:
        install = f'cd "$1" && python -m pip install -r {WORK}/requirements.txt'
        steps.append(("pip install", f"{install} && python -m pip list --format=freeze > {WORK}/frozen"))
    if (prefix / "bin/python").exists():  # a read-only image would compile them again at every start
        steps.append(("compiling", f"python -m compileall -q {PREFIX}/lib/python[0-9].*[0-9] >/dev/null 2>&1; true"))
    return steps


def _activation(executor: BuildExecutor, base: LocalImage, request: ExecRequest) -> dict[str, str]:
    """The activation scripts run once, here, and their result becomes part of the image's configuration."""
    before, after = (executor.environment_in(base, request, script) for script in (":", _ACTIVATE))
    env = {name: value for name, value in after.items() if before.get(name) != value and name != "_"}
    own = before.get("PYTHONUSERBASE", os.devnull)
    return {**env, "PATH": ":".join(item for item in after["PATH"].split(":") if not item.startswith(own))}


def _cuda_of(packages: Sequence[rattler.Package]) -> dict[str, str]:
    found = {item.name: item.version for item in packages}
    toolkit = found.get("cudatoolkit") or found.get("cuda-version") or found.get("pytorch-cuda")
    return {"CUDA_VERSION": dotted((*version(toolkit), 0)[:2])} if toolkit else {}
