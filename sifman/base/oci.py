"""An image as registries describe it: what `registry` finds and `image` converts."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sifman.base.json_object import JsonObject
from sifman.base.platform import Platform

Progress = Callable[[int, int], object]
"""Takes the bytes done and the bytes in all."""


def no_progress(done: int, total: int) -> None:
    pass


def digest_of(data: bytes, like: str = "sha256:") -> str:
    """The digest of `data`, by the algorithm of the digest `like`."""

    algorithm = like.partition(":")[0]
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def short_digest(digest: str) -> str:
    return digest.partition(":")[2][:12]


@dataclass(frozen=True)
class Layer:
    digest: str
    size: int
    media_type: str
    diff_id: str
    """The digest of the tar archive, after decompression."""


@dataclass(frozen=True)
class Config:
    """The inner `config` object of an image's configuration: how its software expects to be started."""

    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    working_dir: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """All of it, as it came."""

    @property
    def cuda(self) -> str:
        """MAJOR.MINOR, or nothing. NGC's label and NVIDIA_REQUIRE_CUDA say 9.0 whatever the image holds."""
        found = re.match(r"[0-9]{1,3}\.[0-9]{1,3}(?![0-9])", self.env.get("CUDA_VERSION", "").strip())
        return found[0] if found else ""

    def changed(self, env: Mapping[str, str] | None = None, **fields: Any) -> Config:
        """With more variables, and with other fields under their names in the JSON."""
        variables = [f"{name}={value}" for name, value in {**self.env, **(env or {})}.items()]
        return Config.read(JsonObject({**self.fields, **fields, "Env": variables}, "the new configuration"))

    @classmethod
    def read(cls, document: JsonObject) -> Config:
        labels = document.child("Labels").fields
        pairs = (entry.partition("=") for entry in document.texts("Env"))
        return cls(
            entrypoint=_command(document, "Entrypoint"),
            cmd=_command(document, "Cmd"),
            env={name: value for name, equals, value in pairs if equals},
            labels={key: text if isinstance(text, str) else json.dumps(text) for key, text in labels.items()},
            working_dir=document.get("WorkingDir", str, ""),
            fields=document.fields,
        )


@dataclass(frozen=True)
class OciImage:
    """One platform's image, ready to be converted."""

    origin: str
    """Its name, pinned by digest."""
    digest: str
    platform: Platform
    created: int
    config: Config
    layers: tuple[Layer, ...]

    @property
    def unique_layers(self) -> list[Layer]:
        return list({layer.digest: layer for layer in self.layers}.values())


@dataclass(frozen=True)
class SifArtifact:
    """A finished SIF that a registry holds as the one layer of a manifest."""

    origin: str
    digest: str
    blob: str
    size: int
    config: Config | None = None
    """What sifman has noted in the manifest, if it was the one to push."""
    architecture: str | None = None


def _command(document: JsonObject, key: str) -> tuple[str, ...]:
    # Docker also takes a lone string for a list of one, and [""] to switch a command off.
    value = document.fields.get(key)
    words = (value,) if isinstance(value, str) else document.texts(key)
    if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for word in words for letter in word):
        raise document.invalid(key, "text that a command line can hold")
    return () if words == ("",) else words
