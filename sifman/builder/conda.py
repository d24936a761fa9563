"""The recipe kinds that make an image of a conda environment, which is then active for every command."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from sifman.base import rattler
from sifman.base.conda_archive import ListedPackage
from sifman.base.conda_solver import SolverTarget, own_subdir
from sifman.base.contents import PathKind
from sifman.base.errors import SifmanError
from sifman.base.expansion import expand_variables
from sifman.base.log import logger
from sifman.base.text import format_count, without_login
from sifman.builder import conda_lock
from sifman.builder.conda_file import CondaEnvironment, parse_environment
from sifman.builder.conda_pip import PipSection
from sifman.builder.conda_prefix import SCRATCH_PER_PACKAGE_BYTE, CondaPrefix, glibc_of
from sifman.builder.executor import BuildExecutor, BuildResult
from sifman.builder.keys import Fingerprint
from sifman.builder.planning import BuildPlan, PlanInputs, Recipe
from sifman.container.node_selector import NodeSelector, gpu_nodes, newest_common_cuda, selected_nodes
from sifman.images.local import LocalImage
from sifman.images.session import Session
from sifman.sif.derive import Changes

DEFAULT_BASE = "docker.io/library/debian:12-slim"
PREFIX = "/opt/environment"
"""Where the environment lies in the image."""
_CONDA_FORGE = "https://conda.anaconda.org/conda-forge"

_InstallPackages = Callable[[BuildExecutor, Path, Path], Sequence[rattler.Package]]
"""Installs conda packages into a folder, with a second folder as its cache, and returns them."""


def read_environment(recipe: Recipe) -> CondaEnvironment:
    """Return the environment that a recipe describes."""
    return parse_environment(recipe.text, recipe.file)


def read_lock(recipe: Recipe, arguments: Mapping[str, str], used_arguments: set[str]) -> conda_lock.CondaLock:
    """Return the exact packages that a recipe lists for this machine, in the categories that an argument chooses."""
    if re.search(conda_lock.EXPLICIT_PATTERN, recipe.text):
        return conda_lock.parse_explicit(recipe.text, recipe.file, own_subdir())
    used_arguments.add(conda_lock.CATEGORIES_ARGUMENT)
    categories = arguments.get(conda_lock.CATEGORIES_ARGUMENT, "").replace(",", " ").split() or ["main"]
    return conda_lock.parse_conda_lock(recipe.text, recipe.file, own_subdir(), categories)


# 1. Plan.


def plan(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that solves an environment for the GPU nodes' driver, and installs it on a base."""
    environment, environ, mirror = read_environment(recipe), inputs.session.environ, _mirror_of(inputs)
    channels = list(dict.fromkeys(environment.channels_with(mirror, environ)))
    specs = environment.specs_with(mirror, environ)
    pip = PipSection.read(environment.pip, recipe.file.parent, environ)
    cuda = _newest_cuda_of(inputs.options.nodes, inputs.session)
    base = _open_base(inputs)

    install_packages = partial(_solve_and_install, specs=specs, channels=channels, base=base, cuda=cuda)
    installation = _CondaInstallation(
        base=base, install_packages=install_packages, pip=pip, variables=environment.variables
    )
    return installation.plan({"kind": "conda", "channels": channels, "specs": sorted(specs), "cuda": cuda})


def plan_locked(recipe: Recipe, inputs: PlanInputs) -> BuildPlan:
    """Return the plan that installs the exact packages of a conda-lock file or an @EXPLICIT list on a base."""
    lock, environ = read_lock(recipe, inputs.options.arguments, inputs.used_arguments), inputs.session.environ
    if inputs.options.nodes != NodeSelector():
        logger.warning("%s fixes every package, so the nodes' driver changes nothing", recipe.file)
    packages = [
        replace(package, address=_mirrored(expand_variables(package.address, environ), _mirror_of(inputs)))
        for package in lock.packages
    ]
    pip = PipSection.read(lock.pip, recipe.file.parent, environ, is_locked=True)
    base = _open_base(inputs)

    install_packages = partial(_install_listed, packages=packages)
    installation = _CondaInstallation(base=base, install_packages=install_packages, pip=pip, variables=lock.variables)
    by_address = sorted(packages, key=lambda package: package.address)
    return installation.plan({"kind": "conda-lock", "packages": list(map(asdict, by_address))})


