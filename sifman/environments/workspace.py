"""One environment on its base, with all that locking and building it share. Each part is made when first needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sifman.base import rattler
from sifman.base.environment_spec import EnvironmentSpec
from sifman.base.errors import SifmanError
from sifman.base.log import logger
from sifman.base.platform import host_platform
from sifman.base.text import format_count
from sifman.builder.build import with_apt_packages
from sifman.builder.conda_prefix import SCRATCH_PER_PACKAGE_BYTE, CondaPrefix
from sifman.builder.executor import BuildExecutor
from sifman.environments import venv
from sifman.environments.addresses import has_login
from sifman.environments.dependencies import Declaration
from sifman.environments.files import ProjectFiles
from sifman.environments.indexes import read_index_settings
from sifman.environments.interpreter import Python
from sifman.environments.steps import Steps
from sifman.images.local import LocalImage, open_local
from sifman.images.session import Session


@dataclass
class Workspace:
    """An environment whose base is known, during one sync."""

    spec: EnvironmentSpec
    declaration: Declaration
    files: ProjectFiles
    pinned_base: str
    executor: BuildExecutor
    _conda_prefixes: dict[tuple[rattler.PinnedPackage, ...], CondaPrefix] = field(default_factory=dict)

    @property
    def session(self) -> Session:
        """The settings, stores and platform of the command that is syncing."""
        return self.executor.session

    @cached_property
    def base(self) -> LocalImage:
        """The image that the packages go over: the base, pulled if need be, with any apt packages."""
        executor = self.executor
        base = open_local(self.pinned_base, self.session, executor.pull_options)
        if self.spec.apt:
            return with_apt_packages(base, self.spec.apt, self.session, executor.pull_options, executor.echo)
        return base

    @cached_property
    def prefix(self) -> str:
        """Where the environment lies in the container."""
        return f"{self.base.container.unused_top_folder()}/environment"

    @cached_property
    def steps(self) -> Steps:
        """Runs commands in the base alone."""
        spec = self.spec
        folder = spec.packages.parent if spec.packages else spec.root
        return Steps(
            executor=self.executor,
            image=self.base,
            prefix=self.prefix,
            indexes=read_index_settings(self.declaration, folder, self.session.environ, self.base.container.env),
            project_paths=list(dict.fromkeys([spec.root, *self.declaration.paths])) if self.declaration.paths else [],
        )

    @property
    def is_private(self) -> bool:
        """Whether others must not read the packages, because they or the base cannot be had without a login."""
        addresses = [*(dependency.url for dependency in self.declaration.dependencies), *self.conda_channels]
        needs_login = self.steps.indexes.needs_login or any(map(has_login, addresses))
        is_base_private = any(stored.record.private for stored in self.base.stored_files)
        return (needs_login or is_base_private) and not self.executor.pull_options.share

    @cached_property
    def base_python(self) -> Python:
        """The base's interpreter and its packages, which are found out by starting the base once."""
        self.require_own_platform()
        return self.steps.probe_base()

    @cached_property
    def conda_channels(self) -> list[str]:
        """The channels of an environment.yml, with the user's mirror."""
        conda = self.declaration.conda
        return conda.channels_with(self.session.settings.conda_channel, self.session.environ) if conda else []

    @property
    def conda_cache(self) -> Path:
        """Where conda packages are kept unpacked: on the node, unless the user has named a folder."""
        return Path(self.session.environ.get("RATTLER_CACHE_DIR") or self.steps.cache_root / "conda")

    def require_own_platform(self) -> None:
        """Raise an error unless the base can run on this node, which every step needs."""
        wanted = self.session.platform.architecture
        if wanted != host_platform().architecture:
            raise SifmanError(
                f"the environment {self.spec.name} is built inside its base, which for {wanted} cannot run here",
                f"sifman sync, on a {wanted} node",
                code="wrong-platform",
            )

    def new_venv(self) -> Steps:
        """Return steps that run with a new, empty environment over the base's Python."""
        folder = self.steps.new_folder("environment")
        venv.write_skeleton(folder, self.prefix, self.base_python)
        return replace(self.steps, environment=folder)

    def conda_prefix(self, packages: Sequence[rattler.PinnedPackage]) -> CondaPrefix:
        """Return these conda packages, installed in the scratch folder. Locking and building share one installation."""
        key = tuple(packages)
        if key not in self._conda_prefixes:
            self._conda_prefixes[key] = self._install_conda(packages)
        return self._conda_prefixes[key]

    def _install_conda(self, packages: Sequence[rattler.PinnedPackage]) -> CondaPrefix:
        self.require_own_platform()
        self.executor.require_space(SCRATCH_PER_PACKAGE_BYTE * sum(package.size for package in packages))
        logger.info("installing %s", format_count(len(packages), "conda package"))
        folder = self.steps.new_folder("environment")
        rattler.install_pinned(
            packages, folder, channels=self.conda_channels, cache=self.conda_cache, relocated_to=self.prefix
        )
        prefix = CondaPrefix(
            executor=self.executor,
            base=self.base,
            folder=folder,
            prefix=self.prefix,
            build_folder=self.steps.new_folder("work"),
            versions={package.name: package.version for package in packages},
        )
        prefix.run_post_link_scripts()
        return prefix
