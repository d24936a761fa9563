"""What a Dockerfile means: stages, each with a configuration and with the steps that change its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Union

from sifman.base.oci import ImageConfig
from sifman.builder.dockerfile.parse import HereDocument, Instruction
from sifman.builder.planning import AbsentBase
from sifman.images.local import LocalImage


@dataclass(eq=False)
class Stage:
    """The part of a Dockerfile from one FROM to the next, or an image that an instruction copies from."""

    instruction: Instruction
    """Its FROM, or the instruction that names the image."""
    base: LocalImage | AbsentBase | None
    """The image at the very bottom, also if there are earlier stages in between. None for `FROM scratch`."""
    config: ImageConfig
    parent: Stage | None = None
    """The earlier stage that this one goes on from, if it does."""
    name: str | None = None
    """What follows AS, or None without that. It is "" for an image, and is part of build keys."""
    steps: list[Step] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict, repr=False)
    """The values of the ARGs that it has declared."""
    inherited: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values of the ARGs of the earlier stages that it goes on from."""

    @property
    def is_image(self) -> bool:
        """Whether it is an image that an instruction copies from, and so has no FROM."""
        return self.name == ""


@dataclass(frozen=True)
class Context:
    """The build context, as the origin of some files."""

    contents: Sequence[str]
    """Each path that is taken from it, with the hash of all that is there."""


@dataclass(frozen=True)
class Download:
    """A file on a web server."""

    url: str = field(repr=False)
    checksum: str
    """The digest that the file must have, or ""."""
    version: str
    """What tells this content from another."""


@dataclass(frozen=True)
class GitCheckout:
    """The files of one commit in a git repository."""

    url: str = field(repr=False)
    commit: str
    keeps_git_folder: bool


@dataclass(frozen=True)
class InlineFile:
    """A file whose text stands in the Dockerfile."""

    text: str


Origin = Union[Context, Stage, Download, GitCheckout, InlineFile]
"""Where a step's files come from."""


@dataclass(frozen=True)
class CopyStep:
    """Files that COPY or ADD puts into a stage."""

    instruction: Instruction
    origin: Origin
    sources: Sequence[str]
    """Paths in the origin, which may have wildcards. For an origin that is one file, that file's name."""
    destination: str
    """An absolute path. It ends in / if the sources go into it."""
    mode: str = ""
    """The value of --chmod."""
    excludes: Sequence[str] = ()
    keeps_parents: bool = False
    unpacks: bool = False
    """Whether a source that is a tar archive is unpacked."""


@dataclass(frozen=True)
class FolderStep:
    """A folder that WORKDIR or VOLUME makes, unless the stage has it."""

    instruction: Instruction
    path: str


@dataclass(frozen=True)
class BindMount:
    """A file or a folder that a command sees. What the command writes there is thrown away."""

    target: str
    origin: Context | Stage
    source: str
    is_writable: bool


@dataclass(frozen=True)
class CacheMount:
    """A folder whose content lasts from one build to the next, and never reaches the image."""

    target: str
    id: str
    is_writable: bool
    seed: Stage | None
    """The stage whose folder `source` is the first content."""
    source: str


@dataclass(frozen=True)
class TemporaryMount:
    """An empty folder, whose content is thrown away."""

    target: str


@dataclass(frozen=True)
class SecretMount:
    """A value of --secret, which a command sees as a file, as a variable or as both. Either may be ""."""

    id: str
    target: str
    variable: str
    mode: int


Mount = Union[BindMount, CacheMount, TemporaryMount, SecretMount]


@dataclass(frozen=True)
class RunStep:
    """A command that runs among a stage's files."""

    instruction: Instruction
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    workdir: str
    inherited: Mapping[str, str] = field(default_factory=dict, repr=False)
    """More variables, from the ARGs of earlier stages. They are apart from `env` for the sake of released keys."""
    user: str = ""
    """USER[:GROUP], by names or by numbers. It is "" for root."""
    mounts: Sequence[Mount] = ()
    has_network: bool = True
    script: HereDocument | None = None
    """A here-document that starts with #!, and so is run as a file in place of `command`."""


Step = Union[CopyStep, FolderStep, RunStep]