def _open_base(inputs: PlanInputs) -> LocalImage:
    base = inputs.open_base(inputs.options.base or DEFAULT_BASE)
    if base.container.find(PREFIX) is PathKind.FOLDER:
        raise SifmanError(
            f"{base.name} has a conda environment from sifman already",
            "--from, with that image's base",
            code="unsupported-recipe",
        )
    return base


def _mirror_of(inputs: PlanInputs) -> str | None:
    return inputs.session.settings.with_flags(conda_channel=inputs.options.channel or None).conda_channel


def _mirrored(address: str, mirror: str | None) -> str:
    """Return a package's address in the mirror, if it is one of conda-forge or of that mirror without its login."""
    if not mirror or not re.match(r"\w+://|/", mirror):
        return address
    mirror = mirror.rstrip("/")
    for channel in (_CONDA_FORGE, without_login(mirror)):
        path = address.removeprefix(channel)
        if path != address and re.fullmatch(r"/[^/]+/[^/]+", path):  # a longer one belongs to a label
            return mirror + path
    return address


def _newest_cuda_of(selector: NodeSelector, session: Session) -> str | None:
    """Return the newest CUDA version that all the selected nodes can run. None if no GPU is named or known."""
    if selector == NodeSelector() and not any(node.driver for node in selected_nodes(selector, session).values()):
        return None
    return newest_common_cuda(gpu_nodes(selector, session)) or None


# 2. Install.


@dataclass(frozen=True)
class _CondaInstallation:
    """What to install, and on which base."""

    base: LocalImage
    install_packages: _InstallPackages
    pip: PipSection
    variables: Mapping[str, str]

    def plan(self, of_conda_packages: Fingerprint) -> BuildPlan:
        """Return the plan. Its fingerprint is that of the conda packages, with pip's packages and the variables."""
        fingerprint = {**of_conda_packages, "pip": self.pip.fingerprint(), "variables": dict(self.variables)}
        return BuildPlan(fingerprint=fingerprint, bases=[self.base], run=self._run)

    def _run(self, executor: BuildExecutor) -> BuildResult:
        """Install the packages on the host, and finish the environment in the base, where it will be used."""
        build_folder, folder = executor.new_folder("work"), executor.new_folder("environment")
        packages = self.install_packages(executor, folder, build_folder / "cache")
        prefix = CondaPrefix(
            executor=executor,
            base=self.base,
            folder=folder,
            prefix=PREFIX,
            build_folder=build_folder,
            versions={package.name: package.version for package in packages},
        )
        prefix.run_post_link_scripts()
        pip_packages = self.pip.install(prefix) if self.pip.lines else []
        prefix.compile_modules()

        listed = [ListedPackage(address=it.address, sha256=it.sha256, md5=it.md5) for it in packages]
        lock = conda_lock.CondaLock(packages=listed, pip=pip_packages, variables=self.variables)
        (folder / "packages.txt").write_text(conda_lock.format_explicit(lock), "utf-8")
        return executor.layer_on(self.base, Changes(folder, PREFIX), env={**prefix.variables(), **self.variables})


def _solve_and_install(
    executor: BuildExecutor,
    folder: Path,
    cache: Path,
    *,
    specs: Sequence[str],
    channels: Sequence[str],
    base: LocalImage,
    cuda: str | None,
) -> list[rattler.Package]:
    target = SolverTarget(prefix=PREFIX, glibc=glibc_of(base, executor), cuda=cuda)
    if cuda:
        logger.info("solving for CUDA %s", cuda)
    else:
        logger.info("solving for no GPU; --driver or --for-partition names one")
    announce = partial(_announce, executor)
    return rattler.install(specs, folder, channels=channels, cache=cache, target=target, on_solved=announce)


def _install_listed(
    executor: BuildExecutor, folder: Path, cache: Path, *, packages: Sequence[ListedPackage]
) -> list[rattler.Package]:
    logger.info("downloading %s", format_count(len(packages), "conda package"))
    if unchecked := [package for package in packages if not package.sha256 and not package.md5]:
        logger.warning("the list has no hash for %s, which cannot be checked", format_count(len(unchecked), "package"))
    announce = partial(_announce, executor)
    return rattler.install_listed(packages, folder, cache=cache, relocated_to=PREFIX, on_downloaded=announce)


def _announce(executor: BuildExecutor, packages: Sequence[rattler.Package]) -> None:
    """Say how many packages are about to be installed, or raise an error if there is no room for them."""
    executor.require_space(SCRATCH_PER_PACKAGE_BYTE * sum(package.size for package in packages))
    logger.info("installing %s", format_count(len(packages), "conda package"))
