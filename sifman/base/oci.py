"""An image as registries describe it. The package `registry` finds these records, and `sif` converts what they name."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sifman.base.json_object import JsonObject
from sifman.base.platform import Platform
from sifman.base.text import is_utf8

Progress = Callable[[int, int], object]
"""A function that is told how far a transfer is. It takes the bytes done and the bytes in all."""

_SHORT_DIGEST_LENGTH = 12


def no_progress(done: int, total: int) -> None:
    """Show nothing. This is the `Progress` for a transfer that nobody watches."""


def digest_of(data: bytes, like: str = "sha256:") -> str:
    """Return the digest of `data` as ALGORITHM:HEX, by the same algorithm as the digest `like`."""
    algorithm = like.partition(":")[0]
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def short_digest(digest: str) -> str:
    """Return the first hex digits of a digest, by which messages and lists refer to it."""
    return digest.partition(":")[2][:_SHORT_DIGEST_LENGTH]


@dataclass(frozen=True)
class Layer:
    """One layer of an image: a tar archive of files, usually compressed."""

    digest: str
    """The digest of the blob as it is downloaded. A Docker archive has none, so there it is the `diff_id`."""
    size: int
    media_type: str
    diff_id: str
    """The digest of the tar archive, after decompression."""

    @property
    def has_own_digest(self) -> bool:
        """Whether `digest` is known to be that of the blob, so that a blob which matches it needs no other check."""
        return self.digest != self.diff_id


@dataclass(frozen=True)
class ImageConfig:
    """The inner `config` object of an image's configuration: how its software expects to be started."""

    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    working_dir: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The whole JSON object as it came, with the fields that sifman does not use."""

    @classmethod
    def read(cls, config: JsonObject) -> ImageConfig:
        """Return the configuration that a `config` object describes."""
        labels = config.child("Labels").fields
        assignments = (entry.partition("=") for entry in config.texts("Env"))
        return cls(
            entrypoint=_read_command(config, "Entrypoint"),
            cmd=_read_command(config, "Cmd"),
            env={name: value for name, equals, value in assignments if equals},
            labels={key: value if isinstance(value, str) else json.dumps(value) for key, value in labels.items()},
            working_dir=config.get("WorkingDir", str, ""),
            fields=config.fields,
        )

    @property
    def cuda(self) -> str:
        """The image's CUDA version as MAJOR.MINOR, or "" if it names none.

        Only CUDA_VERSION counts. NGC's label and NVIDIA_REQUIRE_CUDA say 9.0, whatever the image holds.
        """
        match = re.match(r"[0-9]{1,3}\.[0-9]{1,3}(?![0-9])", self.env.get("CUDA_VERSION", "").strip())
        return match[0] if match else ""

    def changed(self, env: Mapping[str, str] | None = None, **fields: Any) -> ImageConfig:
        """Return a copy with the variables `env` added, and with `fields` replaced. Those go by their JSON names."""
        variables = {**self.env, **(env or {})}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return ImageConfig.read(JsonObject({**self.fields, **fields, "Env": assignments}, "the new configuration"))


@dataclass(frozen=True)
class OciImage:
    """One platform's image, ready to be converted."""

    origin: str
    """The image's name, pinned by digest."""
    digest: str
    """The digest of its manifest."""
    platform: Platform
    created: int
    config: ImageConfig
    layers: tuple[Layer, ...]

    @classmethod
    def built_now(cls, *, origin: str, digest: str, platform: Platform, config: ImageConfig) -> OciImage:
        """Return the description of an image that sifman builds. The origin and the digest are those of its base."""
        return cls(origin=origin, digest=digest, platform=platform, created=int(time.time()), config=config, layers=())

    @property
    def unique_layers(self) -> list[Layer]:
        """The layers in order, without repeats. An image may list the same layer more than once."""
        return list({layer.digest: layer for layer in self.layers}.values())


@dataclass(frozen=True)
class SifArtifact:
    """A finished SIF that a registry holds as the one layer of a manifest."""

    origin: str
    """The artifact's name, pinned by digest."""
    digest: str
    """The digest of its manifest."""
    blob: str
    """The digest of the SIF itself."""
    size: int
    config: ImageConfig | None = None
    """What sifman has noted in the manifest, if it was sifman that pushed the file."""
    architecture: str | None = None


def _read_command(config: JsonObject, key: str) -> tuple[str, ...]:
    # Docker also takes a lone string for a list of one, and [""] to switch a command off.
    value = config.fields.get(key)
    words = (value,) if isinstance(value, str) else config.texts(key)
    if any("\0" in word or not is_utf8(word) for word in words):
        raise config.invalid(key, "text that a command line can hold")
    return () if words == ("",) else words
