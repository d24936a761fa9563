"""The recipe kind that makes an image of a conda environment, which is then active for every command."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sifman.base import rattler
from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.text import format_count
from sifman.builder.conda_file import CondaEnvironment, parse_environment
from sifman.builder.conda_prefix import SCRATCH_PER_PACKAGE_BYTE, CondaPrefix, glibc_of
from sifman.builder.executor import BuildExecutor, BuildResult
from sifman.builder.pip import BUILD_FOLDER, requirement_lines, requirements_fingerprint
from sifman.builder.planning import BuildPlan, PlanInputs, Recipe
from sifman.container.node_selector import NodeSelector, gpu_nodes, newest_common_cuda, selected_nodes
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.sif.derive import Changes

DEFAULT_BASE = "docker.io/library/debian:12-slim"
PREFIX = "/opt/environment"
"""Where the environment lies in the image."""


def read_environment(recipe: Recipe) -> CondaEnvironment:
    """Return the environment that a recipe describes."""
    return parse_environment(recipe.text, recipe.file)


# 1. Plan.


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
        channels=list(dict.fromkeys(environment.channels_with(mirror))),
        specs=environment.specs_with(mirror),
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
    return newest_common_cuda(gpu_nodes(selector, session)) or None


def _with_absolute_include(line: str, folder: Path) -> str:
    """Return a line for pip in which the file of `-r` or `-c` no longer depends on where the line is written."""
    return re.sub(r"^(-r|-c) *(?:file:)?([^/\s].*)", lambda match: f"{match[1]} {folder / match[2]}", line)


def _included_lines(pip_lines: Sequence[str]) -> Iterator[str]:
    for line in pip_lines:
        if line.startswith(("-r ", "-c ")):
            yield from requirement_lines(Path(line.partition(" ")[2]))


# 2. Install.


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
        build_folder, folder = executor.new_folder("work"), executor.new_folder("environment")
        packages = self._install_packages(executor, folder, cache=build_folder / "cache")
        prefix = CondaPrefix(
            executor=executor,
            base=self.base,
            folder=folder,
            prefix=PREFIX,
            build_folder=build_folder,
            versions={package.name: package.version for package in packages},
        )
        prefix.run_post_link_scripts()
        pip_packages = self._install_pip_packages(prefix) if self.pip_lines else []
        prefix.compile_modules()

        listing = ["@EXPLICIT", *(package.address for package in packages), *(f"# pip: {pin}" for pin in pip_packages)]
        (folder / "packages.txt").write_text("".join(f"{line}\n" for line in listing))
        return executor.layer_on(self.base, Changes(folder, PREFIX), env={**prefix.variables(), **self.variables})

    def _install_packages(self, executor: BuildExecutor, folder: Path, *, cache: Path) -> list[rattler.Package]:
        def announce(packages: Sequence[rattler.Package]) -> None:
            executor.require_space(SCRATCH_PER_PACKAGE_BYTE * sum(package.size for package in packages))
            logger.info("installing %s", format_count(len(packages), "conda package"))

        target = rattler.SolverTarget(prefix=PREFIX, glibc=glibc_of(self.base, executor), cuda=self.cuda)
        if self.cuda:
            logger.info("solving for CUDA %s", self.cuda)
        else:
            logger.info("solving for no GPU; --driver or --for-partition names one")
        return rattler.install(
            self.specs, folder, channels=self.channels, cache=cache, target=target, on_solved=announce
        )

    def _install_pip_packages(self, prefix: CondaPrefix) -> list[str]:
        """Install the `pip:` section from the recipe's folder, and return all that pip then lists."""
        (prefix.build_folder / "requirements.txt").write_text("".join(f"{line}\n" for line in self.pip_lines))
        install = f'cd "$1" && python -m pip install -r {BUILD_FOLDER}/requirements.txt'
        script = f"{install} && python -m pip list --format=freeze > {BUILD_FOLDER}/frozen"
        prefix.run("pip install", script, [str(self.recipe_folder)])
        return (prefix.build_folder / "frozen").read_text().splitlines()
