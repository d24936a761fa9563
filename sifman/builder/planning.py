"""What a kind of recipe is given, and what it hands back. The kinds themselves are listed in `recipes`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sifman.base.oci import ImageConfig
from sifman.builder.executor import BuildExecutor, BuildResult
from sifman.builder.keys import Fingerprint
from sifman.container.node_selector import NodeSelector
from sifman.images.local import LocalImage
from sifman.images.session import Session

NETWORKS = ("default", "host", "none")
"""The values of --network, for a build and for one RUN. The first two both mean the node's own network."""

OpenBase = Callable[[str], LocalImage]
"""Returns the image that a recipe names as its base, after pulling or building it if need be."""


@dataclass(frozen=True)
class BuildOptions:
    """What the user has asked `sifman build` for."""

    recipe: str | None = None
    """A file, a folder with one, or the name of a recipe that ships with sifman. None if there are only `packages`."""
    name: str | None = None
    base: str | None = None
    """The image of --from."""
    packages: Sequence[str] = ()
    """The Python packages of --pip."""
    apt_packages: Sequence[str] = ()
    """The Debian packages of --apt. They go into the image of --from before anything else does."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The values of --build-arg. They may be secret."""
    context: str | None = None
    """The folder from which a Dockerfile copies, if that is not its own."""
    target: str | None = None
    """The stage of a Dockerfile to build, if that is not its last."""
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The values of --secret, keyed by their ids."""
    has_network: bool = True
    """Whether a Dockerfile's RUN has the node's network, unless it says otherwise."""
    nodes: NodeSelector = field(default_factory=NodeSelector)
    """The nodes for whose driver a conda environment is solved."""
    channel: str | None = None
    """A mirror of conda-forge. Its address may hold a login."""
    runs_tests: bool = True
    """Whether the %test section of a definition file runs."""
    output: str | None = None
    """A file that gets a copy of the image."""
    force: bool = False
    """Whether to build even though the store has the result."""
    share: bool = False
    """Whether an image that is built on a private base may go into a store that others can read."""
    is_dry_run: bool = False
    """Whether nothing may be pulled or built."""


@dataclass(frozen=True)
class AbsentBase:
    """A base that would have to be pulled or built first."""

    name: str
    action: Literal["pull", "build"]
    config: ImageConfig = field(default_factory=ImageConfig)
    """What its manifest says. It is empty if there is none."""


@dataclass(frozen=True)
class PlannedStep:
    """One line of a dry run: a base or a step, and what a build would do with it."""

    action: Literal["stored", "pull", "build", "stage", "cached", "run"]
    """The first three are for a base, and "stage" is for a FROM that names an earlier stage."""
    text: str
    line: int | None = None


@dataclass(frozen=True)
class PlanInputs:
    """All that a kind of recipe may use to plan a build, beside the recipe itself."""

    options: BuildOptions
    session: Session
    open_base: OpenBase
    find_base: Callable[[str], LocalImage | AbsentBase]
    """Returns a base if it is at hand, and else what can be told of it without downloading a layer."""
    open_executor: Callable[[], AbstractContextManager[BuildExecutor]]
    """Lends an executor, for a plan that must ask a base something."""
    used_arguments: set[str]
    """The plan adds the name of each argument that the recipe has, so that the others can be reported."""


@dataclass(frozen=True)
class BuildPlan:
    """A recipe that has been read and is sound. None of its steps has run yet."""

    fingerprint: Fingerprint
    bases: Sequence[LocalImage]
    """The images that the recipe starts from."""
    run: Callable[[BuildExecutor], BuildResult]
    """Runs the steps. It is not called if the store has the result already."""
    origin_index: int | None = -1
    """Which of the bases the new image lies on. None if it starts from nothing."""
    steps: Callable[[], Iterable[PlannedStep]] | None = None
    """Returns the lines of a dry run, if the recipe has more than one step."""

    @property
    def origin(self) -> LocalImage | None:
        """The base that the new image lies on, if any."""
        return self.bases[self.origin_index] if self.bases and self.origin_index is not None else None


@dataclass(frozen=True)
class RecipeKind:
    """One row of the table of recipe kinds: how such a recipe is recognised, named and planned."""

    title: str
    """What messages call such a file, with its article."""
    name_pattern: str
    """A regular expression. A file is of this kind if its name, in lower case, has a match."""
    plan: Callable[[Recipe, PlanInputs], BuildPlan]
    default_name: Callable[[Recipe], str] | None
    """Returns the image's name if there is no --name. None if the user must give one."""
    text_pattern: str | None = None
    """A regular expression. A file of any name is of this kind if its text has a match."""
    names_in_folder: Sequence[str] = ()
    """The files to look for when a folder is given, in any letter case."""
    takes_base: bool = False
    """Whether --from is allowed."""
    takes_packages: bool = False
    """Whether --pip is allowed."""
    has_stages: bool = False
    """Whether --target, --secret and --network none are allowed."""
    is_passed_on: bool = False
    """Whether another program reads the file itself, and so does not see how sifman has tidied its text."""


@dataclass(frozen=True)
class Recipe:
    """A recipe's file with its kind and its text, in which non-breaking spaces have become ordinary ones."""

    file: Path
    kind: RecipeKind
    text: str
