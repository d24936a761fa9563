"""What a node has, as plain data. It may be this node, a surveyed one, or one that the user describes.

The fields of GpuDevice and NodeInfo are stored in survey.json and printed as JSON, so their names must stay.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.text import excerpt
from sifman.gpu.software import AMD, NVIDIA
from sifman.gpu.tables import Version, format_version, parse_version, tables

CPU_VENDORS = {"intel": "GenuineIntel", "amd": "AuthenticAMD"}
"""The vendor_id of /proc/cpuinfo for each value of --cpu."""
_LONGEST_MODEL_NAME = 60
_GFX_TARGET = re.compile(r"gfx[0-9a-f]{3,4}(?::(?:sramecc|xnack)[+-])*")
_AMD_NAME = re.compile(r"(?i)\b(?:AMD|Instinct|Radeon|MI ?[0-9]{2,3}[AX]?)\b")
_LETTERS_AFTER_AN = tuple("AEFHILMNORSX")
"""The letters whose names start with a vowel, as in "an H100"."""


@dataclass(frozen=True)
class GpuDevice:
    """A GPU, or one MIG device of a GPU that is divided. What is not known is None."""

    name: str
    """The model, or an empty text for a GPU that is described by its capability alone."""
    capability: str | None = None
    """The compute capability, such as 8.0, or AMD's target, such as gfx90a, if the driver or the user has stated it."""
    uuid: str | None = None
    memory: int | None = None
    """The size of the GPU's memory, in bytes."""
    pci_bus_id: str | None = None
    slices: tuple[GpuDevice, ...] = ()
    """The MIG devices into which the GPU is divided, if it is."""

    @classmethod
    def read(cls, record: JsonObject) -> GpuDevice:
        """Return the GPU that a stored record describes."""
        return cls(
            name=record.get("name", str),
            capability=record.get("capability", str, "") or None,
            uuid=record.get("uuid", str, "") or None,
            memory=record.get("memory", int, 0) or None,
            pci_bus_id=record.get("pci_bus_id", str, "") or None,
            slices=tuple(map(cls.read, record.children("slices"))),
        )

    @property
    def vendor(self) -> str:
        """Who made the GPU. A name that the tables lack is taken for NVIDIA's, unless it sounds like AMD's."""
        return AMD if (self.capability or "").startswith("gfx") or _AMD_NAME.search(self.name) else NVIDIA

    @property
    def gfx_target(self) -> str | None:
        """The stated target of an AMD GPU, or else the model's according to the tables."""
        return (self.capability or tables().gfx_target(self.name)) if self.vendor == AMD else None

    @property
    def subject(self) -> str:
        """The GPU as the subject of a sentence about its capability, such as "a V100"."""
        if not self.name or self.name == f"AMD {self.capability}":
            return "the GPU"
        return f"an {self.name}" if self.name.upper().startswith(_LETTERS_AFTER_AN) else f"a {self.name}"

    @property
    def compute_capability(self) -> Version:
        """The stated capability, or else the model's according to the tables. It is empty if neither is known."""
        if self.vendor == AMD:
            return ()
        return parse_version(self.capability or tables().model(self.name).capability or "")

    @property
    def supports_forward_compatibility(self) -> bool | None:
        """Whether NVIDIA's forward-compatibility libraries work on this GPU, or None if that is not known."""
        by_name = tables().model(self.name).supports_forward_compatibility
        if by_name is None and format_version(self.compute_capability) in tables().data_centre_capabilities:
            return True
        return by_name

    def __str__(self) -> str:
        if target := self.gfx_target:
            return self.name if target in self.name else f"{self.name or 'an AMD GPU'} ({target})"
        capability = format_version(self.compute_capability)
        if self.name and capability:
            return f"{self.name} (capability {capability})"
        if capability:
            return f"a GPU of capability {capability}"
        return self.name or "the GPU"


