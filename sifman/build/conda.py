"""The recipe kind that makes an image of a conda environment, which is then active for every command."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sifman.base import rattler
from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import excerpt, format_count, nearest
from sifman.build.executor import BuildExecutor, BuildResult, build_bind
from sifman.build.pip import BUILD_FOLDER, PIP_ENV, requirement_lines, requirements_fingerprint
from sifman.build.planning import BuildPlan, PlanInputs, Recipe
from sifman.container.node_selector import NodeSelector, gpu_nodes, selected_nodes
from sifman.gpu.tables import format_version, parse_version, tables
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.launch.envfile import require_variable_name
from sifman.launch.plan import ExecRequest
from sifman.sif.derive import Changes

DEFAULT_BASE = "docker.io/library/debian:12-slim"
PREFIX = "/opt/environment"
"""Where the environment lies in the image."""

_KEYS = ("name", "channels", "dependencies", "variables", "prefix")
_OLDEST_GLIBC = "2.17"
_SCRATCH_PER_PACKAGE_BYTE = 4
"""About how much room a package takes while it is installed, for each byte of its download."""
_ACTIVATE = f"""\
export CONDA_PREFIX={PREFIX} PATH={PREFIX}/bin:$PATH
for sifman_script in {PREFIX}/etc/conda/activate.d/*.sh; do
    if [ -f "$sifman_script" ]; then . "$sifman_script" >&2; fi
done
"""


# 1. Read the file.


@dataclass(frozen=True)
class CondaEnvironment:
    """What an environment.yml asks for."""

    name: str | None
    channels: Sequence[str]
    specs: Sequence[str]
    """The conda packages, each with any limit on its version."""
    pip: Sequence[str]
    """The lines of the `pip:` section."""
    variables: Mapping[str, str]


def read_environment(recipe: Recipe) -> CondaEnvironment:
    """Return the environment that an environment.yml describes, or raise an error that names the file's fault."""
    fields = _top_level_fields(recipe)
    specs, pip_lines = _dependencies(fields.get("dependencies"), recipe)
    variables = fields.get("variables") or {}
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise _invalid(f"{recipe.file}: 'variables' should hold lines of NAME: VALUE")
    for variable in variables:
        require_variable_name(variable, f"{recipe.file}: ")
    name = fields.get("name")
    return CondaEnvironment(
        name=name if isinstance(name, str) else None,
        channels=_list_of_texts(fields.get("channels"), "channels", recipe),
        specs=[*specs, "pip"] if pip_lines else specs,
        pip=pip_lines,
        variables=variables,
    )


def _top_level_fields(recipe: Recipe) -> dict[str, Any]:
    try:
        # Every value stays text: a version 3.10 must not become 3.1.
        fields = yaml.load(recipe.text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{recipe.file}, line {mark.line + 1}" if mark else recipe.file
        problem = getattr(error, "problem", None) or "it is malformed"
        raise _invalid(f"{location}: this is not YAML: {problem}") from error
    if not isinstance(fields, dict):
        raise _invalid(f"{recipe.file} is not a conda environment: it has no 'dependencies:'")
    fields = {str(key).lower(): value for key, value in fields.items()}
    for key in fields:
        if key not in _KEYS:
            suggestion = nearest(key, _KEYS, 1, cutoff=0)[0]
            raise _invalid(f"{recipe.file} has no key '{excerpt(key)}'; the nearest is '{suggestion}'")
    return fields


def _dependencies(entries: Any, recipe: Recipe) -> tuple[list[str], list[str]]:
    """Return the conda packages and the lines for pip, which stand in one list."""
    sections = []
    if isinstance(entries, list):
        sections = [entry for entry in entries if isinstance(entry, dict)]
        entries = [entry for entry in entries if not isinstance(entry, dict)]
    if other_keys := [key for section in sections for key in section if key.lower() != "pip"]:
        raise _invalid(f"{recipe.file}: '{excerpt(other_keys[0])}:' is not a package or the pip: section")

    specs = _list_of_texts(entries, "dependencies", recipe)
    pip_lines = []
    for section in sections:
        for lines in section.values():
            pip_lines += _list_of_texts(lines, "pip", recipe)
    if not specs and not pip_lines:
        raise _invalid(f"{recipe.file} lists no dependencies")
    return specs, pip_lines


def _list_of_texts(value: Any, key: str, recipe: Recipe) -> list[str]:
    entries = value or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise _invalid(f"{recipe.file}: '{key}' should be a list, with '- ' before each item")
    return [entry.strip() for entry in entries if entry.strip()]


def _invalid(message: str) -> SifmanError:
    return SifmanError(message, code="invalid-recipe")


# 2. Plan.


def plan(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that solves an environment for the GPU nodes' driver, and installs it on a base."""
    options, folder = inputs.options, recipe.file.parent
    environment = read_environment(recipe)
    cuda = _newest_cuda_of(options.nodes, inputs.session)
    base = inputs.open_base(options.base or DEFAULT_BASE)
    if base.container.find(PREFIX) is PathKind.FOLDER:
        raise SifmanError(
            f"{base.name} has a conda environment from sifman already",
            "--from, with that image's base",
            code="unsupported-recipe",
        )

    mirror = options.channel or inputs.session.settings.conda_channel
    installation = _CondaInstallation(
        base=base,
        channels=_channels(environment, mirror),
        specs=[spec.removeprefix("conda-forge::") if mirror else spec for spec in environment.specs],
        pip_lines=[_with_absolute_include(line, folder) for line in environment.pip],
        variables=environment.variables,
        cuda=cuda,
        recipe_folder=folder,
    )
    fingerprint = {
        "kind": "conda",
        "channels": installation.channels,
        "specs": sorted(installation.specs),
        "pip": requirements_fingerprint([*environment.pip, *_included_lines(installation.pip_lines)], folder),
        "variables": dict(environment.variables),
        "cuda": cuda,
    }
    return BuildPlan(fingerprint=fingerprint, bases=[base], run=installation.run)


def _newest_cuda_of(selector: NodeSelector, session: Session) -> str | None:
    """Return the newest CUDA version that all the selected nodes can run. None if no GPU is named or known."""
    if selector == NodeSelector() and not any(node.driver for node in selected_nodes(selector, session).values()):
        return None
    newest = [
        parse_version(node.cuda or "") or tables().cuda_of(node.driver or "") for node in gpu_nodes(selector, session)
    ]
    return format_version(min(newest)) or None


def _channels(environment: CondaEnvironment, mirror: str | None) -> list[str]:
    """Return the file's channels and those that its packages name, with the mirror in the place of conda-forge."""
    if "defaults" in environment.channels:
        logger.warning("left out the channel 'defaults', which has licence terms; to use it, write its address")
    channels = [name for name in environment.channels if name not in ("defaults", "nodefaults")] or ["conda-forge"]
    channels += [spec.partition("::")[0] for spec in environment.specs if "::" in spec]
    if mirror:
        channels = [mirror if name == "conda-forge" else name for name in channels]
    return list(dict.fromkeys(channels))


def _with_absolute_include(line: str, folder: Path) -> str:
    """Return a line for pip in which the file of `-r` or `-c` no longer depends on where the line is written."""
    return re.sub(r"^(-r|-c) *(?:file:)?([^/\s].*)", lambda match: f"{match[1]} {folder / match[2]}", line)


def _included_lines(pip_lines: Sequence[str]) -> Iterator[str]:
    for line in pip_lines:
        if line.startswith(("-r ", "-c ")):
            yield from requirement_lines(Path(line.partition(" ")[2]))


# 3. Install.


@dataclass(frozen=True)
class _CondaInstallation:
    """What to solve and install, and on which base."""

    base: LocalImage
    channels: list[str]
    specs: list[str]
    pip_lines: list[str]
    variables: Mapping[str, str]
    cuda: str | None
    recipe_folder: Path

    def run(self, executor: BuildExecutor) -> BuildResult:
        """Install the packages on the host, and finish the environment in the base, where it will be used."""
        build_folder, prefix = executor.new_folder("work"), executor.new_folder("environment")
        packages = self._install_packages(executor, prefix, cache=build_folder / "cache")

        binds = [build_bind(prefix, PREFIX), build_bind(build_folder, BUILD_FOLDER)]
        step_env = {**PIP_ENV, "TMPDIR": BUILD_FOLDER, "PREFIX": PREFIX}
        (build_folder / "requirements.txt").write_text("".join(f"{line}\n" for line in self.pip_lines))
        shell = "bash" if self.base.container.which("bash") else "/bin/sh"
        for step, script in self._steps(prefix, packages):
            command = [shell, "-c", _ACTIVATE + script, "sifman", str(self.recipe_folder)]
            executor.run_in(self.base, step, ExecRequest(command=command, binds=binds, env=step_env))

        pip_packages = (build_folder / "frozen").read_text().splitlines() if self.pip_lines else []
        listing = ["@EXPLICIT", *(package.address for package in packages), *(f"# pip: {pin}" for pin in pip_packages)]
        (prefix / "packages.txt").write_text("".join(f"{line}\n" for line in listing))

        activation = self._activation_variables(executor, ExecRequest(binds=binds))
        env = {**activation, **_cuda_variables(packages), **self.variables}
        return executor.layer_on(self.base, Changes(prefix, PREFIX), env=env)

    def _install_packages(self, executor: BuildExecutor, prefix: Path, *, cache: Path) -> list[rattler.Package]:
        def announce(packages: Sequence[rattler.Package]) -> None:
            executor.require_space(_SCRATCH_PER_PACKAGE_BYTE * sum(package.size for package in packages))
            logger.info("installing %s", format_count(len(packages), "conda package"))

        ldd_output = executor.output_in(self.base, ExecRequest(command=["ldd", "--version"]))
        glibc = re.search(r"(?m)^ldd .* ([0-9]+\.[0-9]+)$", ldd_output)
        target = rattler.SolverTarget(prefix=PREFIX, glibc=glibc[1] if glibc else _OLDEST_GLIBC, cuda=self.cuda)
        if self.cuda:
            logger.info("solving for CUDA %s", self.cuda)
        else:
            logger.info("solving for no GPU; --driver or --for-partition names one")
        return rattler.install(
            self.specs, prefix, channels=self.channels, cache=cache, target=target, on_solved=announce
        )

    def _steps(self, prefix: Path, packages: Sequence[rattler.Package]) -> list[tuple[str, str]]:
        """Return the name and the shell script of each step that runs in the base. $1 is the recipe's folder."""
        steps = []
        for package in packages:
            script = f"bin/.{package.name}-post-link.sh"
            if (prefix / script).exists():
                variables = shlex.join([f"PKG_NAME={package.name}", f"PKG_VERSION={package.version}"])
                steps.append((f"the post-link script of {package.name}", f"export {variables}; . {PREFIX}/{script}"))
        if self.pip_lines:
            install = f'cd "$1" && python -m pip install -r {BUILD_FOLDER}/requirements.txt'
            steps.append(("pip install", f"{install} && python -m pip list --format=freeze > {BUILD_FOLDER}/frozen"))
        if (prefix / "bin/python").exists():  # a read-only image would compile its modules again at every start
            modules = f"{PREFIX}/lib/python[0-9].*[0-9]"
            steps.append(("compiling", f"python -m compileall -q {modules} >/dev/null 2>&1; true"))
        return steps

    def _activation_variables(self, executor: BuildExecutor, request: ExecRequest) -> dict[str, str]:
        """Return what the activation scripts set. They run once, here, and the image's configuration keeps that."""
        before = executor.environment_in(self.base, request, script=":")
        after = executor.environment_in(self.base, request, script=_ACTIVATE)
        changed = {name: value for name, value in after.items() if before.get(name) != value and name != "_"}
        user_packages = before.get("PYTHONUSERBASE", os.devnull)
        search_path = [folder for folder in after["PATH"].split(":") if not folder.startswith(user_packages)]
        return {**changed, "PATH": ":".join(search_path)}


def _cuda_variables(packages: Sequence[rattler.Package]) -> dict[str, str]:
    """Return CUDA_VERSION if there is a toolkit among the packages, so that the image can be checked like any other."""
    versions = {package.name: package.version for package in packages}
    toolkit = versions.get("cudatoolkit") or versions.get("cuda-version") or versions.get("pytorch-cuda")
    if not toolkit:
        return {}
    major_and_minor = (*parse_version(toolkit), 0)[:2]
    return {"CUDA_VERSION": format_version(major_and_minor)}
