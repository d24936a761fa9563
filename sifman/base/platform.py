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
_ARCHITECTURES = ("amd64", "arm64", "ppc64le", "386", "arm", "ppc64", "s390x", "riscv64")


@dataclass(frozen=True)
class Platform:
    architecture: str
    variant: str = ""
    """Empty for the architecture's baseline."""
    system: str = "linux"

    @classmethod
    def of(cls, architecture: str, variant: str = "", system: str = "linux") -> Platform:
        architecture = _SPELLINGS.get(architecture.lower(), architecture.lower())
        return cls(architecture, "" if variant == _BASELINES.get(architecture) else variant, system)

    def rank_for(self, wanted: Platform) -> tuple[int, str] | None:
        """How well an image of this platform serves: lower is better, None is not at all.

        Without a wish, the variant that asks least of the processor leads.
        """
        if (self.system, self.architecture) != (wanted.system, wanted.architecture):
            return None
        if self.variant == wanted.variant:
            return 0, ""
        return None if self.variant and wanted.variant else (1 + len(self.variant), self.variant)

    @classmethod
    def read(cls, text: str) -> Platform:
        """The reverse of str()."""
        system, architecture, variant, *_ = [*text.split("/"), "", ""]
        return cls(architecture, variant, system)

    def __str__(self) -> str:
        return "/".join(part for part in (self.system, self.architecture, self.variant) if part)


def host_platform() -> Platform:
    return Platform.of(os.uname().machine)


def parse_platform(text: str | None) -> Platform:
    """Read `[linux/]ARCHITECTURE[/VARIANT]`. None means this machine."""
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