@dataclass(frozen=True)
class NodeInfo:
    """A node's CPU, driver and GPUs. What is not known is None."""

    architecture: str
    driver: str | None = None
    """The driver's version. It is None if that is not known, and empty if the node has no driver."""
    cards: tuple[GpuDevice, ...] = ()
    cuda: str | None = None
    """The newest CUDA that the driver says it supports."""
    cpu_vendor: str | None = None
    cpu_flags: tuple[str, ...] | None = None

    @classmethod
    def read(cls, record: JsonObject) -> NodeInfo:
        """Return the node that a stored record describes."""
        return cls(
            architecture=record.get("architecture", str),
            driver=_text_or_null(record, "driver"),
            cards=tuple(map(GpuDevice.read, record.children("cards"))),
            cuda=_text_or_null(record, "cuda"),
            cpu_vendor=_text_or_null(record, "cpu_vendor"),
            cpu_flags=record.texts("cpu_flags") or None,
        )

    @property
    def vendor(self) -> str | None:
        """Who made the node's GPUs. It is None if the node has none, or if nothing is known of them."""
        if self.cards:
            return self.cards[0].vendor
        return NVIDIA if self.driver else None

    @property
    def has_gpu_driver(self) -> bool:
        """Whether the node is known to have a driver. AMD's often has no version, and then only its GPUs show it."""
        return bool(self.driver) or self.vendor == AMD

    @property
    def summary(self) -> str:
        """One line for the debug log. It leaves out the CPU's flags, of which there are hundreds."""
        gpus = [f"{gpu.name!r} of capability {gpu.capability}" for gpu in self.cards]
        return (
            f"{self.architecture}, CPU {self.cpu_vendor}, driver {self.driver!r}, CUDA up to {self.cuda}, "
            f"GPUs [{', '.join(gpus)}]"
        )


def parse_driver(text: str, vendor: str = NVIDIA) -> str:
    """Return the driver version that the user has typed, such as 535.104.05, 535 or R535, or for AMD 6.1."""
    if vendor == AMD:
        release = re.fullmatch(r"v?([0-9]{1,2}\.[0-9]{1,2})(?:\.[0-9]{1,4})*", text.strip())
        if not release:
            raise SifmanError(
                f"'{excerpt(text)}' is not a release of AMD's driver",
                "--driver 6.1, for the driver that came with ROCm 6.1; or leave it out",
                code="invalid-argument",
            )
        return release[1]
    match = re.fullmatch(r"[rRvV]?([0-9]{3,4}(?:\.[0-9]{1,4}){0,2})", text.strip())
    if not match:
        raise SifmanError(
            f"'{excerpt(text)}' is not a driver's version",
            "--driver 535.104.05, as nvidia-smi shows it",
            code="invalid-argument",
        )
    return match[1]


def parse_capability(text: str) -> str | None:
    """Return "8.0" for each of 8.0, 80, sm_80 and 8, or None if the text is no compute capability."""
    spelling = text.strip().lower()
    if match := re.fullmatch(r"(?:sm|cc|compute)?[_ ]?(?P<major>[0-9]{1,2})\.?(?P<minor>[0-9])[af]?", spelling):
        return f"{int(match['major'])}.{match['minor']}"
    if re.fullmatch(r"[1-9]", spelling):
        return f"{spelling}.0"
    return None


def parse_gpu(text: str) -> GpuDevice:
    """Return the GPU that the user has named by its model, its capability or its gfx target.

    A model that the tables lack is no error, because it may be newer than they are.
    """
    if not text.strip():
        raise SifmanError(
            "--gpu is empty",
            "a model such as A100, or a capability such as 8.0",
            code="invalid-argument",
        )
    if capability := parse_capability(text):
        return GpuDevice(name="", capability=capability)
    if target := _GFX_TARGET.fullmatch(text.strip().lower()):
        return GpuDevice(name="", capability=target[0])
    return GpuDevice(name=excerpt(text.strip(), _LONGEST_MODEL_NAME))


def parse_visible_devices(visible: str) -> list[str]:
    """Return the numbers and UUIDs in a value of CUDA_VISIBLE_DEVICES. Like CUDA, it stops at the first invalid one."""
    names = []
    for name in map(str.strip, visible.split(",")):
        if not re.fullmatch(r"[0-9]{1,3}|(GPU|MIG)-\S+", name):
            break
        names.append(name)
    return names


def visible_devices(gpus: Sequence[GpuDevice], visible: str | None) -> list[GpuDevice]:
    """Return the devices that a value of CUDA_VISIBLE_DEVICES leaves. Numbers count in the order of `gpus`.

    `visible` is None if the variable is not set. A divided GPU that it names stands for its first MIG device.
    """
    if visible is None:
        return [device for gpu in gpus for device in gpu.slices or [gpu]]
    chosen = []
    for name in parse_visible_devices(visible):
        device = _device_named(name, gpus)
        if not device:
            break
        chosen.append(device.slices[0] if device.slices else device)
    return chosen


def _device_named(name: str, gpus: Sequence[GpuDevice]) -> GpuDevice | None:
    """Return the one device that has this number, or whose UUID starts with this text."""
    if name.isdigit():
        return gpus[int(name)] if int(name) < len(gpus) else None
    devices = (device for gpu in gpus for device in (gpu, *gpu.slices))
    matches = [device for device in devices if (device.uuid or "").lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _text_or_null(record: JsonObject, key: str) -> str | None:
    """Return a field in which an empty text and null mean different things."""
    return None if record.fields.get(key) is None else record.get(key, str)
