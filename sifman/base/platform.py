"""The processor that an image is built for, in the registries' spelling."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.text import excerpt

_SPELLINGS = {
    "x86_64": "amd64",
    "x86-64": "amd64",
    "aarch64": "arm64",
    "ppc64el": "ppc64le",
    "armv7l": "arm",
    "i386": "386",
    "i686": "386",
}
_BASELINES = {"amd64": "v1", "arm64": "v8", "ppc64le": "power8"}
"""The variant that each architecture has if none is named."""
_ARCHITECTURES = ("amd64", "arm64", "ppc64le", "386", "arm", "ppc64", "s390x", "riscv64")


@dataclass(frozen=True)
class Platform:
    """An operating system, an architecture and perhaps a variant, such as linux/amd64/v3."""

    architecture: str
    variant: str = ""
    """The level of the instruction set. It is empty for the architecture's baseline."""
    system: str = "linux"

    @classmethod
    def of(cls, architecture: str, variant: str = "", system: str = "linux") -> Platform:
        """Return a platform in the registries' spelling, whichever spelling the arguments have."""
        architecture = _SPELLINGS.get(architecture.lower(), architecture.lower())
        if variant == _BASELINES.get(architecture):
            variant = ""
        return cls(architecture=architecture, variant=variant, system=system)

    @classmethod
    def read(cls, text: str) -> Platform:
        """Return the platform whose `str` is this text. For what a user types, see `parse_platform`."""
        system, _, rest = text.partition("/")
        architecture, _, rest = rest.partition("/")
        return cls(architecture=architecture, variant=rest.partition("/")[0], system=system)

    def rank_for(self, wanted: Platform) -> tuple[int, str] | None:
        """Return how well an image of this platform serves for `wanted`: lower is better, and None is not at all.

        If no variant is wanted, the one that asks least of the processor ranks first.
        """
        if (self.system, self.architecture) != (wanted.system, wanted.architecture):
            return None
        if self.variant == wanted.variant:
            return 0, ""
        if self.variant and wanted.variant:
            return None
        return 1 + len(self.variant), self.variant  # by length first, so that power9 comes before power10

    def __str__(self) -> str:
        return "/".join(part for part in (self.system, self.architecture, self.variant) if part)


def host_platform() -> Platform:
    """Return the platform of this node."""
    return Platform.of(os.uname().machine)


def parse_platform(text: str | None) -> Platform:
    """Return the platform that a user has typed as `[linux/]ARCHITECTURE[/VARIANT]`. None means this node's."""
    if text is None:
        return host_platform()
    architecture, _, variant = text.strip().lower().removeprefix("linux/").partition("/")
    platform = Platform.of(architecture, variant)
    if platform.architecture not in _ARCHITECTURES or not re.fullmatch(r"[a-z0-9.]*", variant):
        raise SifmanError(
            f"'{excerpt(text)}' is not a platform that Singularity runs on",
            "--platform linux/amd64, linux/arm64 or linux/ppc64le",
            code="invalid-platform",
        )
    return platform
