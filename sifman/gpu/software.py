"""The GPU software that an image's files show. The fields' names are stored, so they must stay."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sifman.base.json_object import JsonObject
from sifman.gpu.tables import Version

NVIDIA = "NVIDIA"
AMD = "AMD"
TOOLKIT_OF = {NVIDIA: "CUDA", AMD: "ROCm"}

NEARLY_ALL = 0.9
"""The share of a library's parts that must have code for a GPU. A few kernels are meant for one kind of GPU only."""


def sorted_targets(targets: Iterable[str]) -> tuple[str, ...]:
    """Return each target once, with machine code before PTX, and with sm_90 before sm_100."""

    def place(target: str) -> tuple[bool, int, str]:
        name = target.partition("/")[0].partition(":")[0]
        return name.startswith("compute"), len(name if name.startswith("gfx") else name.rstrip("af")), target

    return tuple(sorted(set(targets), key=place))


@dataclass(frozen=True)
class CodeGroup:
    """The parts of a library, one for each source file, that were compiled for the same GPUs."""

    targets: tuple[str, ...]
    """Each is like sm_90a, gfx90a:xnack+, or compute_90/8.3, where 8.3 is the version of the PTX language."""
    count: int = 1


@dataclass(frozen=True)
class Component:
    """A framework, or a vendor's library, as it was built."""

    name: str
    version: str
    location: str
    """The folder in which it is installed."""
    vendor: str = ""
    """NVIDIA or AMD. It is empty for a build that uses only the CPU."""
    toolkit: str = ""
    """The version of the CUDA or ROCm that it was built for, as far as that is known: "12.8", "12" or ""."""
    code: Sequence[CodeGroup] = ()
    """Its GPU code. There is none if that could not be read."""
    needs_toolkit: bool = False
    """Whether it is known to load CUDA's libraries from elsewhere in the image."""

    @classmethod
    def read(cls, record: JsonObject) -> Component:
        """Return the component that a stored record describes."""
        code = tuple(CodeGroup(group.texts("targets"), group.get("count", int)) for group in record.children("code"))
        if not all(group.count > 0 for group in code):
            raise record.invalid("count", "a positive number")
        if record.get("vendor", str) not in ("", *TOOLKIT_OF):
            raise record.invalid("vendor", "a vendor that this sifman knows")
        return cls(
            name=record.get("name", str),
            version=record.get("version", str),
            location=record.get("location", str),
            vendor=record.get("vendor", str),
            toolkit=record.get("toolkit", str),
            code=code,
            needs_toolkit=record.get("needs_toolkit", bool),
        )

    @property
    def title(self) -> str:
        """Its name and version, such as "PyTorch 2.14.1"."""
        return f"{self.name} {self.version}".strip()

    @property
    def built_for(self) -> str:
        """What it was built for, such as "CUDA 13.0" or "the CPU"."""
        return f"{TOOLKIT_OF[self.vendor]} {self.toolkit}".strip() if self.vendor else "the CPU"

    @property
    def compiles_at_run_time(self) -> bool:
        """Whether it makes most of its kernels on the node, so that only a part of it needs the code that it brings."""
        return self.name == "CuPy"

    @property
    def part_count(self) -> int:
        """How many parts its GPU code has, which is one for each source file."""
        return sum(group.count for group in self.code)

    @property
    def main_targets(self) -> Sequence[str]:
        """The targets that most of its parts have, or all targets if the parts have little in common."""
        targets = sorted_targets(target for group in self.code for target in group.targets)
        common = [
            target
            for target in targets
            if 2 * sum(group.count for group in self.code if target in group.targets) >= self.part_count
        ]
        return common or targets

    def __str__(self) -> str:
        return f"{self.title} in this image"


@dataclass(frozen=True)
class LockedFramework(Component):
    """A framework that a project's lock file names, and that is not installed yet."""

    min_capability: Version = ()
    """The oldest GPU that its publisher has built this release for, if sifman's tables say."""

    def __str__(self) -> str:
        return f"{self.title} in the lock file"


@dataclass(frozen=True)
class GpuSoftware:
    """The frameworks and the GPU toolkits in an image."""

    frameworks: Sequence[Component] = ()
    libraries: Sequence[Component] = ()
    """ROCm's own libraries. Unlike CUDA's, they are built for a choice of GPUs that differs from image to image."""
    cuda_runtimes: Sequence[str] = ()
    """The version of each CUDA runtime, as "12.4", or as "12" if the files tell no more."""
    rocm: str = ""
    """The version of the ROCm in /opt."""
    has_rocm_runtime: bool = False
    """Whether any of ROCm's runtime libraries is there, be it only as a dependency of another package."""

    @classmethod
    def read(cls, record: JsonObject) -> GpuSoftware:
        """Return the software that a stored record describes."""
        return cls(
            frameworks=tuple(map(Component.read, record.children("frameworks"))),
            libraries=tuple(map(Component.read, record.children("libraries"))),
            cuda_runtimes=record.texts("cuda_runtimes"),
            rocm=record.get("rocm", str),
            has_rocm_runtime=record.get("has_rocm_runtime", bool),
        )

    @property
    def has_own_rocm(self) -> bool:
        """Whether the image brings any part of ROCm, with which the host's libraries would clash."""
        return bool(self.rocm or self.has_rocm_runtime or self.built_for(AMD))

    def built_for(self, vendor: str) -> list[Component]:
        """Return the frameworks and libraries that were built for one vendor's GPUs."""
        return [component for component in (*self.frameworks, *self.libraries) if component.vendor == vendor]

    def with_layer(self, layer: GpuSoftware) -> GpuSoftware:
        """Return the software of an environment. What its package layer has hides the base's of the same name."""

        def merged(below: Sequence[Component], above: Sequence[Component]) -> tuple[Component, ...]:
            hidden = {component.name for component in above}
            return (*above, *(component for component in below if component.name not in hidden))

        return GpuSoftware(
            frameworks=merged(self.frameworks, layer.frameworks),
            libraries=merged(self.libraries, layer.libraries),
            cuda_runtimes=tuple(dict.fromkeys([*layer.cuda_runtimes, *self.cuda_runtimes])),
            rocm=self.rocm,
            has_rocm_runtime=self.has_rocm_runtime or layer.has_rocm_runtime,
        )
