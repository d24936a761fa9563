"""What an instruction may look at and change, while a stage is evaluated."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.steps import Stage

_DEFAULT_SHELL = ("/bin/sh", "-c")
_PROXY_VARIABLE = re.compile(r"(?i)(https?|ftp|no|all)_proxy")


def proxies_among(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that name a proxy. As in Docker, a step sees them without an ARG."""
    return {name: value for name, value in variables.items() if _PROXY_VARIABLE.fullmatch(name)}


class RemoteVersions(Protocol):
    """Tells what the addresses of ADD stand for at this moment."""

    def version_of_file(self, url: str) -> str:
        """Return a text that changes whenever the file at the address does."""

    def commit_of(self, url: str, reference: str) -> str:
        """Return the commit that a branch, a tag or a commit's name means in a git repository."""


@dataclass(frozen=True)
class Surroundings:
    """All that the meaning of an instruction depends on outside the Dockerfile and its bases."""

    context: BuildContext
    remote_versions: RemoteVersions
    secrets: Container[str] = ()
    """The ids of --secret."""
    has_network: bool = True
    """Whether a RUN without --network has the node's network."""
    runs_triggers: bool = True
    """Whether a base's ONBUILD instructions run. If not, they are handed on."""


@dataclass
class Scope:
    """One stage, as far as its instructions have been evaluated."""

    stage: Stage
    surroundings: Surroundings
    stage_called: Callable[[str], Stage]
    """Returns the stage that a `--from` means by a number, a name or an image."""
    has_cmd: bool = False
    """Whether the stage has had a CMD of its own."""

    @property
    def variables(self) -> dict[str, str]:
        """What an instruction sees at this point. An ENV outranks an ARG of the same name."""
        return {**self.stage.inherited, **self.own_variables}

    @property
    def own_variables(self) -> dict[str, str]:
        """The stage's own ARGs and its ENVs, without the ARGs of earlier stages."""
        return {**self.stage.arguments, **self.stage.config.env}

    @property
    def shell(self) -> Sequence[str]:
        """The command that runs an instruction in the shell's form."""
        return self.field("Shell") or _DEFAULT_SHELL

    def field(self, name: str) -> Any:
        """Return a field of the stage's configuration by its JSON name, or None."""
        return self.stage.config.fields.get(name)

    def configure(self, **fields: Any) -> None:
        """Change the stage's configuration, as `ImageConfig.changed` does."""
        self.stage.config = self.stage.config.changed(**fields)

    def absolute(self, path: str) -> str:
        """Return a path as it is meant in the stage's working directory."""
        return "/" + os.path.normpath(os.path.join("/", self.stage.config.working_dir, path)).lstrip("/")
