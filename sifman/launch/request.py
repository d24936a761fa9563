"""What a user asks of one start, and what a wrapper or an environment adds to that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sifman.base.json_object import JsonObject
from sifman.launch.binds import Bind


@dataclass(frozen=True)
class Instance:
    """A named container that keeps running in the background, as a service's does."""

    name: str
    joins: bool
    """Whether it runs already. If not, it is started, and the command only says which paths to mount."""


@dataclass(frozen=True)
class ExecRequest:
    """What the user wants to run in an image, and with which binds and variables."""

    command: Sequence[str] = ()
    """The program and its arguments. Without them, the image's ENTRYPOINT and CMD run."""
    shell: bool = False
    """Whether to open an interactive shell instead."""
    entrypoint: bool = False
    """Whether the command goes through the image's ENTRYPOINT."""
    binds: Sequence[Bind] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    clean_env: bool = False
    """Whether to pass on only the job's variables."""
    runtime_args: Sequence[str] = ()
    """Arguments that go to the runtime as they are."""
    instance: Instance | None = None
    workdir: str | None = None
    """The absolute path inside at which the program starts, if that is not the user's working directory."""
    presets: Sequence[str] = ()
    """The values of `--with`."""


@dataclass(frozen=True)
class WrapperDefaults:
    """What the wrapper of a module or a kernel, or a project's environment, adds to every request."""

    binds: Sequence[Bind] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    entrypoint: bool = False
    presets: Sequence[str] = ()
    """The presets' names. Their files are read at each start, so that a site can correct them."""

    @classmethod
    def read(cls, record: JsonObject) -> WrapperDefaults:
        """Return the defaults that a wrapper's JSON or a module's record holds."""
        binds = [
            Bind(
                source=bind.get("source", str),
                destination=bind.get("destination", str),
                reason=bind.get("reason", str),
                options=bind.texts("options"),
            )
            for bind in record.children("binds")
        ]
        env = record.child("env")
        return cls(
            binds=binds,
            env={name: env.get(name, str) for name in env.fields},
            entrypoint=record.get("entrypoint", bool, False),
            presets=record.texts("presets"),
        )

    def under(self, request: Overriding) -> Overriding:
        """Return the request, or other defaults, with these binds, variables and presets too. Its own outrank them."""
        return replace(
            request,
            binds=[*self.binds, *request.binds],
            env={**self.env, **request.env},
            presets=[*self.presets, *request.presets],
        )


Overriding = TypeVar("Overriding", ExecRequest, WrapperDefaults)
