"""What a node has, as plain data: this one, a surveyed one, or one that the user describes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.errors import SifmanError
from sifman.base.json_object import JsonObject
from sifman.base.text import excerpt
from sifman.gpu.tables import Version, dotted, tables, version

CPU_VENDORS = {"intel": "GenuineIntel", "amd": "AuthenticAMD"}


@dataclass(frozen=True)
class GpuDevice:
    name: str
    capability: str | None = None
    uuid: str | None = None
    memory: int | None = None
    """The size of the card's memory, in bytes."""
    pci_bus_id: str | None = None
    slices: tuple[GpuDevice, ...] = ()
    """The MIG devices into which the card is divided, if it is."""

    @classmethod
    def read(cls, document: JsonObject) -> GpuDevice:
        capability, uuid, bus = (document.get(key, str, "") or None for key in ("capability", "uuid", "pci_bus_id"))
        slices = tuple(map(cls.read, document.children("slices")))
        return cls(document.get("name", str), capability, uuid, document.get("memory", int, 0) or None, bus, slices)

    @property
    def generation(self) -> Version:
        return version(self.capability or tables().model(self.name)[0] or "")

    @property
    def takes_forward_libraries(self) -> bool | None:
        by_name = tables().model(self.name)[1]
        if by_name is None and dotted(self.generation) in tables().data_centre_capabilities:
            return True
        return by_name

    def __str__(self) -> str:
        capability = f"capability {dotted(self.generation)}" if self.generation else ""
        if self.name:
            return f"{self.name} ({capability})" if capability else self.name
        return f"a GPU of {capability}" if capability else "the GPU"


@dataclass(frozen=True)
class NodeInfo:
    architecture: str
    driver: str | None = None
    """None if it is not known; empty if there is none."""
    cards: tuple[GpuDevice, ...] = ()
    cuda: str | None = None
    """The newest CUDA that the driver says it supports."""
    cpu_vendor: str | None = None
    cpu_flags: tuple[str, ...] | None = None

    @classmethod
    def read(cls, document: JsonObject) -> NodeInfo:
        driver, cuda, vendor = (
            None if document.fields.get(key) is None else document.get(key, str)
            for key in ("driver", "cuda", "cpu_vendor")
        )
        cards = tuple(map(GpuDevice.read, document.children("cards")))
        return cls(document.get("architecture", str), driver, cards, cuda, vendor, document.texts("cpu_flags") or None)


def parse_driver(text: str) -> str:
    found = re.fullmatch(r"[rRvV]?([0-9]{3,4}(?:\.[0-9]{1,4}){0,2})", text.strip())
    if not found:
        raise SifmanError(
            f"'{excerpt(text)}' is not a driver's version",
            "--driver 535.104.05, as nvidia-smi shows it",
            code="invalid-argument",
        )
    return found[1]


def parse_capability(text: str) -> str | None:
    """8.0, 80, sm_80 or 8."""
    found = re.fullmatch(r"(?:sm|cc|compute)?[_ ]?([0-9]{1,2})\.?([0-9])[af]?|([1-9])", text.strip().lower())
    return found and (f"{int(found[1])}.{found[2]}" if found[1] else f"{found[3]}.0")


def parse_gpu(text: str) -> GpuDevice:
    """A model that the tables lack is no error: it may be newer than they are."""
    if not text.strip():
        raise SifmanError(
            "--gpu is empty", "a model such as A100, or a capability such as 8.0", code="invalid-argument"
        )
    capability = parse_capability(text)
    return GpuDevice("", capability) if capability else GpuDevice(excerpt(text.strip(), 60))


def listed_devices(visible: str) -> list[str]:
    """The items of CUDA_VISIBLE_DEVICES. CUDA stops reading at the first invalid one."""
    items = []
    for item in visible.split(","):
        if not re.fullmatch(r"[0-9]{1,3}|(GPU|MIG)-\S+", item.strip()):
            break
        items.append(item.strip())
    return items


def select(cards: Sequence[GpuDevice], visible: str | None) -> list[GpuDevice]:
    """The devices that CUDA_VISIBLE_DEVICES leaves, with numbers counted in the order of `cards`."""
    if visible is None:
        return [device for card in cards for device in card.slices or [card]]
    chosen: list[GpuDevice] = []
    for item in listed_devices(visible):
        if item.isdigit():
            fitting = list(cards[int(item) :][:1])
        else:
            devices = (device for card in cards for device in (card, *card.slices))
            fitting = [device for device in devices if (device.uuid or "").lower().startswith(item.lower())]
        if len(fitting) != 1:
            break
        chosen.append(next(iter(fitting[0].slices), fitting[0]))
    return chosen
